"""The matrix product. Every tile walks the inputs from first to last, DEPTH at a time, into one float32 sum.

The inputs are never split between programs, so a row's bits depend neither on the tile nor on the other rows.
"""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # tiles of rows that run together, and so share weights in the L2 cache
NARROW = tl.constexpr(16)  # the rows, and the part of an adapter's rank, that are taken at once


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap)"""
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)


@triton.jit
def decode(
    rows: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """DEPTH weights of each of these rows of words, from `start` on. `codes.py` has the layout."""
    firsts = (start + 32 * tl.arange(0, DEPTH // 32))[None, :, None, None, None]  # [row, run, half, word, field]
    blocks = rows[:, None, None, None, None] + firsts // BLOCK * (1 + BLOCK * BITS // 32)
    heads = tl.load(blocks, firsts < depth, 0)
    places = 1 + firsts % BLOCK // 32 * BITS + tl.arange(0, BITS)[None, None, None, :, None]
    shifts = 16 * tl.arange(0, 2)[:, None, None] + BITS * tl.arange(0, 16 // BITS)[None, None, :]
    codes = tl.load(blocks + places, firsts < depth, 0) >> shifts[None, None, :, :, :] & ((1 << BITS) - 1)
    values = (codes - (heads & 255)).to(tl.float32) * (heads & -256).to(tl.float32, bitcast=True)
    return tl.reshape(values, (rows.shape[0], DEPTH))


@triton.jit(do_not_specialize=["num_rows"])
def narrow(
    x: tl.tensor,
    y: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    max_rank: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    """y = x * A.T, for those of a tile's rows that have one slot's adapter."""
    rows, slot = (tl.program_id(0) * NARROW + tl.arange(0, NARROW)).to(tl.int64), tl.program_id(1)
    is_row = tl.load(slots + rows, rows < num_rows, -1) == slot
    columns, rank = tl.program_id(2) * NARROW + tl.arange(0, NARROW), tl.load(table + 3 * slot + 2)
    if (tl.max(is_row.to(tl.int32)) > 0) & (tl.program_id(2) * NARROW < rank):
        k = tl.arange(0, DEPTH)
        lefts = x + rows[:, None] * num_inputs + k[None, :]
        rights = pool + tl.multiple_of(tl.load(table + 3 * slot), 8) + columns[None, :] * num_inputs + k[:, None]
        sums = tl.zeros((NARROW, NARROW), tl.float32)
        for start in tl.range(0, num_inputs, DEPTH):
            left = tl.load(lefts + start, is_row[:, None] & (start + k[None, :] < num_inputs), 0.0)
            right = tl.load(rights + start, (columns[None, :] < rank) & (start + k[:, None] < num_inputs), 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(y + rows[:, None] * max_rank + columns[None, :], sums.to(y.dtype.element_ty), is_row[:, None])


@triton.jit(do_not_specialize=["num_rows"])
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    narrowed: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    max_rank: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """y = x * weight.T + bias. With a gate, even columns are gates and odd ones inputs: y = activation(gate) * input.

    With experts, the rows from starts[e] on take weight[e], in the tiles from starts[e] // ROWS + e on.
    With BITS, the weights are codes.
    """
    row_size = num_inputs // BLOCK * (1 + BLOCK * BITS // 32) if BITS > 0 else num_inputs
    band_programs = BAND * tl.cdiv(num_columns, COLUMNS)
    first_tile, place = tl.program_id(0) // band_programs * BAND, tl.program_id(0) % band_programs
    height = tl.minimum(BAND, tl.cdiv(num_rows, ROWS) + EXPERTS - first_tile)
    tile = first_tile + place % height
    first_row = tile * ROWS
    if starts is not None:
        expert = tl.full((), -1, tl.int32)
        for lowest in tl.static_range(0, EXPERTS, 128):
            e = lowest + tl.arange(0, 128)
            expert += tl.sum(((e < EXPERTS) & (tl.load(starts + e, e < EXPERTS, 0) // ROWS + e <= tile)).to(tl.int32))
        first_row, num_rows = tl.load(starts + expert), tl.load(starts + expert + 1)
        first_row += (tile - first_row // ROWS - expert) * ROWS
        if first_row >= num_rows:
            return
        weight += expert.to(tl.int64) * num_columns * row_size
    rows = first_row + tl.arange(0, ROWS)
    first_column = place // height * COLUMNS
    columns = tl.minimum(first_column + tl.arange(0, COLUMNS), num_columns - 1)  # repeating the last needs no mask

    k = tl.arange(0, DEPTH)
    is_row = rows[:, None] < num_rows
    x += rows.to(tl.int64)[:, None] * num_inputs + k[None, :]
    weight_rows = weight + columns.to(tl.int64) * row_size
    rights = weight_rows[None, :] + k[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, num_inputs, DEPTH, loop_unroll_factor=UNROLL):
        left = tl.load(x + start, is_row & (start + k[None, :] < num_inputs) if IS_RAGGED else is_row, 0.0)
        if BITS > 0:
            right = tl.trans(decode(weight_rows, start, num_inputs, DEPTH, BITS, BLOCK).to(left.dtype))
        elif IS_RAGGED:
            right = tl.load(rights + start, start + k[:, None] < num_inputs, 0.0)
        else:
            right = tl.load(rights + start)
        sums = tl.dot(left, right, sums, input_precision="ieee")

    if slots is not None:  # another adapter's turn adds exact zeros to a row
        ours, r = tl.load(slots + rows, rows < num_rows, -1), tl.arange(0, NARROW)
        for slot in tl.range(0, tl.max(ours) + 1):
            rank = tl.load(table + 3 * slot + 2).to(tl.int32) * tl.max((ours == slot).to(tl.int32))
            narrows = narrowed + rows.to(tl.int64)[:, None] * max_rank + r[None, :]
            ups = pool + tl.load(table + 3 * slot + 1) + columns[None, :] * rank + r[:, None]
            for first in tl.range(0, rank, NARROW, num_stages=1):
                narrow_part = tl.load(narrows + first, (ours == slot)[:, None], 0.0)
                up = tl.load(ups + first, first + r[:, None] < rank, 0.0)
                sums = tl.dot(narrow_part, up, sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + columns).to(tl.float32)[None, :]
    if ACTIVATION == "gelu":
        sums = sums * 0.5 * (1 + tl.erf(sums * 0.7071067811865476))
    if CAP > 0:
        sums = soft_cap(sums, CAP)
    if ACTIVATION == "silu gate" or ACTIVATION == "gelu gate":
        gates, inputs = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        openings = gates if ACTIVATION == "silu gate" else gates * (1.59576912 + 0.0713548163 * gates * gates)
        results, outputs = gates * tl.sigmoid(openings) * inputs, first_column // 2 + tl.arange(0, COLUMNS // 2)
    else:
        results, outputs = sums, first_column + tl.arange(0, COLUMNS)
    inside = is_row & (outputs[None, :] < num_outputs)
    tl.store(y + rows.to(tl.int64)[:, None] * num_outputs + outputs[None, :], results.to(y.dtype.element_ty), inside)
