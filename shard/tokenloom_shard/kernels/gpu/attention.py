"""Launches the three Triton kernels that make up attention. triton/attention.py says how they share the work."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from tokenloom_shard.kernels import tiles
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.gpu.base import TritonBase, strided
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.triton import attention as paged
from tokenloom_shard.kernels.triton import kv_cache

Launch = Callable[..., None]  # `TritonKernels.launch`
LOG2_E = math.log2(math.e)  # scores are in base 2
LEAST_DOT_SIDE = 16  # that `tl.dot` takes
WIDE_HEAD = 256  # with wider ones, a tile's sums fit into the registers only if it has the fewest rows
KEY_BLOCK_BYTES = 8192  # of the keys that a tile takes at once
MOST_BLOCK_KEYS = 64
BUSY_PROGRAMS = 1024  # enough to fill a card several times over
LEAST_WORKERS = 4  # programs that share a split chunk's segments, if it has so many
# In a step up to this size, as every step with drafts is, attention has room to split all the short chunks.
# A larger one has spare rows for half as many tokens, since a row can take a megabyte.
ALL_SPLIT_TOKENS = 256


class TritonAttention(TritonBase):
    """Launches the kernels of `triton/kv_cache.py` and `triton/attention.py`."""

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        rotate_and_store(self.launch, qkv, cache, batch, attention)
        return attend(self.launch, qkv, cache, batch, attention, self._shared_bytes)


def rotate_and_store(launch: Launch, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> None:
    launch(
        kv_cache.rotate_and_store,
        (len(qkv), attention.kv_heads),
        qkv=qkv,
        **paging(cache, batch, attention),
        head_norm=attention.head_norm,
        epsilon=float(attention.epsilon),
        rotary=attention.rotary if attention.rotary.numel() else None,
        axes=attention.axes,
        query_scales=attention.query_scales,
        position_ids=batch.position_ids,
        height_ids=batch.height_ids,
        width_ids=batch.width_ids,
        sequence_indices=batch.sequence_indices,
        positions=batch.positions,
        HALF=attention.rotary.shape[1] // 2,
        DISTANCE=attention.pair_distance,
        STORES=attention.projections != "q",
        NORMS_VALUES=attention.norms_values,
        VALUES_START=attention.values_start,
        GROUP=next_power_of_2(attention.heads // attention.kv_heads),
        **_head_shape(attention),
    )


def attend(
    launch: Launch, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention, shared_bytes: int
) -> Tensor:
    """Attend the queries that `rotate_and_store` has readied. `shared_bytes` is the most that a program may have."""
    padded_dim = dot_side(attention.head_dim)
    head_bytes = padded_dim * qkv.itemsize  # as a tile holds them, even if the cache has 8 bits
    usual_rows = tiles.attention_rows(head_bytes, shared_bytes) if padded_dim <= WIDE_HEAD else LEAST_DOT_SIDE
    tile_rows = max(usual_rows, next_power_of_2(attention.heads // attention.kv_heads))
    has_room_for_stages = head_bytes <= (512 if padded_dim <= WIDE_HEAD else 1024)  # fewer rows leave more for keys
    grid, for_both = plan_tiles(qkv, batch, attention, tile_rows)
    launch(
        paged.attend,
        grid,
        **paging(cache, batch, attention),
        bias=attention.bias,
        context=len(attention.rotary),
        scale=attention.scale * LOG2_E,
        CAP=attention.cap * LOG2_E,
        KEYS=min(MOST_BLOCK_KEYS, max(LEAST_DOT_SIDE, KEY_BLOCK_BYTES // head_bytes)),
        num_stages=5 if has_room_for_stages else 2,  # the page table takes two; with fewer, loads would not overlap
        **for_both,
    )
    launch(paged.merge_segments, grid[:2], **for_both)
    y: Tensor = for_both["y"]
    return y


def plan_tiles(
    qkv: Tensor, batch: Batch, attention: Attention, tile_rows: int
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """Give the grid of `attend`, and the arguments that it shares with `merge_segments`, among them a new `y`."""
    num_tokens = len(qkv)
    num_sequences = len(batch.query_starts) - 1
    group = attention.heads // attention.kv_heads
    padded_dim = dot_side(attention.head_dim)
    num_tiles = num_tokens // (tile_rows // group) + num_sequences

    num_segments = paged.count_segments(len(attention.rotary))
    num_workers = min(num_segments, max(LEAST_WORKERS, BUSY_PROGRAMS // (num_tiles * attention.kv_heads)))
    spare_rows = num_tokens if num_tokens <= ALL_SPLIT_TOKENS else ALL_SPLIT_TOKENS // 2
    partials_shape = (min(num_tokens, num_sequences + spare_rows), attention.heads, num_segments)

    y = qkv.new_empty((num_tokens, attention.heads * attention.head_dim))
    for_both = {
        "qkv": qkv,
        "sinks": attention.sinks,
        "y": y,
        "partials": qkv.new_empty((*partials_shape, padded_dim), dtype=torch.float32),
        "totals": qkv.new_empty((*partials_shape, 2), dtype=torch.float32),
        "positions": batch.positions,
        "last_visible": attention.last_visible(batch),
        "query_starts": batch.query_starts,
        "num_sequences": num_sequences,
        "spare_rows": spare_rows,
        "num_segments": num_segments,
        "ROWS": tile_rows,
        "WINDOW": attention.window,
        "num_warps": 4 if padded_dim <= 128 else 8,
        **_head_shape(attention),
    }
    return (num_tiles, attention.kv_heads, num_workers), for_both


def paging(cache: LayerCache, batch: Batch, attention: Attention) -> dict[str, object]:
    return {
        **strided(cache=cache.frames.view(torch.uint8) if attention.has_codes else cache.frames),
        "CACHE": attention.cache_dtype,
        "page_tables": batch.page_tables,
        "table_starts": batch.table_starts[cache.group],
        "frames_per_page": cache.frames_per_page,
        "frame_offset": cache.frame_offset,
    }


def _head_shape(attention: Attention) -> dict[str, int]:
    return {
        "HEADS": attention.heads,
        "KV_HEADS": attention.kv_heads,
        "DIM": attention.head_dim,
        "PADDED_DIM": dot_side(attention.head_dim),
        "QUERY_STEP": attention.query_step,
        "ROW_WIDTH": attention.row_width,
    }


def dot_side(width: int) -> int:
    """Pad a width to one that `tl.dot` takes."""
    padded: int = next_power_of_2(width)
    return max(LEAST_DOT_SIDE, padded)
