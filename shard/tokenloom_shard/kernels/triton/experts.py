"""A mixture of experts: each row's choices, their sorting by expert, the experts' matmuls, and the sum of the results.

No shape depends on what is chosen, so a CUDA graph can hold all of it. Rows from `live_rows` on are a graph's padding.
They choose no expert, and so cause no weights to be read.
"""

import triton
import triton.language as tl

from tokenloom_shard.kernels.triton.matmul import activate_and_store, multiply_tile, place_tile, tile_columns

NO_EXPERT = tl.constexpr(-1)
SORT_BLOCK = tl.constexpr(2048)
MIX_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def route(
    scores: tl.tensor,
    live_rows: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    NUM_CHOSEN: tl.constexpr,
    NORMALIZES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Write one row's best experts, and their shares. A row whose scores are NaN still chooses real ones."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, PADDED)
    values = tl.load(scores + row * WIDTH + expert, expert < WIDTH, -float("inf"))
    weights = tl.exp(values - tl.max(values))
    left = tl.where((values > -1e30) | (expert >= WIDTH), values, -1e30)
    order = tl.full((PADDED,), NUM_CHOSEN, tl.int32)  # of each expert among the chosen, best first
    for nth in tl.static_range(NUM_CHOSEN):
        is_best = expert == tl.argmax(left, 0, tie_break_left=True)
        order = tl.where(is_best, nth, order)
        left = tl.where(is_best, -float("inf"), left)
    is_chosen = order < NUM_CHOSEN
    total = tl.sum(tl.where(is_chosen, weights, 0.0) if NORMALIZES else weights)
    is_live = row < tl.load(live_rows)
    tl.store(chosen + row * NUM_CHOSEN + order, tl.where(is_live, expert, NO_EXPERT), is_chosen)
    tl.store(shares + row * NUM_CHOSEN + order, weights / total, is_chosen)


@triton.jit(do_not_specialize=["num_choices"])
def sort_choices(
    chosen: tl.tensor,
    num_choices: tl.tensor,
    spans: tl.tensor,
    places: tl.tensor,
    sources: tl.tensor,
    NUM_CHOSEN: tl.constexpr,
) -> None:
    """Give one expert's choices their places, after those of all lower experts.

    `spans` gets each expert's first place and its count, `places` each choice's place, and `sources` each place's row.
    """
    expert = tl.program_id(0)
    start = tl.zeros((), tl.int32)
    for first in range(0, num_choices, SORT_BLOCK):
        choice = first + tl.arange(0, SORT_BLOCK)
        theirs = tl.load(chosen + choice, choice < num_choices, NO_EXPERT)
        start += tl.sum(((theirs != NO_EXPERT) & (theirs < expert)).to(tl.int32))
    count = tl.zeros((), tl.int32)
    for first in range(0, num_choices, SORT_BLOCK):
        choice = first + tl.arange(0, SORT_BLOCK)
        is_ours = tl.load(chosen + choice, choice < num_choices, NO_EXPERT) == expert
        place = start + count + tl.cumsum(is_ours.to(tl.int32), 0) - 1
        tl.store(places + choice, place, is_ours)
        tl.store(sources + place, choice // NUM_CHOSEN, is_ours)
        count += tl.sum(is_ours.to(tl.int32))
    tl.store(spans + 2 * expert, start)
    tl.store(spans + 2 * expert + 1, count)


@triton.jit(do_not_specialize=["num_tiles"])
def multiply_experts(
    x: tl.tensor,
    sources: tl.tensor,
    spans: tl.tensor,
    weight: tl.tensor,
    num_inputs: tl.tensor,
    num_tiles: tl.tensor,
    num_columns: tl.tensor,
    y: tl.tensor,
    num_outputs: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Multiply each place's row by its expert's weight. An expert that nobody chose has no tile.

    A place's row is x[sources[place]], or x[place] if `sources` is None.
    """
    tile, first_column = place_tile(num_tiles, num_columns, COLUMNS)
    each = tl.arange(0, PADDED_EXPERTS)
    tile_counts = tl.cdiv(tl.load(spans + 2 * each + 1, each < EXPERTS, 0), ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:  # the grid has room for the worst case
        return
    own_tile = tile - tl.sum(tl.where(is_earlier, tile_counts, 0))
    offsets = own_tile * ROWS + tl.arange(0, ROWS)
    places = tl.load(spans + 2 * expert) + offsets
    is_row = offsets < tl.load(spans + 2 * expert + 1)
    rows = places if sources is None else tl.load(sources + places, is_row, 0)
    columns = expert * num_columns + tile_columns(first_column, num_columns, COLUMNS)
    sums = multiply_tile(
        x, rows, is_row, weight, columns, num_inputs, 0, num_inputs, DEPTH, UNROLL, IS_RAGGED, BITS, BLOCK
    )
    activate_and_store(sums, places, is_row, first_column, y, num_outputs, 0, ACTIVATION)


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def mix(
    results: tl.tensor,
    live_rows: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    NUM_CHOSEN: tl.constexpr,
) -> None:
    """Sum a block of one row's results, which lie at `places`, from its best expert's on."""
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * MIX_BLOCK + tl.arange(0, MIX_BLOCK)
    total = tl.zeros((MIX_BLOCK,), tl.float32)
    if row < tl.load(live_rows):
        for nth in tl.static_range(NUM_CHOSEN):
            place = tl.load(places + row * NUM_CHOSEN + nth).to(tl.int64)
            result = tl.load(results + place * width + i, i < width, 0.0)
            total += tl.load(shares + row * NUM_CHOSEN + nth) * result.to(tl.float32)
    tl.store(y + row * width + i, total.to(y.dtype.element_ty), i < width)
