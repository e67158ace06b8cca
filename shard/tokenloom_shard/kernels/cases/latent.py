"""The cases of latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_shard.kernels.cases.attention import CACHE_TOLERANCES, chunk_steps
from tokenloom_shard.kernels.cases.base import Case, Inputs, Run, last_rows
from tokenloom_shard.kernels.cases.matmuls import low_rank_of
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.operands.latent import LatentAttention
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.settings import CacheDtype

MATMUL_HEADS = 3  # their number chooses no other kernel


@dataclass(frozen=True)
class MultiplyHeads(Case):
    outputs: int  # of one head
    inputs: int
    head_width: int  # a head's columns of x
    is_transposed: bool
    has_adapters: bool = False

    def prepare(self, inputs: Inputs) -> Run:
        row_counts = inputs.row_counts(self.outputs)
        x = inputs.random(row_counts[0], MATMUL_HEADS * self.head_width)
        matrices = inputs.random(MATMUL_HEADS, self.outputs, self.inputs, scale=self.inputs**-0.5)
        down_width = MATMUL_HEADS * self.inputs if self.is_transposed else self.inputs
        up_width = self.outputs if self.is_transposed else MATMUL_HEADS * self.outputs
        adapters = [
            (inputs.random(rank, down_width, scale=self.inputs**-0.5), inputs.random(up_width, rank, scale=0.1), False)
            for rank in ((3, 40, 0) if self.has_adapters else ())
        ]
        # Runs of three rows cycle through the adapters and none. The last row has one.
        slots = (torch.arange(len(x), 0, -1, dtype=torch.int32, device=inputs.device) // 3 + 2) % 4 - 1

        def run(kernels: Kernels) -> Iterator[Tensor]:
            weights = kernels.pack_heads(matrices.mT if self.is_transposed else matrices, self.is_transposed)
            for rows in row_counts:
                low_rank = low_rank_of(kernels, adapters, slots[-rows:].clone()) if adapters else None
                yield kernels.multiply_heads(last_rows(kernels, x, rows), weights, low_rank)

        return run


@dataclass(frozen=True)
class AttendLatents(Case):
    heads: int
    latent_dim: int
    rotary_dim: int
    plain_dim: int
    row_width: int  # of the matrix whose first columns are the entries
    is_interleaved: bool = True
    has_query_scales: bool = False
    cache_dtype: CacheDtype = "auto"

    def tolerance(self, usual: float) -> float:
        return max(usual, CACHE_TOLERANCES[self.cache_dtype])

    def prepare(self, inputs: Inputs) -> Run:
        context = inputs.sizes.context
        attention, rows = self.make_operands(inputs, context)
        bidirectional = range(20, 90)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            yield attend_latents_in_chunks(kernels, attention, rows, context, bidirectional)[-1]
            *_, short, single = attend_latents_in_chunks(
                kernels, attention, rows, [context - 8, 7, 1], bidirectional, inputs.sizes.companions, is_strided=True
            )
            yield torch.cat([short, single])

        return run

    def make_operands(self, inputs: Inputs, context: int) -> tuple[LatentAttention, Tensor]:
        """Give a layer, and for each token its absorbed queries, its queries and its entry, side by side."""
        entry_dim = self.latent_dim + self.rotary_dim
        angles = inputs.random(context, self.rotary_dim // 2)
        multi_query = Attention(
            self.heads,
            kv_heads=1,
            head_dim=entry_dim,
            scale=entry_dim**-0.5,
            window=0,
            rotary=torch.cat([angles.cos(), angles.sin()], 1),
            epsilon=1e-6,
            query_scales=1 + inputs.random(context, scale=0.1) if self.has_query_scales else None,
            cache_dtype=self.cache_dtype,
        )
        gains = 1 + inputs.random(self.latent_dim, scale=0.1)
        rows = inputs.random(context, self.heads * (entry_dim + self.plain_dim) + self.row_width)
        return LatentAttention(multi_query, gains, self.plain_dim, self.is_interleaved), rows


def attend_latents_in_chunks(
    kernels: Kernels,
    attention: LatentAttention,
    rows: Tensor,
    sizes: int | list[int],
    bidirectional: range = range(0),
    companions: int = 0,
    is_strided: bool = False,
) -> list[Tensor]:
    """Do what `attend_in_chunks` does, with the operands that `AttendLatents` makes."""
    queries_start = attention.heads * attention.latent_dim
    entries_start = queries_start + attention.heads * (attention.plain_dim + attention.rotary_dim)

    def new_frames(count: int) -> Tensor:
        return kernels.device.allocate((count, *kernels.latent_page_shape(attention)), kernels.dtype)

    results = []
    for cache, batch in chunk_steps(new_frames, len(rows), sizes, bidirectional, companions, is_strided):
        parts = rows[batch.positions].to(kernels.activation_dtype).tensor_split([queries_start, entries_start], dim=1)
        absorbed, queries, entries = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        results.append(kernels.attend_latents(absorbed, queries, entries, cache, batch, attention)[companions:])
    return results
