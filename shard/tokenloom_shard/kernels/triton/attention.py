"""Attention over the paged KV cache.

The context is cut into segments at fixed positions. A query goes through each from a fresh state, and the results are
merged in order. A long chunk's tile does so itself. A short chunk, such as one token or a few drafts, has too few tiles
to fill a card, so it is split: its segments run side by side, and `merge_segments` merges them with the same
arithmetic. Both ways give the same bits.

Segment s has 64 * (s + 1) keys. So a short context still fills the card, and the longest has few segments to merge.
"""

import math

import triton
import triton.language as tl

from tokenloom_shard.kernels.triton.cache_codes import SCALE_BYTES, load_rows, load_scales, widen
from tokenloom_shard.kernels.triton.kv_cache import PAGE
from tokenloom_shard.kernels.triton.matmul import soft_cap

LOG2_E = tl.constexpr(1.4426950408889634)
SEARCH_BLOCK = tl.constexpr(256)  # sequences that are read at once, to find a tile's
SHORT_TOKENS = tl.constexpr(128)  # a longer chunk is never split
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a query which has seen no key yet makes no NaN


def count_segments(num_keys: int) -> int:
    """Give how many segments a context of so many keys reaches into."""
    return (math.isqrt((num_keys - 1) // 8 + 1) + 1) // 2


@triton.jit
def segment_start(segment: tl.tensor) -> tl.tensor:
    return 32 * segment * (segment + 1)


@triton.jit
def segment_of(position: tl.tensor) -> tl.tensor:
    guess = tl.sqrt((position // 32).to(tl.float32) + 0.25).to(tl.int32)  # right, or one too many
    return guess - (segment_start(guess) > position).to(tl.int32)


@triton.jit
def _first_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(0, position + 1 - WINDOW) if WINDOW > 0 else position * 0


@triton.jit
def weigh_scores(scores: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Give a block's weights, the factor that brings earlier sums under the new peak, that peak, and the new total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shrink = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores - new_peak[:, None])
    return weights, shrink, new_peak, total * shrink + tl.sum(weights, 1)


@triton.jit
def merge_scales(peak: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Give the higher of two peaks, and the factors that bring the sums under each to it."""
    merged = tl.maximum(peak, other)
    return merged, tl.exp2(peak - merged), tl.exp2(other - merged)


@triton.jit
def _first_state(sinks: tl.tensor, head: tl.tensor, is_row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Give the highest score and the total weight before any key: those of the sink, if there is one."""
    peak = tl.full((ROWS,), NO_PEAK, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head, is_row, 0.0) * LOG2_E
        total += 1.0
    return peak, total


@triton.jit
def _finish(
    qkv: tl.tensor,
    y: tl.tensor,
    gathered: tl.tensor,
    total: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    is_row: tl.tensor,
    d: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
) -> None:
    """Write a tile's results, through their gates if any follow the queries."""
    inside = is_row[:, None] & (d < DIM)[None, :]
    result = gathered * (1 / tl.where(is_row, total, 1.0))[:, None]
    if QUERY_STEP > DIM:
        gates = tl.load(qkv + (token * ROW_WIDTH + head * QUERY_STEP + DIM)[:, None] + d[None, :], inside, 0.0)
        result *= tl.sigmoid(gates.to(tl.float32))
    tl.store(y + ((token * HEADS + head) * DIM)[:, None] + d[None, :], result.to(y.dtype.element_ty), inside)


@triton.jit
def find_tile(
    query_starts: tl.tensor, num_sequences: tl.tensor, spare_rows: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """Give this program's sequence, its first token, how many it has, and the first one's row of the partial results.

    Sequence s owns the tiles from query_starts[s] // TOKENS + s on, which needs no table from the host. Each sequence
    has one row of partial results. The further tokens of short chunks take the spare rows while those last. The row is
    -1 if the chunk is not split.
    """
    tile = tl.program_id(0)
    sequence = tl.full((), -1, tl.int32)
    spares_wanted = tl.zeros((), tl.int32)  # by the sequences up to this one
    for first in range(0, num_sequences, SEARCH_BLOCK):
        s = first + tl.arange(0, SEARCH_BLOCK)
        starts = tl.load(query_starts + s, s < num_sequences, 0)
        lengths = tl.load(query_starts + s + 1, s < num_sequences, 0) - starts
        is_reached = (s < num_sequences) & (starts // TOKENS + s <= tile)
        sequence += tl.sum(is_reached.to(tl.int32))
        spares_wanted += tl.sum(tl.where(is_reached & (lengths <= SHORT_TOKENS), lengths - 1, 0))
    chunk_start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - chunk_start
    offset = (tile - chunk_start // TOKENS - sequence) * TOKENS
    is_split = (length == 1) | ((length <= SHORT_TOKENS) & (spares_wanted <= spare_rows))
    last_row = sequence + tl.minimum(spares_wanted, spare_rows)
    partial_row = tl.where(is_split, last_row - (length - 1) + offset, -1)
    return sequence, chunk_start + offset, tl.minimum(TOKENS, length - offset), partial_row


@triton.jit(
    do_not_specialize=["num_sequences", "spare_rows", "num_segments", "context", "frames_per_page", "frame_offset"],
    do_not_specialize_on_alignment=["page_tables", "table_starts", "positions", "last_visible", "query_starts"],
)
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    cache_stride: tl.tensor,
    page_tables: tl.tensor,
    table_starts: tl.tensor,
    frames_per_page: tl.tensor,
    frame_offset: tl.tensor,
    bias: tl.tensor,
    context: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    query_starts: tl.tensor,
    num_sequences: tl.tensor,
    spare_rows: tl.tensor,
    num_segments: tl.tensor,
    CACHE: tl.constexpr,
    CAP: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Attend one tile: a few tokens of one sequence, times the query heads of one key/value head.

    `scale` and CAP are for scores in base 2. If the chunk is split, the programs along the grid's last axis share its
    segments, and leave each one's result in `partials`, and its peak and total weight in `totals`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HALF_PAGE: tl.constexpr = PAGE * (DIM if CACHE == "auto" else DIM + SCALE_BYTES)
    kv_head = tl.program_id(1)
    worker = tl.program_id(2)
    sequence, start, count, partial_row = find_tile(query_starts, num_sequences, spare_rows, ROWS // GROUP)
    is_split = partial_row >= 0
    if (count <= 0) | ((worker > 0) & (partial_row < 0)):
        return

    row = tl.arange(0, ROWS)
    d = tl.arange(0, PADDED_DIM)
    first_position = tl.load(positions + start)
    token = (start + row // GROUP).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    position = first_position + row // GROUP
    is_row = row < count * GROUP
    inside = is_row[:, None] & (d < DIM)[None, :]
    queries = tl.load(qkv + (token * ROW_WIDTH + head * QUERY_STEP)[:, None] + d[None, :], inside, 0.0)
    page_table = page_tables + tl.load(table_starts + sequence) + frame_offset
    first_key = _first_key(first_position, WINDOW)
    end_key = tl.load(last_visible + start + count - 1) + 1
    last_seen = tl.load(last_visible + token, is_row, 0)

    # The state of an online softmax: the highest score, the sum of the weights, and the sum of the weighted values.
    peak, total = _first_state(sinks, head, is_row, ROWS)
    gathered = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    stride = tl.where(is_split, tl.num_programs(2), 1)
    for segment in range(segment_of(first_key) + worker, segment_of(end_key - 1) + 1, stride):
        # The same for this segment alone.
        own_peak = tl.full((ROWS,), NO_PEAK, tl.float32)
        own_total = tl.zeros((ROWS,), tl.float32)
        own = tl.zeros((ROWS, PADDED_DIM), tl.float32)
        begin = tl.maximum(segment_start(segment), first_key // KEYS * KEYS)
        for block in range(begin, tl.minimum(segment_start(segment + 1), end_key), KEYS):
            key = block + tl.arange(0, KEYS)
            # Past the end lies junk, which a weight of 0 does not hide. The pages behind the window are gone.
            is_cached = key < end_key
            if WINDOW > 0:
                is_cached &= key >= first_key // PAGE * PAGE
            frame = tl.load(page_table + key // PAGE * frames_per_page, is_cached, 0).to(tl.int64)
            page = frame * cache_stride + kv_head * 2 * HALF_PAGE
            at = cache + (page + key % PAGE * DIM)[:, None] + d[None, :]
            scales_at = cache + page + PAGE * DIM + key % PAGE * SCALE_BYTES
            is_dim = (d < DIM)[None, :]
            keys = tl.load(at, is_cached[:, None] & is_dim, 0)
            if CACHE == "auto":
                scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            else:
                scores = tl.dot(queries, tl.trans(widen(keys, CACHE).to(queries.dtype)), input_precision="ieee")
                scores *= (load_scales(scales_at, is_cached, CACHE) * scale)[None, :]
            if CAP > 0:
                scores = soft_cap(scores, CAP)
            is_visible = key[None, :] <= last_seen[:, None]
            if bias is not None:
                offsets = ((2 * head + 1) * context - position)[:, None] + key[None, :]
                scores += tl.load(bias + offsets, is_row[:, None] & is_visible, 0.0) * LOG2_E
            if WINDOW > 0:
                is_visible &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(is_visible, scores, -float("inf"))
            weights, shrink, own_peak, own_total = weigh_scores(scores, own_peak, own_total)
            values = load_rows(at + HALF_PAGE, scales_at + HALF_PAGE, is_cached, is_dim, queries, CACHE)
            own = tl.dot(weights.to(values.dtype), values, own * shrink[:, None], input_precision="ieee")

        if is_split:
            index = ((partial_row + row // GROUP).to(tl.int64) * HEADS + head) * num_segments + segment
            tl.store(partials + index[:, None] * PADDED_DIM + d[None, :], own, is_row[:, None])
            tl.store(totals + 2 * index, own_peak, is_row)
            tl.store(totals + 2 * index + 1, own_total, is_row)
        else:
            peak, ours, theirs = merge_scales(peak, own_peak)
            total = total * ours + own_total * theirs
            gathered = gathered * ours[:, None] + own * theirs[:, None]

    if partial_row < 0:
        _finish(qkv, y, gathered, total, token, head, is_row, d, HEADS, DIM, QUERY_STEP, ROW_WIDTH)


@triton.jit(
    do_not_specialize=["num_sequences", "spare_rows", "num_segments"],
    do_not_specialize_on_alignment=["positions", "last_visible", "query_starts"],
)
def merge_segments(
    qkv: tl.tensor,
    sinks: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    query_starts: tl.tensor,
    num_sequences: tl.tensor,
    spare_rows: tl.tensor,
    num_segments: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Finish one of `attend`'s tiles, if its chunk is split."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    _, start, count, partial_row = find_tile(query_starts, num_sequences, spare_rows, ROWS // GROUP)
    if (count <= 0) | (partial_row < 0):
        return

    row = tl.arange(0, ROWS)
    d = tl.arange(0, PADDED_DIM)
    head = tl.program_id(1) * GROUP + row % GROUP
    is_row = row < count * GROUP
    first_key = _first_key(tl.load(positions + start), WINDOW)
    last_key = tl.load(last_visible + start + count - 1)
    peak, total = _first_state(sinks, head, is_row, ROWS)
    gathered = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    for segment in range(segment_of(first_key), segment_of(last_key) + 1):
        index = ((partial_row + row // GROUP).to(tl.int64) * HEADS + head) * num_segments + segment
        own = tl.load(partials + index[:, None] * PADDED_DIM + d[None, :], is_row[:, None], 0.0)
        peak, ours, theirs = merge_scales(peak, tl.load(totals + 2 * index, is_row, NO_PEAK))
        total = total * ours + tl.load(totals + 2 * index + 1, is_row, 0.0) * theirs
        gathered = gathered * ours[:, None] + own * theirs[:, None]

    token = (start + row // GROUP).to(tl.int64)
    _finish(qkv, y, gathered, total, token, head, is_row, d, HEADS, DIM, QUERY_STEP, ROW_WIDTH)
