"""What the two halves of a layer, its mixer and its MLP, have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tokenloom_shard.adapters.site import Site
from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.split import RankSlice, split_evenly
from tokenloom_shard.kernels import cases
from tokenloom_shard.model.linear import Linear
from tokenloom_shard.model.loader import WeightLoader, tensors_of


@dataclass(frozen=True)
class LayerConfig:
    """Says which layer of which model a mixer or an MLP belongs to, and which rank it is for."""

    model: ModelConfig
    index: int
    rank: int
    num_ranks: int
    prefix: str | None = None  # of its tensors' names, if they are not stored with the other layers'
    own_type: str | None = None  # for a layer that is not among the config's `layer_types`

    @property
    def layer_type(self) -> str:
        return self.own_type or self.model.layer_types[self.index]

    def name(self, within_layer: str) -> str:
        """Give the checkpoint's full name for a part of this layer."""
        prefix = self.prefix or f"{self.model.family.names.layers}.{self.index}"
        return f"{prefix}.{within_layer}"

    def split(self, total: int) -> RankSlice:
        """Give this rank's part of a dimension that the ranks divide evenly."""
        return split_evenly(total, self.rank, self.num_ranks)


class Sublayer(ABC):
    """One rank's part of a mixer or an MLP.

    The constructor decides the split from the config alone, and reads and allocates nothing of any size, since memory
    is planned from sublayers that are never loaded. `kernel_cases`, `tensors` and the forward pass need `load` first.

    The methods here cover the `linears`. A subclass that holds anything else extends them, and calls `super()`.

    The forward pass must compute only through `context.kernels`. The C kernels record it once and replay that, so they
    refuse torch's own arithmetic, even `a + b`. An operation that `Kernels` lacks is a new kernel.
    """

    norms_its_input = False  # if so, it is given the residual stream as it is
    gives_sum = False  # if so, every rank gives the whole update, and not just its own term

    def __init__(self, layer: LayerConfig) -> None:
        self.layer = layer

    @property
    @abstractmethod
    def linears(self) -> list[Linear]:
        """The matmuls that adapters can act on."""

    @property
    def num_parameters(self) -> int:
        """How many weights this rank holds. Vectors are too small to count."""
        return sum(linear.num_parameters for linear in self.linears)

    @property
    def most_packed_at_once(self) -> int:
        """How many weights its largest matrix has. Loading holds several copies of that meanwhile."""
        sizes = [linear.num_parameters for linear in self.linears]
        if self.expert_down:  # experts are packed one by one, and a gate together with its up projection
            sizes.append(2 * self.expert_down.num_parameters)
        return max(sizes, default=0)

    @property
    def expert_down(self) -> Linear | None:
        """The down projection of one of its routed experts, if it has any. Memory is planned with it."""
        return None

    def adapter_sites(self) -> list[Site]:
        return [part.site for linear in self.linears for part in linear.parts]

    def load(self, loader: WeightLoader) -> None:
        for linear in self.linears:
            linear.load(loader)

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        """Give every use of a kernel that it can make, for the start-up check."""
        for linear in self.linears:
            yield from linear.kernel_cases(has_adapters)

    def tensors(self) -> Iterator[Tensor]:
        """Give all that `load` took from the checkpoint, in a fixed order. New weights are copied over these."""
        for linear in self.linears:
            for part in linear.parts:
                yield from tensors_of(part.weight)
