"""What a network asks of an MLP."""

from abc import abstractmethod

from torch import Tensor

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.kernels.operands import Gate
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.sublayer import Sublayer


class Mlp(Sublayer):
    """Computes each row from that row alone, and keeps nothing between steps."""

    @abstractmethod
    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Give this rank's term of the update. Both it and `x` are [rows, hidden]."""


def gate_of(config: ModelConfig) -> Gate:
    """Give the kernels' name for the activation of a model's gates."""
    return "gelu" if config.hidden_act.startswith("gelu") else "silu"
