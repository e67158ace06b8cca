"""Paged attention over a cache of [page, key/value head, keys or values, token, dimension].

The context is cut into segments at fixed positions. A query goes through each from a fresh state, and the results are
merged in order. A prompt's tile does so itself. A decoding sequence's segments run side by side, and `merge_segments`
merges them with the same arithmetic, so both give the same bits.

Segment s has 64 * (s + 1) keys. So a short context still fills the card, and the longest has few segments to merge.
"""

import math

import triton
import triton.language as tl

from tokenloom_shard.pages import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a query which has seen no key yet makes no NaN


def count_segments(num_keys: int) -> int:
    return (math.isqrt((num_keys - 1) // 8 + 1) + 1) // 2


@triton.jit
def _segment_start(segment: tl.tensor) -> tl.tensor:
    return 32 * segment * (segment + 1)


@triton.jit
def _segment_of(position: tl.tensor) -> tl.tensor:
    guess = tl.sqrt((position // 32).to(tl.float32) + 0.25).to(tl.int32)  # right, or one too many
    return guess - (_segment_start(guess) > position).to(tl.int32)


@triton.jit
def _first_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(0, position + 1 - WINDOW) if WINDOW > 0 else position * 0


@triton.jit
def _merge_scales(peak: tl.tensor, other: tl.tensor) -> tl.tensor:
    merged = tl.maximum(peak, other)
    return merged, tl.exp2(peak - merged), tl.exp2(other - merged)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """For one token and key/value head: rotate its queries in place, and write its key and value to the cache."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    d = tl.arange(0, PADDED_DIM // 2)[None, :]
    half: tl.constexpr = DIM // 2
    inside = d < half
    qkv += token * (HEADS + 2 * KV_HEADS) * DIM + d

    key, value = qkv + (HEADS + kv_head) * DIM, qkv + (HEADS + KV_HEADS + kv_head) * DIM
    cache += ((slot // PAGE * KV_HEADS + kv_head) * 2 * PAGE + slot % PAGE) * DIM + d
    low, high = tl.load(key, inside).to(tl.float32), tl.load(key + half, inside).to(tl.float32)
    if rotary is not None:
        angles = rotary + tl.load(positions + token).to(tl.int64) * DIM + d
        cos, sin = tl.load(angles, inside), tl.load(angles + half, inside)
        low, high = low * cos - high * sin, high * cos + low * sin
        member = tl.arange(0, GROUP)[:, None]
        queries, is_query = qkv + (kv_head * (HEADS // KV_HEADS) + member) * DIM, inside & (member < HEADS // KV_HEADS)
        first, second = tl.load(queries, is_query).to(tl.float32), tl.load(queries + half, is_query).to(tl.float32)
        tl.debug_barrier()  # in a small tile several warps load one element; all must have it before one overwrites it
        tl.store(queries, (first * cos - second * sin), is_query)
        tl.store(queries + half, (second * cos + first * sin), is_query)
    tl.store(cache, low, inside)
    tl.store(cache + half, high, inside)
    tl.store(cache + PAGE * DIM, tl.load(value, inside), inside)
    tl.store(cache + PAGE * DIM + half, tl.load(value + half, inside), inside)


@triton.jit(do_not_specialize=["num_sequences"])
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    bias: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    num_sequences: tl.tensor,
    scale: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    IS_CAUSAL: tl.constexpr,
    CONTEXT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """One tile: a few tokens of one sequence, times the query heads of one key/value head. `scale` is for base 2."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = ROWS // GROUP
    tile, kv_head, lane = tl.program_id(0), tl.program_id(1), tl.program_id(2)

    # Sequence s owns the tiles from query_starts[s] // TOKENS + s on, which needs no table from the host.
    sequence = tl.full((), -1, tl.int32)
    for first in range(0, num_sequences, 256):
        s = first + tl.arange(0, 256)
        starts = tl.load(query_starts + s, s < num_sequences, 0)
        sequence += tl.sum(((s < num_sequences) & (starts // TOKENS + s <= tile)).to(tl.int32))
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    is_decoding = end - start == 1
    start += (tile - start // TOKENS - sequence) * TOKENS
    if (start >= end) | ((lane > 0) & (is_decoding == 0)):
        return

    row, d = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    count, first_position = tl.minimum(TOKENS, end - start), tl.load(positions + start)
    token, head, position = (
        (start + row // GROUP).to(tl.int64),
        kv_head * GROUP + row % GROUP,
        first_position + row // GROUP,
    )
    is_row = row < count * GROUP
    inside = is_row[:, None] & (d < DIM)[None, :]
    queries = tl.load(qkv + ((token * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + d[None, :], inside, 0.0)
    pages += tl.load(page_starts + sequence)
    first_key, end_key = _first_key(first_position, WINDOW), first_position + (count if IS_CAUSAL else end - start)

    peak, total = tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    gathered = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    stride = tl.where(is_decoding, tl.num_programs(2), 1)
    for segment in range(_segment_of(first_key) + lane, _segment_of(end_key - 1) + 1, stride):
        own_peak, own_total = tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
        own = tl.zeros((ROWS, PADDED_DIM), tl.float32)
        begin = tl.maximum(_segment_start(segment), first_key // KEYS * KEYS)
        for block in range(begin, tl.minimum(_segment_start(segment + 1), end_key), KEYS):
            key = block + tl.arange(0, KEYS)
            page = tl.load(pages + key // PAGE, key < end_key, 0).to(tl.int64)
            at = cache + (((page * KV_HEADS + kv_head) * 2 * PAGE + key % PAGE) * DIM)[:, None] + d[None, :]
            is_written = (key < end_key)[:, None] & (d < DIM)[None, :]  # past the end lies junk, which 0 does not hide
            scores = tl.dot(queries, tl.trans(tl.load(at, is_written, 0.0)), input_precision="ieee") * scale
            is_visible = key[None, :] <= (position if IS_CAUSAL else position * 0 + end_key - 1)[:, None]
            if bias is not None:
                offsets = ((2 * head + 1) * CONTEXT - position)[:, None] + key[None, :]
                scores += tl.load(bias + offsets, is_row[:, None] & is_visible, 0.0) * 1.4426950408889634
            if WINDOW > 0:
                is_visible &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(is_visible, scores, -float("inf"))
            new_peak = tl.maximum(own_peak, tl.max(scores, 1))
            shrink, weights = tl.exp2(own_peak - new_peak), tl.exp2(scores - new_peak[:, None])
            own_peak, own_total = new_peak, own_total * shrink + tl.sum(weights, 1)
            values = tl.load(at + PAGE * DIM, is_written, 0.0)
            own = tl.dot(weights.to(values.dtype), values, own * shrink[:, None], input_precision="ieee")

        if is_decoding:
            index = (sequence.to(tl.int64) * HEADS + head) * SEGMENTS + segment
            tl.store(partials + index[:, None] * PADDED_DIM + d[None, :], own, is_row[:, None])
            tl.store(totals + 2 * index, own_peak, is_row)
            tl.store(totals + 2 * index + 1, own_total, is_row)
        else:
            peak, ours, theirs = _merge_scales(peak, own_peak)
            total, gathered = total * ours + own_total * theirs, gathered * ours[:, None] + own * theirs[:, None]

    if is_decoding == 0:
        result = gathered * (1 / tl.where(is_row, total, 1.0))[:, None]
        tl.store(y + ((token * HEADS + head) * DIM)[:, None] + d[None, :], result.to(y.dtype.element_ty), inside)


@triton.jit
def merge_segments(
    y: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """One head of one decoding sequence."""
    sequence, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED_DIM)
    token = tl.load(query_starts + sequence)
    if tl.load(query_starts + sequence + 1) != token + 1:
        return
    position = tl.load(positions + token)
    peak, total, gathered = (
        tl.full((), NO_PEAK, tl.float32),
        tl.zeros((), tl.float32),
        tl.zeros((PADDED_DIM,), tl.float32),
    )
    for segment in range(_segment_of(_first_key(position, WINDOW)), _segment_of(position) + 1):
        index = (sequence * HEADS + head) * SEGMENTS + segment
        peak, ours, theirs = _merge_scales(peak, tl.load(totals + 2 * index))
        total = total * ours + tl.load(totals + 2 * index + 1) * theirs
        gathered = gathered * ours + tl.load(partials + index * PADDED_DIM + d) * theirs
    tl.store(
        y + (token.to(tl.int64) * HEADS + head) * DIM + d, (gathered * (1 / total)).to(y.dtype.element_ty), d < DIM
    )
