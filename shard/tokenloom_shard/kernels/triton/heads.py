"""A matmul with a matrix for each head. See `HeadWeights` in operands/latent.py."""

import triton
import triton.language as tl

from tokenloom_shard.kernels.triton.matmul import NARROW


@triton.jit
def _multiply_rows(
    lefts: tl.tensor,
    is_left: tl.tensor,
    rights: tl.tensor,
    is_right: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Give the dot product of each row that starts at `lefts` with each that starts at `rights`."""
    sums = tl.zeros((lefts.shape[0], rights.shape[0]), tl.float32)
    for start in tl.range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(lefts[:, None] + k[None, :], is_left[:, None] & (k < INPUTS)[None, :], 0.0)
        right = tl.load(rights[None, :] + k[:, None], is_right[None, :] & (k < INPUTS)[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["table", "slots"])
def multiply_heads(
    x: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    num_rows: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    HEAD_WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one tile of one head's outputs, from the first INPUTS of its HEAD_WIDTH columns of x.

    Other rows' adapters add exact zeros to a row.
    """
    head = tl.program_id(2)
    num_heads = tl.num_programs(2)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_row = rows < num_rows
    is_column = columns < OUTPUTS
    inputs = x + (rows * num_heads + head) * HEAD_WIDTH
    sums = _multiply_rows(inputs, is_row, weights + (head * OUTPUTS + columns) * INPUTS, is_column, INPUTS, DEPTH)

    if slots is not None:
        ours = tl.load(slots + rows, is_row, -1)
        for slot in tl.range(0, tl.max(ours) + 1):
            # This is 0 for an adapter that none of the tile's rows has, so that its loop is skipped.
            rank = tl.load(table + 3 * slot + 2).to(tl.int32) * tl.max((ours == slot).to(tl.int32))
            down = pool + tl.multiple_of(tl.load(table + 3 * slot), 8)
            up = pool + tl.load(table + 3 * slot + 1)
            for first in tl.range(0, rank, NARROW, num_stages=1):
                r = first + tl.arange(0, NARROW)
                if IS_TRANSPOSED:
                    downs = down + (r * num_heads + head) * INPUTS
                    ups = up + columns * rank
                else:
                    downs = down + r * INPUTS
                    ups = up + (head * OUTPUTS + columns) * rank
                narrow = _multiply_rows(inputs, ours == slot, downs, r < rank, INPUTS, DEPTH)
                wide = tl.load(ups[None, :] + r[:, None], is_column[None, :] & (r < rank)[:, None], 0.0)
                sums = tl.dot(narrow.to(wide.dtype), wide, sums, input_precision="ieee")

    at = y + ((rows * num_heads + head) * OUTPUTS)[:, None] + columns[None, :]
    tl.store(at, sums.to(y.dtype.element_ty), is_row[:, None] & is_column[None, :])
