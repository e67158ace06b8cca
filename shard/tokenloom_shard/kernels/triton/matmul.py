"""The matmul. A tile walks the inputs from first to last, DEPTH at a time, into one float32 sum.

A narrow weight has too few tiles to fill a card, so its inputs are cut into parts, at places that its shape alone
decides. Each part is summed from zero, and the parts are added in order. With few rows they run side by side
(`multiply_part`, then `add_parts`), and with many one program takes one after another (`multiply`). Both give the same
bits, so a row's bits depend neither on the tile nor on the other rows.
"""

import triton
import triton.language as tl

from tokenloom_shard.kernels.triton.codes import decode, row_words

BAND = tl.constexpr(8)  # tiles of rows that run together, and so share weights in the L2 cache
NARROW = tl.constexpr(16)  # the rows, and the part of LoRA's rank, that are taken at once
SQRT_HALF = tl.constexpr(0.7071067811865476)
# GELU's approximation by tanh is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = tl.constexpr(1.59576912)
GELU_CUBIC = tl.constexpr(0.0713548163)


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Give cap * tanh(x / cap)."""
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["table", "slots"])
def narrow(
    x: tl.tensor,
    narrowed: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    max_rank: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    """Write x * A.T to `narrowed`, for those of a tile's rows that have one slot's adapter."""
    rows = (tl.program_id(0) * NARROW + tl.arange(0, NARROW)).to(tl.int64)
    slot = tl.program_id(1)
    is_row = tl.load(slots + rows, rows < num_rows, -1) == slot
    columns = tl.program_id(2) * NARROW + tl.arange(0, NARROW)
    rank = tl.load(table + 3 * slot + 2)
    if (tl.max(is_row.to(tl.int32)) > 0) & (tl.program_id(2) * NARROW < rank):
        k = tl.arange(0, DEPTH)
        lefts = x + rows[:, None] * num_inputs + k[None, :]
        rights = pool + tl.multiple_of(tl.load(table + 3 * slot), 8) + columns[None, :] * num_inputs + k[:, None]
        sums = tl.zeros((NARROW, NARROW), tl.float32)
        for start in tl.range(0, num_inputs, DEPTH):
            left = tl.load(lefts + start, is_row[:, None] & (start + k[None, :] < num_inputs), 0.0)
            right = tl.load(rights + start, (columns[None, :] < rank) & (start + k[:, None] < num_inputs), 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        at = narrowed + rows[:, None] * max_rank + columns[None, :]
        tl.store(at, sums.to(narrowed.dtype.element_ty), is_row[:, None])


@triton.jit
def place_tile(num_row_tiles: tl.tensor, num_columns: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Give this program's tile of rows and its first column."""
    band_programs = BAND * tl.cdiv(num_columns, COLUMNS)
    first_tile = tl.program_id(0) // band_programs * BAND
    place = tl.program_id(0) % band_programs
    height = tl.minimum(BAND, num_row_tiles - first_tile)
    return first_tile + place % height, place // height * COLUMNS


