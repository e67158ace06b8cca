"""What matmuls take beside their inputs: packed weights, activations, and adapters."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from tokenloom_shard.kernels.codes import Coding

WIDEST_PADDING = 32  # no kernels pad a weight's side to a multiple of more


def padded(size: int) -> int:
    """Give the most that a weight's side of this size can take once it is packed."""
    return size + -size % WIDEST_PADDING


@dataclass(frozen=True)
class Weight:
    """A linear layer, laid out as the kernels that packed it want. No other kernels can read it."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # of a gated layer: after the gate
    inputs: int
    coding: Coding | None = None  # if `data` is quantised

    def of_expert(self, index: int) -> "Weight":
        """Give one of the weights that `pack_experts` stacked."""
        return replace(self, data=self.data[index], bias=None if self.bias is None else self.bias[index])


@dataclass(frozen=True)
class Activation:
    """What a matmul does to its sums, once the bias and any adapter have been added.

    `soft_cap` is limit * tanh(x / limit), `gelu` is exact, and `relu2` is the square of the ReLU. `clamped_silu` is
    gpt-oss's: x * sigmoid(alpha * x), for an x of at most `limit`. As a gate, it also clamps the up projection to
    within `limit` of zero, and then adds 1 to it.
    """

    function: Literal["identity", "soft_cap", "gelu", "tanh_gelu", "silu", "relu2", "clamped_silu"] = "identity"
    is_gated: bool = False  # the weight was packed as a gate and an up projection, and the result is f(gate) * up
    limit: float = 0
    alpha: float = 1

    @classmethod
    def soft_cap(cls, cap: float) -> "Activation":
        """Give the soft cap that a config asks for, in which 0 means none."""
        return cls("soft_cap", limit=cap) if cap else cls()

    def of_gate(self) -> "Activation | None":
        """Give the f for which this gated one is f(gate) * up, or None if it changes the up projection too."""
        return None if self.function == "clamped_silu" else replace(self, is_gated=False)


IDENTITY = Activation()


@dataclass(frozen=True)
class LowRank:
    """What adapters add to one matmul, before its activation: x * A.T * B.T, by each row's own A and B."""

    pool: Tensor  # flat; every slot's A and B, packed as weights are
    table: Tensor  # int64 [slots, 3]: where A starts in the pool, where B does, and LoRA's rank, which may be 0
    max_rank: int
    slots: Tensor  # int32 [rows]; -1: no adapter
    count: Tensor  # int32; 0 if no row of the step has one
