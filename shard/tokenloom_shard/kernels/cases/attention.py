"""The case of attention."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.batch import FIELD_SIZES, Batch, Counts
from tokenloom_shard.kernels.cases.base import Case, Inputs, Run
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.scheduler.pages import pages_for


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
        )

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
        )
        qkv = inputs.random(context, (self.heads + 2 * self.kv_heads) * self.head_dim)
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
    """Attend one sequence chunk by chunk, on frames that are out of order and start full of NaN.

    In each batch, `companions` sequences of one token come before it. They are all alike, and share a page.

    With `is_strided`, the layer is in a second group and has one of each page's three frames. Its page table omits the
    pages behind the window, whose frames become NaN again. All entries that it should not read name a frame of NaN.
    """
    num_pages = pages_for(len(qkv))
    frames = kernels.new_cache(attention, num_pages + 2).fill_(math.nan)  # frame 0 is never written
    cache = LayerCache(frames, group=1, frames_per_page=3, frame_offset=1) if is_strided else LayerCache(frames)
    table = torch.zeros(num_pages + 1, cache.frames_per_page, dtype=torch.int32)  # the last page is the companions'
    table[:, cache.frame_offset] = torch.arange(num_pages + 1, 0, -1)
    last_visible = torch.arange(len(qkv))
    last_visible[bidirectional.start : bidirectional.stop] = bidirectional.stop - 1

    results = []
    for chunk in torch.arange(len(qkv)).split(sizes):
        first_page = 0
        if is_strided and attention.window:
            first_page = max(0, int(chunk[0]) + 1 - attention.window) // PAGE_SIZE
            frames[len(frames) - first_page :] = math.nan
            table[:first_page] = 0
        batch = _batch_of(chunk, last_visible[chunk], companions, cache, table, first_page)
        rows = qkv[batch.positions].to(kernels.activation_dtype)
        results.append(kernels.attend(rows, cache, batch, attention)[companions:])
    return results


def _batch_of(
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
