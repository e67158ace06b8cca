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


@triton.jit
def _rank_best(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Number the COUNT largest values from 0, and give COUNT for all others. Ties go to the lower index."""
    index = tl.arange(0, values.shape[0])
    ranks = tl.full(values.shape, COUNT, tl.int32)
    for nth in range(COUNT):
        is_best = index == tl.argmax(values, 0, tie_break_left=True)
        ranks = tl.where(is_best, nth, ranks)
        values = tl.where(is_best, -float("inf"), values)
    return ranks


@triton.jit
def _within_best_groups(
    merits: tl.tensor, GROUP_SIZE: tl.constexpr, NUM_GROUPS: tl.constexpr, NUM_CHOSEN_GROUPS: tl.constexpr
) -> tl.tensor:
    """Put the experts of all other groups out of reach."""
    expert = tl.arange(0, merits.shape[0])
    groups = expert // GROUP_SIZE
    ratings = tl.full(merits.shape, -float("inf"), tl.float32)  # each expert has that of its group
    for group in range(NUM_GROUPS):
        members = tl.where(groups == group, merits, -float("inf"))
        others = tl.where(expert == tl.argmax(members, 0, tie_break_left=True), -float("inf"), members)
        ratings = tl.where(groups == group, tl.max(members) + tl.max(others), ratings)
    kept = tl.full(merits.shape, -float("inf"), tl.float32)
    for _ in range(NUM_CHOSEN_GROUPS):
        is_best = groups == tl.argmax(ratings, 0, tie_break_left=True) // GROUP_SIZE
        kept = tl.where(is_best, merits, kept)
        ratings = tl.where(is_best, -float("inf"), ratings)
    return kept


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def route(
    scores: tl.tensor,
    correction_bias: tl.tensor,
    scales: tl.tensor,
    live_rows: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    NUM_CHOSEN: tl.constexpr,
    NORMALIZES: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    EPSILON: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_CHOSEN_GROUPS: tl.constexpr,
    NUM_TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Write one row's best experts and their shares, as `Routing` says. Scores that are NaN still choose real ones."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, PADDED)
    is_expert = expert < WIDTH
    terms = scores + row * NUM_TERMS * WIDTH + expert
    values = tl.load(terms, is_expert, -float("inf"))
    for term in tl.static_range(1, NUM_TERMS):
        values += tl.load(terms + term * WIDTH, is_expert, 0.0)
    if IS_SIGMOID:
        weights = tl.sigmoid(values)
        merits = weights
    else:
        weights = tl.exp(values - tl.max(values))
        merits = values
    if correction_bias is not None:
        merits += tl.load(correction_bias + expert, is_expert, 0.0)
    merits = tl.where(is_expert, tl.where(merits > -1e30, merits, -1e30), -float("inf"))
    if NUM_CHOSEN_GROUPS < NUM_GROUPS:
        merits = _within_best_groups(merits, WIDTH // NUM_GROUPS, NUM_GROUPS, NUM_CHOSEN_GROUPS)
    order = _rank_best(merits, NUM_CHOSEN)
    is_chosen = order < NUM_CHOSEN

    if NORMALIZES:
        weights /= tl.sum(tl.where(is_chosen, weights, 0.0)) + EPSILON
    elif not IS_SIGMOID:
        weights /= tl.sum(weights)
    if scales is not None:
        weights *= tl.load(scales + expert, is_expert, 0.0)
    is_live = row < tl.load(live_rows)
    tl.store(chosen + row * NUM_CHOSEN + order, tl.where(is_live, expert, NO_EXPERT), is_chosen)
    tl.store(shares + row * NUM_CHOSEN + order, weights, is_chosen)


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
    bias: tl.tensor,
    num_inputs: tl.tensor,
    num_tiles: tl.tensor,
    num_columns: tl.tensor,
    y: tl.tensor,
    num_outputs: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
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
        x, rows, is_row, weight, columns, num_inputs, 0, num_inputs, DEPTH, UNROLL, IS_RAGGED, FORMAT, BLOCK
    )
    if bias is not None:
        sums += tl.load(bias + columns).to(tl.float32)[None, :]
    activate_and_store(sums, places, is_row, first_column, y, num_outputs, FUNCTION, IS_GATED, LIMIT, ALPHA)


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
