"""What the kernels are told of a mixture of experts."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from tokenloom_shard.kernels.operands.weights import Activation, Weight


@dataclass(frozen=True)
class Routing:
    """How a row's scores choose its experts and weigh them. Ties go to the lower index."""

    num_chosen: int
    normalizes: bool = True  # whether the chosen ones' weights are divided by their sum
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    epsilon: float = 0  # added to that sum, if it is one of sigmoids
    # The experts form equal groups, and only those of the best groups can be chosen. A group is rated by its best two.
    num_groups: int = 1
    num_chosen_groups: int = 1
    # A score comes in so many terms, which are added from first to last. The scores are then [rows, terms * experts].
    num_terms: int = 1


@dataclass(frozen=True)
class Experts:
    """MLPs of one shape, of which each row takes a few. The weights are from `pack_experts`."""

    up: Weight  # with the gate, if the activation has one and `gate` is None
    down: Weight
    activation: Activation
    routing: Routing
    correction_bias: Tensor | None = None  # float32 [experts]: added to the sigmoids, but only for choosing
    scales: Tensor | None = None  # float32 [experts]: multiplies each one's weight, after any normalising
    gate: Weight | None = None  # if it has another format than `up`, and so is a matmul of its own

    @property
    def gate_activation(self) -> Activation:
        """That of `gate`, whose result then multiplies that of `up`."""
        activation = self.activation.of_gate()
        assert activation
        return activation

    @property
    def count(self) -> int:
        return len(self.up.data)
