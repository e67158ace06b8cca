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
from tokenloom_shard.kernels.operands import Gate, Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.loader import WeightLoader


class Linear:
    """One rank's part of one matmul. Its `site` says which part, both for its weight and for any adapter's."""

    weight: Weight  # once loaded

    def __init__(self, site: Site, has_bias: bool) -> None:
        self.site = site
        self.has_bias = has_bias

    @property
    def num_parameters(self) -> int:
        """The bias is too small to count."""
        return sum(outputs.size for outputs in self.site.modules.values()) * self.site.inputs.size

    def load(self, loader: WeightLoader) -> None:
        weight = self.read_weight(loader.checkpoint)
        bias = self._read_bias(loader) if self.has_bias else None
        self.weight = loader.kernels.pack(weight, bias, self.site.is_gated)

    def read_weight(self, checkpoint: Checkpoint, may_repack: bool = True) -> Tensor | Coded:
        inputs = self.site.inputs
        pieces = [
            Piece(f"{module}.weight", (outputs.total, inputs.total), rows, inputs.only_range)
            for module, outputs in self.site.modules.items()
            for rows in outputs.ranges
        ]
        return checkpoint.read_linear(pieces, may_repack)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.kernels.linear(x, self.weight, context.low_rank(self.site))

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        case = self._case()
        yield case
        if has_adapters:
            yield replace(case, has_adapters=True)

    def _case(self) -> cases.Matmul:
        return cases.Matmul(cases.WeightShape.of(self.weight))

    def _read_bias(self, loader: WeightLoader) -> Tensor | None:
        parts = [
            loader.checkpoint.read(f"{module}.bias", (outputs.total,), rows)
            for module, outputs in self.site.modules.items()
            for rows in outputs.ranges
        ]
        return torch.cat(parts)


class ColumnParallelLinear(Linear):
    """Each rank reads all the inputs, and computes some outputs of each of the `modules`."""

    def __init__(self, modules: dict[str, RankSlice], num_inputs: int, has_bias: bool = False) -> None:
        super().__init__(Site(modules, RankSlice.whole(num_inputs)), has_bias)


class GeluLinear(ColumnParallelLinear):
    """Its kernel also applies the exact GELU. It takes no adapters."""

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.kernels.gelu(x, self.weight)

    def _case(self) -> cases.Matmul:
        return cases.Matmul(cases.WeightShape.of(self.weight), "gelu")


class GatedLinear(Linear):
    """A column-parallel gate and up projection. Its kernel gives the activated gate times the up projection."""

    def __init__(self, modules: dict[str, RankSlice], num_inputs: int, gate: Gate, has_bias: bool = False) -> None:
        super().__init__(Site(modules, RankSlice.whole(num_inputs), is_gated=True), has_bias)
        self.gate = gate

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.kernels.gated(x, self.weight, context.low_rank(self.site), self.gate)

    def _case(self) -> cases.Matmul:
        return cases.Matmul(cases.WeightShape.of(self.weight), "gated", self.gate)


class RowParallelLinear(Linear):
    """Each rank reads some inputs, and computes its term of every output. The network then all-reduces the terms."""

    def __init__(self, module: str, inputs: RankSlice, num_outputs: int, has_bias: bool = False) -> None:
        super().__init__(Site({module: RankSlice.whole(num_outputs)}, inputs), has_bias)

    def _read_bias(self, loader: WeightLoader) -> Tensor | None:
        bias = super()._read_bias(loader)  # on every rank, so that none finds it left over
        return bias if loader.rank == 0 else None  # the sum must have it only once


def stored_as(names: list[str], outputs: list[RankSlice]) -> dict[str, RankSlice]:
    """Pair layers' outputs with their names in the checkpoint. One name for several means that they are fused."""
    if len(names) == 1:
        return {names[0]: RankSlice.fused(*outputs)}
    return dict(zip(names, outputs, strict=True))
