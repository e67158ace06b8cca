"""The matrix product. Every tile walks the inputs from first to last, DEPTH at a time, into one float32 sum.

The inputs are never split between programs, so a row's bits depend neither on the tile nor on the other rows.
"""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # tiles of rows that run together, and so share weights in the L2 cache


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """y = x * weight.T + bias. With a gate, even columns are gates and odd ones inputs: y = silu(gate) * input."""
    band_programs = BAND * tl.cdiv(num_columns, COLUMNS)
    first_tile, place = tl.program_id(0) // band_programs * BAND, tl.program_id(0) % band_programs
    height = tl.minimum(BAND, tl.cdiv(num_rows, ROWS) - first_tile)
    rows = (first_tile + place % height) * ROWS + tl.arange(0, ROWS)
    first_column = place // height * COLUMNS
    columns = tl.minimum(first_column + tl.arange(0, COLUMNS), num_columns - 1)  # repeating the last needs no mask

    k = tl.arange(0, DEPTH)
    is_row = rows[:, None] < num_rows
    x += rows.to(tl.int64)[:, None] * num_inputs + k[None, :]
    weight += columns.to(tl.int64)[None, :] * num_inputs + k[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, num_inputs, DEPTH, loop_unroll_factor=UNROLL):
        if IS_RAGGED:
            left = tl.load(x + start, is_row & (start + k[None, :] < num_inputs), 0.0)
            right = tl.load(weight + start, start + k[:, None] < num_inputs, 0.0)
        else:
            left, right = tl.load(x + start, is_row, 0.0), tl.load(weight + start)
        sums = tl.dot(left, right, sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + columns).to(tl.float32)[None, :]
    if ACTIVATION == "gelu":
        sums = sums * 0.5 * (1 + tl.erf(sums * 0.7071067811865476))
    if ACTIVATION == "gate":
        gates, inputs = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        results, outputs = gates * tl.sigmoid(gates) * inputs, first_column // 2 + tl.arange(0, COLUMNS // 2)
    else:
        results, outputs = sums, first_column + tl.arange(0, COLUMNS)
    inside = is_row & (outputs[None, :] < num_outputs)
    tl.store(y + rows.to(tl.int64)[:, None] * num_outputs + outputs[None, :], results.to(y.dtype.element_ty), inside)
