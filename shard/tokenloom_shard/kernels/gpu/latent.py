"""Launches the Triton kernels of latent attention."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from tokenloom_shard.kernels import tiles
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.gpu.attention import LEAST_DOT_SIDE, LOG2_E, dot_side, paging, plan_tiles
from tokenloom_shard.kernels.gpu.base import TritonBase
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.latent import HeadWeights, LatentAttention
from tokenloom_shard.kernels.operands.weights import LowRank
from tokenloom_shard.kernels.triton import attention as paged
from tokenloom_shard.kernels.triton import heads, latent

HEAD_TILE_SIDE = 64  # of a tile of one head's matmul, unless there are few rows
SMALL_SHARED_BYTES = 64 * 2**10  # of a T4
# The arguments of `merge_segments` that say how the work is shared.
TILING_ARGUMENTS = (
    "y",
    "partials",
    "totals",
    "last_visible",
    "query_starts",
    "num_sequences",
    "spare_rows",
    "num_segments",
    "ROWS",
    "HEADS",
    "num_warps",
)


class AttentionTile(NamedTuple):
    """One program's share of latent attention."""

    rows: int  # each is one head of one token
    keys: int  # that it takes at once
    num_stages: int


class TritonLatent(TritonBase):
    """Launches the kernels of `triton/heads.py` and `triton/latent.py`."""

    def multiply_heads(self, x: Tensor, weights: HeadWeights, low_rank: LowRank | None = None) -> Tensor:
        y = x.new_empty((len(x), weights.heads * weights.outputs))
        tile_rows = LEAST_DOT_SIDE if len(x) <= self.tile_limits[0] else HEAD_TILE_SIDE
        self.launch(
            heads.multiply_heads,
            (cdiv(len(x), tile_rows), cdiv(weights.outputs, HEAD_TILE_SIDE), weights.heads),
            x=x,
            weights=weights.data,
            y=y,
            num_rows=len(x),
            pool=low_rank.pool if low_rank else None,
            table=low_rank.table if low_rank else None,
            slots=low_rank.slots if low_rank else None,
            HEAD_WIDTH=x.shape[1] // weights.heads,
            INPUTS=weights.inputs,
            OUTPUTS=weights.outputs,
            IS_TRANSPOSED=weights.is_transposed,
            ROWS=tile_rows,
            COLUMNS=HEAD_TILE_SIDE,
            DEPTH=self._depth,
        )
        return y

    def attend_latents(
        self,
        absorbed: Tensor,
        queries: Tensor,
        entries: Tensor,
        cache: LayerCache,
        batch: Batch,
        attention: LatentAttention,
    ) -> Tensor:
        multi_query = attention.multi_query
        for_both = {
            **paging(cache, batch, multi_query),
            "rotary": multi_query.rotary,
            "position_ids": batch.position_ids,
            "positions": batch.positions,
            "DIM": attention.latent_dim,
            "PADDED_DIM": dot_side(attention.latent_dim),
            "ROTARY": attention.rotary_dim,
            "PADDED_ROTARY": dot_side(attention.rotary_dim),
            "IS_INTERLEAVED": attention.is_interleaved,
        }
        self.launch(
            latent.store_latents,
            (len(entries),),
            entries=entries,
            row_width=entries.shape[1],
            gains=attention.gains,
            epsilon=float(multi_query.epsilon),
            sequence_indices=batch.sequence_indices,
            **for_both,
        )

        tile = self._latent_tile()
        # A tile has no room for all the heads. So they are tiled in groups, as if each had a key/value head of its own.
        group = max(size for size in range(1, tile.rows + 1) if attention.heads % size == 0)
        grouped = replace(multi_query, kv_heads=attention.heads // group, head_dim=attention.latent_dim)
        grid, for_merging = plan_tiles(absorbed, batch, grouped, tile.rows)
        self.launch(
            latent.attend_latents,
            grid,
            absorbed=absorbed,
            queries=queries,
            scale=multi_query.scale * LOG2_E,
            query_scales=multi_query.query_scales,
            KEYS=tile.keys,
            GROUP=group,
            PLAIN=attention.plain_dim,
            num_stages=tile.num_stages,
            **for_both,
            **{name: for_merging[name] for name in TILING_ARGUMENTS},
        )
        self.launch(paged.merge_segments, grid[:2], **for_merging)
        y: Tensor = for_merging["y"]
        return y

    def _latent_tile(self) -> AttentionTile:
        """Give a tile that fits the card's shared memory with latents of 512. Loads overlap only from 5 stages on."""
        if self._shared_bytes <= SMALL_SHARED_BYTES:
            return AttentionTile(rows=8, keys=16, num_stages=1)
        if self.dtype == torch.float32:
            return AttentionTile(rows=16, keys=16, num_stages=1)
        if self._shared_bytes < tiles.LARGE_SHARED_BYTES:
            return AttentionTile(rows=16, keys=16, num_stages=5)
        return AttentionTile(rows=32, keys=32, num_stages=5)
