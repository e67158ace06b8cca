"""What the parts of a network are given to load their weights with."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model import rotary


@dataclass(frozen=True)
class WeightLoader:
    """Serves one rank while it loads one network, and is then dropped."""

    config: ModelConfig
    checkpoint: Checkpoint
    kernels: Kernels  # they pack the weights, and own the device
    rank: int
    context_length: int  # the most tokens in a sequence
    _shared: dict[Hashable, Tensor] = field(default_factory=dict)

    def vector(self, name: str, size: int) -> Tensor:
        """Read a whole vector, and give it in float32 on the device."""
        stored = self.checkpoint.read(name, (size,))
        return stored.to(self.kernels.device.torch, torch.float32, copy=True)

    def gains(self, norm: str, size: int) -> Tensor:
        """Read the gains of an RMS norm."""
        return self.vector(f"{norm}.weight", size) + self.config.family.gain_offset

    def rotary_table(self, layer_type: str, head_dim: int) -> Tensor:
        rope = self.config.ropes[layer_type]
        most_positions = self.config.max_position_embeddings
        key = ("rotary", layer_type, head_dim)
        return self.shared(key, lambda: rotary.rotary_table(rope, head_dim, most_positions, self.context_length))

    def query_scales(self, layer_type: str) -> Tensor:
        rope = self.config.ropes[layer_type]
        return self.shared(("query scales", layer_type), lambda: rotary.query_scales(rope, self.context_length))

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """Give every layer that asks with the same key one tensor on the device, which is made only once."""
        if key not in self._shared:
            self._shared[key] = make().to(self.kernels.device.torch)
        return self._shared[key]


def tensors_of(weight: Weight) -> Iterator[Tensor]:
    """Give everything in a packed weight that came from the checkpoint."""
    yield weight.data
    if weight.bias is not None:
        yield weight.bias
    if weight.coding and weight.coding.order is not None:
        yield weight.coding.order
