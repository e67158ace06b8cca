"""Linear layers that are split over the ranks, as in Megatron: first by their outputs, and then by their inputs."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_shard.adapters.site import Site
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece
from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.rows import GateRows
from tokenloom_shard.kernels.codes import Coded
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation, Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.loader import WeightLoader


class Linear:
    """One rank's part of one matmul. Its `site` says which part, both for its weight and for any adapter's.

    A weight has one format. If the checkpoint stores some of the outputs in another, loading cuts the matmul into
    `parts`, each with its own weight and site, and the kernels write their outputs side by side.
    """

    weight: Weight  # once loaded, unless it was cut

    def __init__(self, site: Site, has_bias: bool, activation: Activation = IDENTITY) -> None:
        self.site = site
        self.has_bias = has_bias
        self.activation = activation
        self._groups: list[list[Linear]] = []  # the parts, if it was cut. Those of a gate are a group of their own

    @property
    def parts(self) -> list["Linear"]:
        """The matmuls that hold its weights, once it is loaded."""
        return [part for group in self._groups for part in group] or [self]

    @property
    def num_parameters(self) -> int:
        """The bias is too small to count."""
        return sum(outputs.size for outputs in self.site.modules.values()) * self.site.inputs.size

    def num_bytes(self, checkpoint: Checkpoint, dtype: torch.dtype) -> float:
        """Estimate the memory that it will take."""
        return checkpoint.linear_bytes(self._pieces(), dtype)

    def load(self, loader: WeightLoader) -> None:
        self._groups = self._cut(loader.checkpoint)
        for part in self.parts:
            part.weight = loader.packed(part._load_weight)

    def _load_weight(self, loader: WeightLoader) -> Weight:
        weight = self.read_weight(loader.checkpoint)
        bias = self.read_bias(loader) if self.has_bias else None
        return loader.kernels.pack(weight, bias, self.site.is_gated)

    def read_weight(self, checkpoint: Checkpoint, may_repack: bool = True) -> Tensor | Coded:
        return checkpoint.read_linear(self._pieces(), may_repack)

    def _pieces(self) -> list[Piece]:
        inputs = self.site.inputs
        return [
            Piece(f"{module}.weight", (outputs.total, inputs.total), rows, inputs.only_range)
            for module, outputs in self.site.modules.items()
            for rows in outputs.ranges
        ]

    def is_stored_alike(self, checkpoint: Checkpoint) -> bool:
        return len(checkpoint.cut_alike(self._pieces())) == 1

    def _cut(self, checkpoint: Checkpoint) -> list[list["Linear"]]:
        """Give the groups of parts, or none if one weight can hold it all."""
        if self.is_stored_alike(checkpoint):
            return []
        return [
            [half._part(pieces, half.activation) for pieces in checkpoint.cut_alike(half._pieces())]
            for half in (self.gate_and_up() if self.site.is_gated else [self])
        ]

    def gate_and_up(self) -> list["Linear"]:
        """Give two matmuls whose product this gated one is, or none if its activation is not such a product."""
        gate_activation = self.activation.of_gate()
        if gate_activation is None:
            return []
        pieces = self._pieces()
        half = len(pieces) // 2
        return [self._part(pieces[:half], gate_activation), self._part(pieces[half:], IDENTITY)]

    def _part(self, pieces: list[Piece], activation: Activation) -> "Linear":
        """Give a matmul like this one, for only some of its outputs."""
        modules = {}
        for name, its_pieces in itertools.groupby(pieces, key=lambda piece: piece.name):
            module = name.removesuffix(".weight")
            modules[module] = RankSlice(self.site.modules[module].total, tuple(piece.rows for piece in its_pieces))
        part = copy.copy(self)
        Linear.__init__(part, Site(modules, self.site.inputs), self.has_bias, activation)
        return part

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if not self._groups:
            return context.kernels.linear(x, self.weight, context.low_rank(self.site), self.activation)
        *gates, y = (_side_by_side(group, x, context) for group in self._groups)
        return context.kernels.gate_rows(y, gates[0], "identity") if gates else y

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        for part in self.parts:
            case = cases.Matmul(cases.WeightShape.of(part.weight), part.activation)
            yield case
            if has_adapters:
                yield replace(case, has_adapters=True)
        if len(self._groups) == 2:
            yield GateRows(sum(part.weight.outputs for part in self._groups[0]), "identity")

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

    def num_bytes(self, checkpoint: Checkpoint, dtype: torch.dtype) -> float:
        return self.num_parameters * dtype.itemsize

    def _cut(self, checkpoint: Checkpoint) -> list[list[Linear]]:
        return []


class RowParallelLinear(Linear):
    """Each rank reads some inputs, and computes its term of every output. The network then all-reduces the terms."""

    def __init__(self, module: str, inputs: RankSlice, num_outputs: int, has_bias: bool = False) -> None:
        super().__init__(Site({module: RankSlice.whole(num_outputs)}, inputs), has_bias)

    def read_bias(self, loader: WeightLoader) -> Tensor | None:
        bias = super().read_bias(loader)  # on every rank, so that none finds it left over
        return bias if loader.rank == 0 else None  # the sum must have it only once


def _side_by_side(parts: list[Linear], x: Tensor, context: ForwardContext) -> Tensor:
    if len(parts) == 1:
        return parts[0].forward(x, context)
    weights = [(part.weight, context.low_rank(part.site)) for part in parts]
    return context.kernels.joined_linear(x, weights, parts[0].activation)


def stored_as(names: list[str], outputs: list[RankSlice]) -> dict[str, RankSlice]:
    """Pair layers' outputs with their names in the checkpoint. One name for several means that they are fused."""
    if len(names) == 1:
        return {names[0]: RankSlice.fused(*outputs)}
    return dict(zip(names, outputs, strict=True))
