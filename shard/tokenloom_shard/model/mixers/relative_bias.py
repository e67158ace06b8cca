"""MPNet's attention, which adds a learned bias to each score, by the distance between the query and the key."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mixers.attention import AttentionMixer
from tokenloom_shard.model.sublayer import LayerConfig

TABLE = "encoder.relative_attention_bias.weight"  # [buckets, heads], which all layers share
BUCKETS = 32
FARTHEST = 128  # distances from here on share the last bucket of their direction


class RelativeBiasAttention(AttentionMixer):
    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        self.attention = replace(self.attention, bias=torch.empty(self.heads.size, 0))

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        bias = loader.shared(TABLE, self._read_bias)
        self.attention = replace(self.attention, bias=bias)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        assert self.attention.bias is not None
        yield self.attention.bias

    def _read_bias(self, loader: WeightLoader) -> Tensor:
        """Give this rank's biases as [heads, 2 * context], for every offset that a sequence can have."""
        table = loader.checkpoint.read(TABLE, (BUCKETS, self.heads.total), range(BUCKETS), self.heads.only_range)
        offsets = torch.arange(-loader.context_length, loader.context_length)
        return table[_buckets(offsets)].T.float().contiguous()


def _buckets(offsets: Tensor) -> Tensor:
    """Give the bucket of each offset, which is a key's position less its query's.

    Each direction has half of the buckets. Half of those hold one near distance each, and the rest grow ever wider.
    """
    per_direction = BUCKETS // 2
    near = per_direction // 2
    distances = offsets.abs()
    way_to_farthest = (distances.clamp(min=near) / near).log() / math.log(FARTHEST / near)
    far_buckets = (near + (way_to_farthest * near).long()).clamp(max=per_direction - 1)
    buckets = torch.where(distances < near, distances, far_buckets)
    return torch.where(offsets > 0, buckets + per_direction, buckets)