@triton.jit
def tile_columns(first_column: tl.tensor, num_columns: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Give a tile's columns. Past the end the last one is repeated, so that loading weights needs no mask."""
    return tl.minimum(first_column + tl.arange(0, COLUMNS), num_columns - 1)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    num_inputs: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Give x[rows] * weight[columns].T over the inputs from `begin` to `end`. With a FORMAT, they are codes."""
    k = tl.arange(0, DEPTH)
    row_size = row_words(num_inputs, FORMAT, BLOCK) if FORMAT != "" else num_inputs
    weight_rows = weight + columns.to(tl.int64) * row_size
    lefts = x + rows.to(tl.int64)[:, None] * num_inputs + k[None, :]
    rights = weight_rows[None, :] + k[:, None]
    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in tl.range(begin, end, DEPTH, loop_unroll_factor=UNROLL):
        if IS_RAGGED:
            left = tl.load(lefts + start, is_row[:, None] & (start + k[None, :] < num_inputs), 0.0)
        else:
            left = tl.load(lefts + start, is_row[:, None], 0.0)
        if FORMAT != "":
            right = tl.trans(decode(weight_rows, start, num_inputs, DEPTH, FORMAT, BLOCK).to(left.dtype))
        elif IS_RAGGED:
            right = tl.load(rights + start, start + k[:, None] < num_inputs, 0.0)
        else:
            right = tl.load(rights + start)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@triton.jit
def _add_adapters(
    sums: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    narrowed: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    max_rank: tl.tensor,
) -> tl.tensor:
    """Add narrowed * B.T, by each row's own adapter. Other adapters add exact zeros to a row."""
    ours = tl.load(slots + rows, is_row, -1)
    r = tl.arange(0, NARROW)
    for slot in tl.range(0, tl.max(ours) + 1):
        # This is 0 for an adapter that none of the tile's rows has, so that its loop is skipped.
        rank = tl.load(table + 3 * slot + 2).to(tl.int32) * tl.max((ours == slot).to(tl.int32))
        narrows = narrowed + rows.to(tl.int64)[:, None] * max_rank + r[None, :]
        ups = pool + tl.load(table + 3 * slot + 1) + columns[None, :] * rank + r[:, None]
        for first in tl.range(0, rank, NARROW, num_stages=1):
            narrow_part = tl.load(narrows + first, (ours == slot)[:, None], 0.0)
            up = tl.load(ups + first, first + r[:, None] < rank, 0.0)
            sums = tl.dot(narrow_part, up, sums, input_precision="ieee")
    return sums


@triton.jit
def apply_function(x: tl.tensor, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    """Apply one of the functions that `Activation` names. Each keeps NaN."""
    if FUNCTION == "soft_cap":
        x = soft_cap(x, LIMIT)
    elif FUNCTION == "gelu":
        x = x * 0.5 * (1 + tl.erf(x * SQRT_HALF))
    elif FUNCTION == "tanh_gelu":
        x = x * tl.sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    elif FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "clamped_silu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x = x * tl.sigmoid(ALPHA * x)
    return x


@triton.jit
def activate_and_store(
    sums: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    first_column: tl.tensor,
    y: tl.tensor,
    num_outputs: tl.tensor,
    FUNCTION: tl.constexpr,
    IS_GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> None:
    """Finish a tile. With a gate, even columns are gates and odd ones inputs, and y = activation(gate) * input."""
    ROWS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    if IS_GATED:
        gates, inputs = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        if FUNCTION == "clamped_silu":
            inputs = tl.where(inputs > LIMIT, LIMIT, tl.where(inputs < -LIMIT, -LIMIT, inputs)) + 1
        results = apply_function(gates, FUNCTION, LIMIT, ALPHA) * inputs
        outputs = first_column // 2 + tl.arange(0, COLUMNS // 2)
    else:
        results = apply_function(sums, FUNCTION, LIMIT, ALPHA)
        outputs = first_column + tl.arange(0, COLUMNS)
    inside = is_row[:, None] & (outputs[None, :] < num_outputs)
    tl.store(y + rows.to(tl.int64)[:, None] * num_outputs + outputs[None, :], results.to(y.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["table", "slots"])
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    num_inputs: tl.tensor,
    part_inputs: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    narrowed: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    max_rank: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    num_outputs: tl.tensor,
    FUNCTION: tl.constexpr,
    IS_GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write activation(x * weight.T + adapters + bias) to y. `part_inputs` is None unless the inputs are cut."""
    tile, first_column = place_tile(tl.cdiv(num_rows, ROWS), num_columns, COLUMNS)
    rows = tile * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_rows
    columns = tile_columns(first_column, num_columns, COLUMNS)
    if part_inputs is None:
        sums = multiply_tile(
            x, rows, is_row, weight, columns, num_inputs, 0, num_inputs, DEPTH, UNROLL, IS_RAGGED, FORMAT, BLOCK
        )
    else:
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for begin in range(0, num_inputs, part_inputs):
            end = tl.minimum(begin + part_inputs, num_inputs)
            sums += multiply_tile(
                x, rows, is_row, weight, columns, num_inputs, begin, end, DEPTH, UNROLL, IS_RAGGED, FORMAT, BLOCK
            )
    if slots is not None:
        sums = _add_adapters(sums, rows, is_row, columns, narrowed, pool, table, slots, max_rank)
    if bias is not None:
        sums += tl.load(bias + columns).to(tl.float32)[None, :]
    activate_and_store(sums, rows, is_row, first_column, y, num_outputs, FUNCTION, IS_GATED, LIMIT, ALPHA)


@triton.jit(do_not_specialize=["num_rows"])
def multiply_part(
    x: tl.tensor,
    weight: tl.tensor,
    num_inputs: tl.tensor,
    part_inputs: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    partials: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum one tile over one part of the inputs, into `partials` of [part, row, column]."""
    tile, first_column = place_tile(tl.cdiv(num_rows, ROWS), num_columns, COLUMNS)
    rows = tile * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_rows
    columns = tile_columns(first_column, num_columns, COLUMNS)
    part = tl.program_id(1)
    begin = part * part_inputs
    end = tl.minimum(begin + part_inputs, num_inputs)
    sums = multiply_tile(
        x, rows, is_row, weight, columns, num_inputs, begin, end, DEPTH, UNROLL, IS_RAGGED, FORMAT, BLOCK
    )
    activate_and_store(
        sums, part * num_rows + rows, is_row, first_column, partials, num_columns, "identity", False, 0, 0
    )


@triton.jit(do_not_specialize=["num_parts", "num_rows"], do_not_specialize_on_alignment=["table", "slots"])
def add_parts(
    partials: tl.tensor,
    num_parts: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    narrowed: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    max_rank: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    num_outputs: tl.tensor,
    FUNCTION: tl.constexpr,
    IS_GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum what `multiply_part` left, and finish as `multiply` does."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_rows
    first_column = tl.program_id(1) * COLUMNS
    unclamped = first_column + tl.arange(0, COLUMNS)
    inside = is_row[:, None] & (unclamped < num_columns)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in range(num_parts):
        sums += tl.load(partials + ((part * num_rows + rows) * num_columns)[:, None] + unclamped[None, :], inside, 0.0)
    columns = tile_columns(first_column, num_columns, COLUMNS)
    if slots is not None:
        sums = _add_adapters(sums, rows, is_row, columns, narrowed, pool, table, slots, max_rank)
    if bias is not None:
        sums += tl.load(bias + columns).to(tl.float32)[None, :]
    activate_and_store(sums, rows, is_row, first_column, y, num_outputs, FUNCTION, IS_GATED, LIMIT, ALPHA)
