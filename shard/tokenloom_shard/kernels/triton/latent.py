"""Attention over a cache of latents, whose frames are [token, the latent and then the rotary key].

The work is shared as in attention.py, whose `merge_segments` finishes the chunks that are split. A block of latents is
loaded once, and serves as both keys and values. In 8 bits, a frame's entries are followed by the scales of their
latents, and then by those of their rotary keys.
"""

import triton
import triton.language as tl

from tokenloom_shard.kernels.triton.attention import (
    NO_PEAK,
    find_tile,
    merge_scales,
    segment_of,
    segment_start,
    weigh_scores,
)
from tokenloom_shard.kernels.triton.cache_codes import SCALE_BYTES, load_rows, store_row
from tokenloom_shard.kernels.triton.kv_cache import PAGE


@triton.jit
def _rotate(
    x: tl.tensor,
    inside: tl.tensor,
    angles: tl.tensor,
    r: tl.tensor,
    ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Give dimensions `r` of the rotary parts that start at `x`, rotated by the rows of the table at `angles`."""
    HALF: tl.constexpr = ROTARY // 2
    if IS_INTERLEAVED:
        pair = r // 2
        is_low = r % 2 == 0
        partner = r ^ 1
    else:
        pair = r % HALF
        is_low = r < HALF
        partner = tl.where(is_low, r + HALF, r - HALF)
    own = tl.load(x + r, inside, 0.0).to(tl.float32)
    other = tl.load(x + partner, inside, 0.0).to(tl.float32)
    cos = tl.load(angles + pair, inside, 0.0)
    sin = tl.load(angles + HALF + pair, inside, 0.0)
    return own * cos + other * tl.where(is_low, -sin, sin)


@triton.jit(
    do_not_specialize=["frames_per_page", "frame_offset"],
    do_not_specialize_on_alignment=["page_tables", "table_starts", "position_ids", "sequence_indices", "positions"],
)
def store_latents(
    entries: tl.tensor,
    row_width: tl.tensor,
    cache: tl.tensor,
    cache_stride: tl.tensor,
    page_tables: tl.tensor,
    table_starts: tl.tensor,
    frames_per_page: tl.tensor,
    frame_offset: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    rotary: tl.tensor,
    position_ids: tl.tensor,
    sequence_indices: tl.tensor,
    positions: tl.tensor,
    CACHE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
) -> None:
    """Norm one token's latent and rotate its key, and write both to the cache."""
    token = tl.program_id(0).to(tl.int64)
    sequence = tl.load(sequence_indices + token)
    if sequence < 0:  # padding
        return
    position = tl.load(positions + token)
    page_table = page_tables + tl.load(table_starts + sequence) + frame_offset
    frame = tl.load(page_table + position // PAGE * frames_per_page).to(tl.int64)
    given = entries + token * row_width
    stored = cache + frame * cache_stride + position % PAGE * (DIM + ROTARY)
    scale_at = cache + frame * cache_stride + PAGE * (DIM + ROTARY) + position % PAGE * SCALE_BYTES

    d = tl.arange(0, PADDED_DIM)
    latent = tl.load(given + d, d < DIM, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(latent * latent) / DIM + epsilon)
    store_row(stored + d, scale_at, latent * scale * tl.load(gains + d, d < DIM, 0.0), d < DIM, CACHE)

    r = tl.arange(0, PADDED_ROTARY)
    angles = rotary + tl.load(position_ids + token).to(tl.int64) * ROTARY
    key = _rotate(given + DIM, r < ROTARY, angles, r, ROTARY, IS_INTERLEAVED)
    store_row(stored + DIM + r, scale_at + PAGE * SCALE_BYTES, key, r < ROTARY, CACHE)


@triton.jit(
    do_not_specialize=["num_sequences", "spare_rows", "num_segments", "frames_per_page", "frame_offset"],
    do_not_specialize_on_alignment=[
        "page_tables",
        "table_starts",
        "position_ids",
        "positions",
        "last_visible",
        "query_starts",
    ],
)
def attend_latents(
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cache_stride: tl.tensor,
    page_tables: tl.tensor,
    table_starts: tl.tensor,
    frames_per_page: tl.tensor,
    frame_offset: tl.tensor,
    rotary: tl.tensor,
    position_ids: tl.tensor,
    scale: tl.tensor,
    query_scales: tl.tensor,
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
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PLAIN: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
) -> None:
    """Attend one tile: a few tokens of one sequence, times GROUP heads.

    `scale` is for scores in base 2. KEYS divides a page, so that a block lies in one frame.
    """
    worker = tl.program_id(2)
    sequence, start, count, partial_row = find_tile(query_starts, num_sequences, spare_rows, ROWS // GROUP)
    is_split = partial_row >= 0
    if (count <= 0) | ((worker > 0) & (partial_row < 0)):
        return

    row = tl.arange(0, ROWS)
    d = tl.arange(0, PADDED_DIM)[None, :]
    r = tl.arange(0, PADDED_ROTARY)[None, :]
    token = (start + row // GROUP).to(tl.int64)
    head = tl.program_id(1) * GROUP + row % GROUP
    query = (token * HEADS + head)[:, None]
    is_row = row < count * GROUP
    inside = is_row[:, None] & (d < DIM)
    for_latents = tl.load(absorbed + query * DIM + d, inside, 0.0)
    angles = rotary + tl.load(position_ids + token, is_row, 0).to(tl.int64)[:, None] * ROTARY
    unrotated = queries + query * (PLAIN + ROTARY) + PLAIN
    rotated = _rotate(unrotated, is_row[:, None] & (r < ROTARY), angles, r, ROTARY, IS_INTERLEAVED)
    for_keys = rotated.to(for_latents.dtype)
    scales = tl.zeros((ROWS,), tl.float32) + scale
    if query_scales is not None:
        scales *= tl.load(query_scales + tl.load(positions + token, is_row, 0))
    page_table = page_tables + tl.load(table_starts + sequence) + frame_offset
    end_key = tl.load(last_visible + start + count - 1) + 1
    last_seen = tl.load(last_visible + token, is_row, 0)

    # The state of an online softmax: the highest score, the sum of the weights, and the sum of the weighted latents.
    peak = tl.full((ROWS,), NO_PEAK, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    gathered = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    stride = tl.where(is_split, tl.num_programs(2), 1)
    for segment in range(worker, segment_of(end_key - 1) + 1, stride):
        # The same for this segment alone.
        own_peak = tl.full((ROWS,), NO_PEAK, tl.float32)
        own_total = tl.zeros((ROWS,), tl.float32)
        own = tl.zeros((ROWS, PADDED_DIM), tl.float32)
        for block in range(segment_start(segment), tl.minimum(segment_start(segment + 1), end_key), KEYS):
            key = block + tl.arange(0, KEYS)
            is_cached = key < end_key  # past the end lies junk, which a weight of 0 does not hide
            frame = tl.load(page_table + block // PAGE * frames_per_page).to(tl.int64)
            entries = cache + frame * cache_stride + (key % PAGE * (DIM + ROTARY))[:, None]
            scales_at = cache + frame * cache_stride + PAGE * (DIM + ROTARY) + key % PAGE * SCALE_BYTES
            latents = load_rows(entries + d, scales_at, is_cached, d < DIM, for_keys, CACHE)
            keys = load_rows(entries + DIM + r, scales_at + PAGE * SCALE_BYTES, is_cached, r < ROTARY, for_keys, CACHE)
            scores = tl.dot(for_keys, tl.trans(keys), input_precision="ieee")
            scores = tl.dot(for_latents, tl.trans(latents), scores, input_precision="ieee") * scales[:, None]
            scores = tl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))
            weights, shrink, own_peak, own_total = weigh_scores(scores, own_peak, own_total)
            own = tl.dot(weights.to(latents.dtype), latents, own * shrink[:, None], input_precision="ieee")

        if is_split:
            index = ((partial_row + row // GROUP).to(tl.int64) * HEADS + head) * num_segments + segment
            tl.store(partials + index[:, None] * PADDED_DIM + d, own, is_row[:, None])
            tl.store(totals + 2 * index, own_peak, is_row)
            tl.store(totals + 2 * index + 1, own_total, is_row)
        else:
            peak, ours, theirs = merge_scales(peak, own_peak)
            total = total * ours + own_total * theirs
            gathered = gathered * ours[:, None] + own * theirs[:, None]

    if partial_row < 0:
        result = gathered * (1 / tl.where(is_row, total, 1.0))[:, None]
        tl.store(y + query * DIM + d, result.to(y.dtype.element_ty), inside)
