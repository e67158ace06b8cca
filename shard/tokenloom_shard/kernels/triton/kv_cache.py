"""Readies queries and keys, and writes to the KV cache: [frame, key/value head, keys or values, token, dimension].

In 8 bits, one head's keys in a frame are followed by a scale for each token, and so are its values.
"""

import triton
import triton.language as tl

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.triton.cache_codes import SCALE_BYTES, spread_outliers, store_row

PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def _norm_and_rotate(
    heads: tl.tensor,
    inside: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    d: tl.tensor,
    HAS_NORM: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    DISTANCE: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """Give the normed and rotated values of some heads. HALF pairs are rotated, whose dimensions are DISTANCE apart."""
    is_low = d < HALF
    is_high = (d >= DISTANCE) & (d < DISTANCE + HALF)
    partner = tl.where(is_low, d + DISTANCE, tl.where(is_high, d - DISTANCE, d))
    own = tl.load(heads + d, inside, 0.0).to(tl.float32)
    other = tl.load(heads + partner, inside, 0.0).to(tl.float32)
    if HAS_NORM:
        scale = tl.rsqrt(tl.sum(own * own, 1) / DIM + epsilon)[:, None]
        own = own * scale * tl.load(gains + d, d < DIM, 0.0)
        other = other * scale * tl.load(gains + partner, d < DIM, 0.0)
    if HALF > 0:
        cos = tl.load(angles, is_low | is_high, 1.0)
        sin = tl.load(angles + HALF, is_low | is_high, 0.0)
        own = own * cos + other * tl.where(is_low, -sin, sin)
    if CACHE != "auto":
        own = spread_outliers(own, DIM)
    return own


@triton.jit(
    do_not_specialize=["frames_per_page", "frame_offset"],
    do_not_specialize_on_alignment=[
        "page_tables",
        "table_starts",
        "position_ids",
        "height_ids",
        "width_ids",
        "sequence_indices",
        "positions",
    ],
)
def rotate_and_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    cache_stride: tl.tensor,
    page_tables: tl.tensor,
    table_starts: tl.tensor,
    frames_per_page: tl.tensor,
    frame_offset: tl.tensor,
    head_norm: tl.tensor,
    epsilon: tl.tensor,
    rotary: tl.tensor,
    axes: tl.tensor,
    query_scales: tl.tensor,
    position_ids: tl.tensor,
    height_ids: tl.tensor,
    width_ids: tl.tensor,
    sequence_indices: tl.tensor,
    positions: tl.tensor,
    HALF: tl.constexpr,
    DISTANCE: tl.constexpr,
    CACHE: tl.constexpr,
    STORES: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    VALUES_START: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
) -> None:
    """For one token and key/value head, ready its queries in place, and write its key and value to the cache."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    sequence = tl.load(sequence_indices + token)
    if sequence < 0:  # padding
        return
    position = tl.load(positions + token)
    d = tl.arange(0, PADDED_DIM)[None, :]
    member = tl.arange(0, GROUP)[:, None]
    qkv += token * ROW_WIDTH
    HAS_NORM: tl.constexpr = head_norm is not None
    # Where there are no gains or no angles, `qkv` stands in for the pointer, and is never read.
    gains = head_norm if HAS_NORM else qkv
    angles = qkv
    if HALF > 0:
        pair = d % DISTANCE % HALF
        position_id = tl.load(position_ids + token)
        if axes is not None:
            axis = tl.load(axes + pair)
            height_or_width = tl.where(axis == 1, tl.load(height_ids + token), tl.load(width_ids + token))
            position_id = tl.where(axis == 0, position_id, height_or_width)
        angles = rotary + position_id.to(tl.int64) * 2 * HALF + pair
    IS_SCALED: tl.constexpr = query_scales is not None
    if (HAS_NORM or IS_SCALED) or (HALF > 0 or CACHE != "auto"):
        queries = qkv + (kv_head * (HEADS // KV_HEADS) + member) * QUERY_STEP
        is_query = (d < DIM) & (member < HEADS // KV_HEADS)
        ready = _norm_and_rotate(queries, is_query, gains, epsilon, angles, d, HAS_NORM, DIM, HALF, DISTANCE, CACHE)
        if IS_SCALED:
            ready *= tl.load(query_scales + position)
        tl.debug_barrier()  # every warp must have loaded an element before one overwrites it
        tl.store(queries + d, ready, is_query)
    if STORES:
        page_table = page_tables + tl.load(table_starts + sequence) + frame_offset
        frame = tl.load(page_table + position // PAGE * frames_per_page).to(tl.int64)
        HALF_PAGE: tl.constexpr = PAGE * (DIM if CACHE == "auto" else DIM + SCALE_BYTES)
        keys = cache + frame * cache_stride + kv_head * 2 * HALF_PAGE
        at = keys + position % PAGE * DIM + d
        scale_at = keys + PAGE * DIM + position % PAGE * SCALE_BYTES
        key = qkv + HEADS * QUERY_STEP + kv_head * DIM
        ready_key = _norm_and_rotate(
            key, d < DIM, gains + DIM, epsilon, angles, d, HAS_NORM, DIM, HALF, DISTANCE, CACHE
        )
        store_row(at, scale_at, ready_key, d < DIM, CACHE)
        value = tl.load(qkv + VALUES_START + kv_head * DIM + d, d < DIM, 0.0).to(tl.float32)
        if NORMS_VALUES:
            value *= tl.rsqrt(tl.sum(value * value, 1) / DIM + epsilon)[:, None]
        store_row(at + HALF_PAGE, scale_at + HALF_PAGE, value, d < DIM, CACHE)
