"""Describes latent attention to the C kernels."""

from ctypes import Structure, c_int64, c_void_p
from functools import cached_property

import torch
from torch import Tensor

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cpu.abi import Matrix, Op, PackedWeight, fields, matrix
from tokenloom_shard.kernels.cpu.attention import PagedAttention, paged_attention
from tokenloom_shard.kernels.cpu.matmuls import CpuMatmuls
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.latent import HeadWeights, LatentAttention
from tokenloom_shard.kernels.operands.weights import LowRank
from tokenloom_shard.kernels.reference.cache_codes import part_bytes
from tokenloom_shard.kernels.reference.latent import SCALES_PER_ENTRY

# As in latent.h.
LATENT_ROWS = 64
LATENT_TASKS = 64
WEIGHTS_FLOATS = 16  # room for a `partial_weights`, in a whole line of the CPU's cache


class _HeadMatmul(Structure):
    _fields_ = fields(c_int64, "heads is_transposed")


class _LatentAttention(Structure):
    _fields_ = (
        ("multi_query", PagedAttention),
        *fields(Matrix, "queries entries partials"),
        ("gains", c_void_p),
        *fields(c_int64, "latent_dim plain_dim is_interleaved"),
    )


class CpuLatent(CpuMatmuls):
    """Calls the kernels of `c/heads.h` and `c/latent.h`."""

    def latent_page_shape(self, attention: LatentAttention) -> tuple[int, ...]:
        width = self._padded(attention.multi_query.head_dim)
        if attention.multi_query.has_codes:
            return (part_bytes(width, SCALES_PER_ENTRY) // self.dtype.itemsize,)
        return (PAGE_SIZE * width,)

    def multiply_heads(self, x: Tensor, weights: HeadWeights, low_rank: LowRank | None = None) -> Tensor:
        y = self._new(x, weights.heads * weights.outputs)
        op = Op(self._kernel("multiply_heads"), x=matrix(x), y=matrix(y))
        op.weight = PackedWeight(
            weights.data.data_ptr(),
            format=self._format,
            columns=weights.outputs,
            depth=weights.inputs,
            panel_bytes=weights.data[0, 0].nbytes,
        )
        if low_rank:
            assert not (weights.is_transposed and weights.inputs % 2), "a head's part of A must begin on a pair"
            op.adapters = self._describe_adapters(low_rank)
        self._run(y, op, _HeadMatmul(weights.heads, weights.is_transposed))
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
        y = self._new(absorbed, attention.heads * attention.latent_dim)
        arguments = _LatentAttention(
            multi_query=paged_attention(cache, batch, attention.multi_query, self._format),
            queries=matrix(queries),
            entries=matrix(entries),
            partials=matrix(self._partials_for(attention.latent_dim)),
            gains=attention.gains.data_ptr(),
            latent_dim=attention.latent_dim,
            plain_dim=attention.plain_dim,
            is_interleaved=attention.is_interleaved,
        )
        self._run(y, Op(self._kernel("attend_latents"), x=matrix(absorbed), y=matrix(y)), arguments)
        return y

    @cached_property
    def _partials(self) -> dict[int, Tensor]:
        """Scratch that all layers share, by the width of their latents."""
        return {}

    def _partials_for(self, latent_dim: int) -> Tensor:
        if latent_dim not in self._partials:
            shape = ((LATENT_TASKS + 1) * LATENT_ROWS, self._padded(latent_dim) + WEIGHTS_FLOATS)
            self._partials[latent_dim] = self.device.allocate(shape, torch.float32)
        return self._partials[latent_dim]
