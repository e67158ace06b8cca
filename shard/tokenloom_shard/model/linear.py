"""Linear layers that are split over the ranks, as in Megatron: first by their outputs, and then by their inputs."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_shard.adapters.site import Site
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece
from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.codes import Coded
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation, Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.loader import WeightLoader


class Linear:
    """One rank's part of one matmul. Its `site` says which part, both for its weight and for any adapter's."""

    weight: Weight  # once loaded

    def __init__(self, site: Site, has_bias: bool, activation: Activation = IDENTITY) -> None:
        self.site = site
        self.has_bias = has_bias
        self.activation = activation

    @property
    def num_parameters(self) -> int:
        """The bias is too small to count."""
        return sum(outputs.size for outputs in self.site.modules.values()) * self.site.inputs.size

    def load(self, loader: WeightLoader) -> None:
        weight = self.read_weight(loader.checkpoint)
        bias = self.read_bias(loader) if self.has_bias else None
        self.weight = loader.kernels.pack(weight, bias, self.site.is_gated)

    def read_weight(self, checkpoint: Checkpoint, may_repack: bool = True) -> Tensor | Coded:
        return checkpoint.read_linear(self._pieces(), may_repack)

    def _pieces(self) -> list[Piece]:
        inputs = self.site.inputs
        return [
            Piece(f"{module}.weight", (outputs.total, inputs.total), rows, inputs.only_range)
            for module, outputs in self.site.modules.items()
            for rows in outputs.ranges
        ]

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.kernels.linear(x, self.weight, context.low_rank(self.site), self.activation)

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        case = cases.Matmul(cases.WeightShape.of(self.weight), self.activation)
        yield case
        if has_adapters:
            yield replace(case, has_adapters=True)

    def read_bias(self, loader: WeightLoader) -> Tensor | None:
        parts = [
            loader.checkpoint.read(f"{module}.bias", (outputs.total,), rows)
            for module, outputs in self.site.modules.items()
            for rows in outputs.ranges
        ]
        return torch.cat(parts)


class ColumnParallelLinear(Linear):
    """Each rank reads all the inputs, and computes some outputs of each of the `modules`.

    Its kernel also applies the activation. For a gated one, the modules are the gate and then the up projection.
    """

    def __init__(
        self, modules: dict[str, RankSlice], num_inputs: int, has_bias: bool = False, activation: Activation = IDENTITY
    ) -> None:
        site = Site(modules, RankSlice.whole(num_inputs), is_gated=activation.is_gated)
        super().__init__(site, has_bias, activation)


class UnquantizedLinear(ColumnParallelLinear):
    """A layer with a few outputs that steer many others. Quantising it would save nothing, and change them all."""

    def read_weight(self, checkpoint: Checkpoint, may_repack: bool = True) -> Tensor:
        return torch.cat([checkpoint.read(*piece) for piece in self._pieces()])


class RowParallelLinear(Linear):
    """Each rank reads some inputs, and computes its term of every output. The network then all-reduces the terms."""

    def __init__(self, module: str, inputs: RankSlice, num_outputs: int, has_bias: bool = False) -> None:
        super().__init__(Site({module: RankSlice.whole(num_outputs)}, inputs), has_bias)

    def read_bias(self, loader: WeightLoader) -> Tensor | None:
        bias = super().read_bias(loader)  # on every rank, so that none finds it left over
        return bias if loader.rank == 0 else None  # the sum must have it only once


def stored_as(names: list[str], outputs: list[RankSlice]) -> dict[str, RankSlice]:
    """Pair layers' outputs with their names in the checkpoint. One name for several means that they are fused."""
    if len(names) == 1:
        return {names[0]: RankSlice.fused(*outputs)}
    return dict(zip(names, outputs, strict=True))
