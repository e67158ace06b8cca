"""What a network asks of an MLP."""

from abc import abstractmethod

from torch import Tensor

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.kernels.operands.weights import Activation
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.sublayer import Sublayer


class Mlp(Sublayer):
    """Computes each row from that row alone, and keeps nothing between steps."""

    @abstractmethod
    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Give this rank's term of the update. Both it and `x` are [rows, hidden]."""


def activation_of(config: ModelConfig) -> Activation:
    """Give the activation of a decoder's MLPs and experts."""
    if config.swiglu_limit:
        return Activation("clamped_silu", is_gated=True, limit=config.swiglu_limit, alpha=config.swiglu_alpha)
    if config.hidden_act == "relu2":
        has_gate = len(config.family.names.up) > 1  # Nemotron has none
        return Activation("relu2", is_gated=has_gate)
    return Activation("tanh_gelu" if config.hidden_act.startswith("gelu") else "silu", is_gated=True)
