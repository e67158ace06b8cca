"""Latent attention, in plain torch."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.latent import HeadWeights, LatentAttention
from tokenloom_shard.kernels.operands.weights import LowRank
from tokenloom_shard.kernels.reference.attention import MAX_SCORES, find_frames, rotate, weigh_keys
from tokenloom_shard.kernels.reference.cache_codes import from_codes, part_bytes, split_part, to_codes
from tokenloom_shard.kernels.reference.matmuls import MatmulKernels
from tokenloom_shard.scheduler.pages import pages_for

SCALES_PER_ENTRY = 2  # in 8 bits: one for its latent, and one for its rotary key, whose size is unrelated


class LatentKernels(MatmulKernels):
    """Attends over a cache of latents, and takes queries into the latents' space and results out of it."""

    def latent_page_shape(self, attention: LatentAttention) -> tuple[int, ...]:
        """Give the shape of a frame: one layer's entries for one page of tokens."""
        width = attention.multi_query.head_dim
        if attention.multi_query.has_codes:
            return (part_bytes(width, SCALES_PER_ENTRY) // self.dtype.itemsize,)
        return (PAGE_SIZE, width)

    def pack_heads(self, matrices: Tensor, is_transposed: bool) -> HeadWeights:
        """Put matrices of [heads, outputs, inputs] on the device, or of [heads, inputs, outputs] if `is_transposed`."""
        if is_transposed:
            matrices = matrices.mT
        laid_out = torch.stack([self.lay_out(each) for each in matrices])
        data = self.device.allocate(laid_out.shape, self.dtype).copy_(laid_out)
        heads, outputs, inputs = matrices.shape
        return HeadWeights(data, None, outputs, inputs, heads=heads, is_transposed=is_transposed)

    def multiply_heads(self, x: Tensor, weights: HeadWeights, low_rank: LowRank | None = None) -> Tensor:
        """Divide the columns of `x` among the heads, and multiply the first of each head's by its own matrix."""
        x = x.unflatten(1, (weights.heads, -1))[:, :, : weights.inputs].to(self.dtype)
        y = torch.einsum("thi,hoi->tho", x, weights.data).float()
        if low_rank:
            _add_adapters(y, x, weights, low_rank)
        return y.flatten(1)

    def attend_latents(
        self,
        absorbed: Tensor,
        queries: Tensor,
        entries: Tensor,
        cache: LayerCache,
        batch: Batch,
        attention: LatentAttention,
    ) -> Tensor:
        """Norm, rotate and store each token's entry, and give each head's weighted sum of the cached latents.

        An entry is the first columns of `entries`. A head's query is its columns of `absorbed`, which meet the latents,
        and the rotary ones among its columns of `queries`, which are rotated here.
        """
        multi_query = attention.multi_query
        latent_dim = attention.latent_dim
        rotary = multi_query.rotary[batch.position_ids]
        latents = functional.rms_norm(entries[:, :latent_dim], [latent_dim], attention.gains, multi_query.epsilon)
        keys = _rotate(entries[:, latent_dim : multi_query.head_dim], rotary, attention)
        _store(latents, keys, cache, batch, attention)

        absorbed = absorbed.unflatten(1, (attention.heads, -1))
        unrotated = queries.unflatten(1, (attention.heads, -1))[:, :, attention.plain_dim :]
        queries = torch.cat([absorbed, _rotate(unrotated, rotary[:, None], attention)], 2)
        if multi_query.query_scales is not None:
            queries *= multi_query.query_scales[batch.positions, None, None]

        attended = torch.empty_like(absorbed)
        for sequence, (start, end) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
            length = int(batch.positions[end - 1]) + 1
            cached = _load(cache, batch, sequence, length, attention)
            rows_at_once = max(1, MAX_SCORES // (length * attention.heads))
            for first in range(start, end, rows_at_once):
                rows = slice(first, min(first + rows_at_once, end))
                visible = batch.last_visible[rows]
                (weights,) = weigh_keys(queries[rows], cached[None, None], batch.positions[rows], visible, multi_query)
                attended[rows] = (weights @ cached[:, :latent_dim]).transpose(0, 1)
        return attended.flatten(1)


def _store(latents: Tensor, keys: Tensor, cache: LayerCache, batch: Batch, attention: LatentAttention) -> None:
    multi_query = attention.multi_query
    frames = find_frames(cache, batch, batch.sequence_indices, batch.positions // PAGE_SIZE)
    places = (frames, batch.positions % PAGE_SIZE)
    if not multi_query.has_codes:
        cache.frames[places] = torch.cat([latents, keys], 1).to(cache.frames.dtype)
        return
    latent_codes, latent_scales = to_codes(latents, multi_query.cache_dtype)
    key_codes, key_scales = to_codes(keys, multi_query.cache_dtype)
    codes, scales = split_part(cache.frames, multi_query.head_dim)
    codes[places] = torch.cat([latent_codes, key_codes], 1)
    scales[places] = torch.cat([latent_scales, key_scales], 1)


def _load(cache: LayerCache, batch: Batch, sequence: int, length: int, attention: LatentAttention) -> Tensor:
    """Give a sequence's entries, as [length, dimensions]."""
    multi_query = attention.multi_query
    held = torch.arange(pages_for(length), device=cache.frames.device)
    pages = cache.frames[find_frames(cache, batch, sequence, held)]
    if multi_query.has_codes:
        codes, scales = split_part(pages, multi_query.head_dim)
        is_key = torch.arange(multi_query.head_dim, device=pages.device) >= attention.latent_dim
        pages = from_codes(codes, scales[..., is_key.long()], multi_query.cache_dtype)
    return pages.flatten(0, 1)[:length].float()


def _rotate(x: Tensor, rotary: Tensor, attention: LatentAttention) -> Tensor:
    """The results may come in any order, as long as queries and keys agree in it."""
    if attention.is_interleaved:
        x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
    return rotate(x, rotary, attention.rotary_dim // 2)


def _add_adapters(y: Tensor, x: Tensor, weights: HeadWeights, low_rank: LowRank) -> None:
    """`x` and `y` are [rows, heads, width]. The factor that the heads share is broadcast over them."""
    num_ups = 1 if weights.is_transposed else weights.heads
    for slot, (down_start, up_start, rank) in enumerate(low_rank.table.tolist()):
        if not rank:
            continue
        rows = low_rank.slots == slot
        downs = low_rank.pool[down_start:up_start].view(rank, -1, weights.inputs).transpose(0, 1)
        ups = low_rank.pool[up_start : up_start + num_ups * weights.outputs * rank].view(num_ups, -1, rank)
        y[rows] += (x[rows].transpose(0, 1) @ downs.mT @ ups.mT).transpose(0, 1)
