"""What all cases share: their sizes, their random numbers, and what the check asks of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_shard.kernels import codes, tiles
from tokenloom_shard.kernels.codes import Coded
from tokenloom_shard.kernels.operands import Weight
from tokenloom_shard.kernels.reference import Kernels

# Gives a kernel's results for the same last rows, computed in batches of different sizes. The largest comes first.
Run = Callable[[Kernels], Iterator[Tensor]]


@dataclass(frozen=True)
class CaseSizes:
    """How large the cases are on one kind of device."""

    matrix: int  # a side of a weight
    experts: int  # the width of a mixture's input
    expert_inner: int
    vocabulary: int
    context: int
    window: float  # a longer one is cut to this, so that the context has pages behind it
    companions: int  # other sequences in an attention's batch


SIZES = {
    # Just over one block of everything, so that a start takes no noticeable time.
    "cpu": CaseSizes(matrix=128, experts=128, expert_inner=128, vocabulary=128, context=270, window=100, companions=2),
    # Enough to fill every pipeline, to give a program several segments, and to search for a tile in several blocks.
    "cuda": CaseSizes(
        matrix=tiles.ALIKE_FROM,
        experts=1024,
        expert_inner=256,
        vocabulary=10_240,
        context=1100,
        window=math.inf,  # a window is a constant of the binary
        companions=300,
    ),
}


def warm_up_sizes(kernels: Kernels, most_rows: int, sharers: float = 1) -> list[int]:
    """Give a number of rows for each tile that a step can use, the largest first.

    `sharers` is the number of weights among which the rows are divided, as they are among experts.
    """
    firsts = [1, *(int(limit * sharers) + 1 for limit in kernels.tile_limits)]
    return [rows for rows in reversed(firsts) if rows <= most_rows]


@dataclass(frozen=True)
class WeightShape:
    """All that the choice of a kernel takes from a weight."""

    outputs: int  # of a gated layer: after the gate
    inputs: int
    has_bias: bool = False
    bits: int = 0  # of its codes; 0 if it is not quantised
    block: int = 0

    @classmethod
    def of(cls, weight: Weight) -> "WeightShape":
        has_bias = weight.bias is not None
        if coding := weight.coding:
            return cls(weight.outputs, coding.depth, has_bias, coding.bits, coding.block)
        return cls(weight.outputs, weight.inputs, has_bias)


class Inputs:
    """Makes the cases' numbers. They are exact in the type of the kernels under test."""

    def __init__(self, kernels: Kernels, most_rows: int) -> None:
        self.device = kernels.device.torch
        self.sizes = SIZES[kernels.device.kind]
        self._kernels = kernels
        self._most_rows = most_rows
        self._generator = torch.Generator().manual_seed(0)

    def row_counts(self, columns: int, sharers: float = 1) -> list[int]:
        """Give the batch sizes at which to check a weight that has so many columns in the real model."""
        most_rows = self._most_rows
        if columns >= tiles.WIDE_COLUMNS:  # once shrunk, it takes more rows to reach the same tiles
            most_rows = max(most_rows, math.ceil(tiles.WIDE_TILE_ROWS * sharers))
        return warm_up_sizes(self._kernels, most_rows, sharers)

    def random(self, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator).to(self.device) * scale
        return values.to(self._kernels.dtype).float()

    def weight(self, rows: int, inputs: int, like: WeightShape) -> Tensor | Coded:
        """Give a weight that is quantised as `like` is, and keeps a row's results near 1."""
        if not like.bits:
            return self.random(rows, inputs, scale=inputs**-0.5)
        levels = 2**like.bits
        values = torch.randint(levels, (rows, inputs), generator=self._generator, dtype=torch.uint8)
        num_blocks = math.ceil(inputs / like.block)
        scales = torch.rand(rows, num_blocks, generator=self._generator) * 4 / levels * inputs**-0.5
        zeros = torch.full_like(scales, levels // 2)
        return codes.encode(values, scales, zeros, torch.arange(inputs) // like.block, like.bits)


class Case(ABC):
    """One use of a kernel. Cases are values, so a model's many like layers make one."""

    @abstractmethod
    def prepare(self, inputs: Inputs) -> Run:
        """Make the numbers once, and give a function that runs any kernels on them."""

    def tolerance(self, usual: float) -> float:
        """Give the error that is allowed, if `usual` is what the kernels' type calls for."""
        return usual


def shrink(width: int, to: int) -> int:
    """Cut a width down to about `to`. Its remainder is kept, since that decides on masks and on alignment."""
    return min(width, to + width % tiles.PART_MULTIPLE)


def last_rows(kernels: Kernels, x: Tensor, count: int) -> Tensor:
    """Give a copy of the last rows, which is aligned as a step's activations are."""
    return x[-count:].to(kernels.activation_dtype, copy=True)
