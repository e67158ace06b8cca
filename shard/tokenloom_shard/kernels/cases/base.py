"""What all cases share: their sizes, their random numbers, and what the check asks of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_shard.kernels import codes, tiles
from tokenloom_shard.kernels.codes import Coded, CodeFormat
from tokenloom_shard.kernels.codes.gguf_encoding import FILE_BLOCKS
from tokenloom_shard.kernels.operands.weights import Weight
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

# The root mean square of the weights that random bytes stand for, where their float16 scale is 1.
GGUF_MAGNITUDES = {
    CodeFormat.Q4_0: 4.6,
    CodeFormat.Q5_0: 9.2,
    CodeFormat.Q8_0: 74,
    CodeFormat.IQ4_NL: 68,
    CodeFormat.Q4_K: 260,
    CodeFormat.Q5_K: 530,
    CodeFormat.Q6_K: 1370,
    CodeFormat.IQ4_XS: 1260,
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
    format: CodeFormat | None = None  # if it is quantised
    block: int = 0

    @classmethod
    def of(cls, weight: Weight) -> "WeightShape":
        has_bias = weight.bias is not None
        if coding := weight.coding:
            return cls(weight.outputs, coding.depth, has_bias, coding.format, coding.block)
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

    def matmul_inputs(self, like: WeightShape) -> int:
        """Give the inputs to which a matmul is shrunk. Kernels that round them take a super-block's worth at a time."""
        rounded = 2 * codes.SUPER_BLOCK if self._kernels.rounds_inputs(like.format) else 0
        return shrink(like.inputs, max(self.sizes.matrix, like.block, rounded))

    def random(self, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator).to(self.device) * scale
        return values.to(self._kernels.dtype).float()

    def weight(self, rows: int, inputs: int, like: WeightShape) -> Tensor | Coded:
        """Give a weight that is quantised as `like` is, and keeps a row's results near 1."""
        match like.format:
            case None:
                return self.random(rows, inputs, scale=inputs**-0.5)
            case CodeFormat.INT4 | CodeFormat.INT8:
                return self._integers(rows, inputs, like.format.bits, like.block)
            case CodeFormat.MXFP4 | CodeFormat.NVFP4:
                return self._fp4(rows, inputs, like.format)
            case CodeFormat.FP8:
                return self._fp8(rows, inputs, like.block)
            case _:
                return self._gguf(rows, inputs, like.format, like.block)

    def _bytes(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.uint8)

    def _fp4(self, rows: int, inputs: int, code_format: CodeFormat) -> Coded:
        values = self._bytes(0, 256, rows, math.ceil(inputs / 2))
        num_blocks = math.ceil(inputs / codes.FP4_BLOCKS[code_format])
        if code_format is CodeFormat.MXFP4:  # in either format, the scales are from 1 / 4 to 1
            scales = self._bytes(125, 128, rows, num_blocks)
        else:
            scales = self._bytes(40, 57, rows, num_blocks).view(torch.float8_e4m3fn)
        factors = torch.rand(rows, generator=self._generator) * 0.75 * inputs**-0.5
        return codes.encode_fp4(values, scales, range(inputs), factors)

    def _fp8(self, rows: int, inputs: int, block: int) -> Coded:
        values = self._bytes(0, 127, rows, inputs) | self._bytes(0, 2, rows, inputs) << 7  # all but NaN
        scales = torch.rand(rows, math.ceil(inputs / block), generator=self._generator) / 75 * inputs**-0.5
        return codes.encode_fp8(values.view(torch.float8_e4m3fn), scales, block, range(inputs))

    def _gguf(self, rows: int, inputs: int, code_format: CodeFormat, block: int) -> Coded:
        file_block = FILE_BLOCKS[code_format]
        data = self._bytes(0, 256, rows, math.ceil(inputs / block) * file_block.itemsize)
        blocks = data.numpy().view(file_block)
        scales = torch.rand(blocks.shape, generator=self._generator).numpy() * 3 - 1.5
        blocks["scale"] = scales / GGUF_MAGNITUDES[code_format] * inputs**-0.5
        if code_format in (CodeFormat.Q4_K, CodeFormat.Q5_K):
            blocks["minimum"] = blocks["scale"] * 2 ** (code_format.bits - 1)  # which centres the weights
        return codes.encode_gguf(data, code_format, range(inputs))

    def _integers(self, rows: int, inputs: int, bits: int, block: int) -> Coded:
        levels = 2**bits
        values = self._bytes(0, levels, rows, inputs)
        num_blocks = math.ceil(inputs / block)
        scales = torch.rand(rows, num_blocks, generator=self._generator) * 4 / levels * inputs**-0.5
        zeros = self._bytes(levels // 4, 3 * levels // 4, rows, num_blocks)
        return codes.encode(values, scales, zeros, torch.arange(inputs) // block, bits)


class Case(ABC):
    """One use of a kernel. Cases are values, so a model's many like layers make one."""

    @abstractmethod
    def prepare(self, inputs: Inputs) -> Run:
        """Make the numbers once, and give a function that runs any kernels on them."""

    def weight_formats(self) -> list[CodeFormat | None]:
        """Give the formats of the weights that it multiplies by, as far as they may be quantised."""
        return []

    def tolerance(self, usual: float) -> float:
        """Give the error that is allowed, if `usual` is what the kernels' type calls for."""
        return usual


def shrink(width: int, to: int) -> int:
    """Cut a width down to about `to`. Its remainder is kept, since that decides on masks and on alignment."""
    return min(width, to + width % tiles.PART_MULTIPLE)


def last_rows(kernels: Kernels, x: Tensor, count: int) -> Tensor:
    """Give a copy of the last rows, which is aligned as a step's activations are."""
    return x[-count:].to(kernels.activation_dtype, copy=True)
