"""How a model's layers share the KV cache's memory.

Layers with the same retention form a *group*, and a sequence has one page table for each group. Groups differ in size,
so their pages do too. To let all of them draw on one pool, memory is cut into equal *frames*. A frame holds one page of
tokens for as many layers as divide every group's size, and a page is as many frames as its group needs.

In a model whose layers are all alike, there is one group, and a page is one frame. Gemma 3 27B has 10 full layers and
52 with a window, so a frame holds 2 layers, a full page is 5 frames and a window's page is 26. No memory is padding.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext, Retention
from tokenloom_shard.scheduler.pages import pages_for


class CacheGroup(NamedTuple):
    retention: Retention
    frames_per_page: int


class LayerPlace(NamedTuple):
    """Where a layer finds its keys and values, given one of its group's pages."""

    group: int
    frame_offset: int  # which of the page's frames
    tensor: int  # which of the cache's tensors, each of which has a row for every frame


@dataclass(frozen=True)
class CacheLayout:
    groups: list[CacheGroup]
    layers: list[LayerPlace]
    tensor_shapes: list[tuple[int, ...]]  # of one row of each tensor

    @property
    def frames_for_all_layers(self) -> int:
        """The frames that one page of tokens takes in all groups together. Limits and metrics count in this unit."""
        return sum(group.frames_per_page for group in self.groups)

    def most_table_entries(self, limits: pb.Limits) -> int:
        """Give a bound on the length of all the page tables that one step reads."""
        context = limits.max_total_tokens
        chunk_pages = pages_for(most_step_tokens(limits))
        entries = 0
        for retention, frames_per_page in self.groups:
            pages_read = pages_for(context) - retention.first_page(context - 1)
            partial_pages = 2  # one at each end
            entries += frames_per_page * (limits.max_batch_size * (pages_read + partial_pages) + chunk_pages)
        return entries


def most_step_tokens(limits: pb.Limits) -> int:
    """A step has its prompt tokens, and one token for each decoding sequence. Drafts fill only what is left of that."""
    return limits.max_batch_prefill_tokens + limits.max_batch_size


def lay_out_cache(specs: list[CacheSpec]) -> CacheLayout:
    """Group the layers that `specs` describe. With no specs, pages only count the memory that a model keeps itself."""
    if not specs:
        return CacheLayout([CacheGroup(FullContext(), 1)], [], [])

    members: dict[Retention, list[int]] = {}
    for layer, spec in enumerate(specs):
        members.setdefault(spec.retention, []).append(layer)
    if len(members) > 1 and len({spec.page_shape for spec in specs}) > 1:
        members = {FullContext(): list(range(len(specs)))}  # layers of different shapes cannot trade frames

    layers_per_frame = math.gcd(*map(len, members.values()))
    groups: list[CacheGroup] = []
    places: dict[int, LayerPlace] = {}
    for retention, layers in members.items():
        for index, layer in enumerate(layers):
            frame_offset, tensor = divmod(index, layers_per_frame)
            places[layer] = LayerPlace(len(groups), frame_offset, tensor)
        groups.append(CacheGroup(retention, len(layers) // layers_per_frame))

    shapes = {place.tensor: specs[layer].page_shape for layer, place in places.items()}
    return CacheLayout(groups, [places[layer] for layer in range(len(specs))], list(shapes.values()))
