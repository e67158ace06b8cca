"""The case of attention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.batch import FIELD_SIZES, Batch, Counts
from tokenloom_shard.kernels.cases.base import Case, Inputs, Run
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention, Projections
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.scheduler.pages import pages_for
from tokenloom_shard.settings import CacheDtype

# Both sides round the cache alike. But a last bit can tip a number to the next code, and an early query sees few keys.
CACHE_TOLERANCES = {"auto": 0, "int8": 0.02, "fp8": 0.1}


@dataclass(frozen=True)
class Attend(Case):
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    rotated: int = 0  # dimensions
    cap: float = 0
    has_bias: bool = False
    has_head_norm: bool = False
    has_axes: bool = False
    is_causal: bool = True
    pairs_span_head: bool = False
    has_query_scales: bool = False
    projections: Projections = "qkv"
    norms_values: bool = False
    has_sinks: bool = False
    is_gated: bool = False
    is_strictly_causal: bool = False
    cache_dtype: CacheDtype = "auto"

    @classmethod
    def of(cls, attention: Attention, is_causal: bool = True) -> "Attend":
        return cls(
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            window=attention.window,
            rotated=attention.rotary.shape[1],
            cap=attention.cap,
            has_bias=attention.bias is not None,
            has_head_norm=attention.head_norm is not None,
            has_axes=attention.axes is not None,
            is_causal=is_causal,
            pairs_span_head=attention.pairs_span_head,
            has_query_scales=attention.query_scales is not None,
            projections=attention.projections,
            norms_values=attention.norms_values,
            has_sinks=attention.sinks is not None,
            is_gated=attention.is_gated,
            is_strictly_causal=attention.is_strictly_causal,
            cache_dtype=attention.cache_dtype,
        )

    def tolerance(self, usual: float) -> float:
        return max(usual, CACHE_TOLERANCES[self.cache_dtype])

    def prepare(self, inputs: Inputs) -> Run:
        context = inputs.sizes.context
        angles = inputs.random(context, self.rotated // 2)
        axes = torch.arange(self.rotated // 2, dtype=torch.int32, device=inputs.device) % 3
        attention = Attention(
            self.heads,
            self.kv_heads,
            self.head_dim,
            scale=self.head_dim**-0.5,
            window=int(min(self.window, inputs.sizes.window)),
            rotary=torch.cat([angles.cos(), angles.sin()], 1),
            bias=inputs.random(self.heads, 2 * context) if self.has_bias else None,
            cap=self.cap,
            head_norm=1 + inputs.random(2, self.head_dim, scale=0.1) if self.has_head_norm else None,
            epsilon=1e-6,
            axes=axes if self.has_axes else None,
            pairs_span_head=self.pairs_span_head,
            query_scales=1 + inputs.random(context, scale=0.1) if self.has_query_scales else None,
            projections=self.projections,
            norms_values=self.norms_values,
            sinks=4 + inputs.random(self.heads) if self.has_sinks else None,  # high enough to count among many keys
            is_gated=self.is_gated,
            is_strictly_causal=self.is_strictly_causal,
            cache_dtype=self.cache_dtype,
        )
        qkv = inputs.random(context, _storing(attention).row_width)
        bidirectional = range(20, 90) if self.is_causal else range(context)
        companions = inputs.sizes.companions

        def run(kernels: Kernels) -> Iterator[Tensor]:
            yield attend_in_chunks(kernels, attention, qkv, context, bidirectional)[-1]
            if self.is_causal:
                *_, short, single = attend_in_chunks(
                    kernels, attention, qkv, [context - 8, 7, 1], bidirectional, companions, is_strided=True
                )
                yield torch.cat([short, single])
            else:
                yield attend_in_chunks(kernels, attention, qkv, context, bidirectional, companions, is_strided=True)[-1]

        return run


def attend_in_chunks(
    kernels: Kernels,
    attention: Attention,
    qkv: Tensor,
    sizes: int | list[int],
    bidirectional: range = range(0),
    companions: int = 0,
    is_strided: bool = False,
) -> list[Tensor]:
    """Attend one sequence in the steps that `chunk_steps` gives.

    For a layer that computes only queries, `qkv` also has the keys and values that another layer stores first.
    """
    new_frames = partial(kernels.new_cache, attention)
    steps = chunk_steps(new_frames, len(qkv), sizes, bidirectional, companions, is_strided, attention.window)
    results = []
    for cache, batch in steps:
        rows = qkv[batch.positions].to(kernels.activation_dtype)
        if attention.projections == "q":
            kernels.attend(rows.clone(), cache, batch, _storing(attention))
            rows = rows[:, : attention.row_width].clone(memory_format=torch.contiguous_format)
        results.append(kernels.attend(rows, cache, batch, attention)[companions:])
    return results


def chunk_steps(
    new_frames: Callable[[int], Tensor],
    length: int,
    sizes: int | list[int],
    bidirectional: range,
    companions: int,
    is_strided: bool,
    window: int = 0,
) -> Iterator[tuple[LayerCache, Batch]]:
    """Give a step for each chunk of one sequence, on frames that are out of order and start full of NaN.

    In each batch, `companions` sequences of one token come before it. They are all alike, and share a page.

    With `is_strided`, the layer is in a second group and has one of each page's three frames. Its page table omits the
    pages behind the window, whose frames become NaN again. All entries that it should not read name a frame of NaN.
    The frames then also lie apart, with NaN between them.
    """
    num_pages = pages_for(length)
    spacing = 2 if is_strided else 1
    memory = new_frames(spacing * (num_pages + 2)).fill_(math.nan)
    frames = memory[::spacing]  # frame 0 is never written
    cache = LayerCache(frames, group=1, frames_per_page=3, frame_offset=1) if is_strided else LayerCache(frames)
    table = torch.zeros(num_pages + 1, cache.frames_per_page, dtype=torch.int32)  # the last page is the companions'
    table[:, cache.frame_offset] = torch.arange(num_pages + 1, 0, -1)
    last_visible = torch.arange(length)
    last_visible[bidirectional.start : bidirectional.stop] = bidirectional.stop - 1

    for chunk in torch.arange(length).split(sizes):
        first_page = 0
        if is_strided and window:
            first_page = max(0, int(chunk[0]) + 1 - window) // PAGE_SIZE
            frames[len(frames) - first_page :] = math.nan
            table[:first_page] = 0
        yield cache, batch_of(chunk, last_visible[chunk], companions, cache, table, first_page)


def _storing(attention: Attention) -> Attention:
    """Give a layer that fills the cache for this one. That is the layer itself, unless it computes only queries."""
    return replace(attention, projections="qkv") if attention.projections == "q" else attention


def batch_of(
    chunk: Tensor, last_visible: Tensor, companions: int, cache: LayerCache, table: Tensor, first_page: int
) -> Batch:
    """Give a batch of the companions and then the chunk, whose page table starts at `first_page`."""
    omitted = first_page * cache.frames_per_page
    table_starts = torch.zeros(cache.group + 1, companions + 1, dtype=torch.int32)
    table_starts[cache.group, :-1] = table[:-1].numel() - omitted
    table_starts[cache.group, -1] = -omitted

    zeros = torch.zeros(companions, dtype=torch.int64)
    positions = torch.cat([zeros, chunk])
    # A field that is not named below gets the positions, which is right for it or is not read by attention.
    fields = dict.fromkeys([*FIELD_SIZES, "embeddings"], positions) | {
        "counts": torch.tensor(Counts(tokens=len(positions), sequences=companions + 1)),
        "sequence_indices": torch.arange(len(positions)).clamp(max=companions),
        "height_ids": positions // 3,
        "width_ids": positions % 7,
        "last_visible": torch.cat([zeros, last_visible]),
        "query_starts": torch.tensor([*range(companions + 1), len(positions)]),
        "table_starts": table_starts,
        "page_tables": table.flatten(),
    }
    fields = {name: values.to(cache.frames.device, torch.int32) for name, values in fields.items()}
    fields["page_tables"] = fields["page_tables"][omitted:]  # cut last, so that a read before it finds frame 0
    return Batch(**fields, may_adapt=False)
