"""Packs weights for the C kernels, and describes the operations that read them."""

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.kernels.codes import CodeFormat, Coding
from tokenloom_shard.kernels.cpu.abi import (
    BF16_PAIRS,
    CHUNK,
    CODES,
    FOLDED,
    ROUNDED_CHUNK_BYTES,
    Op,
    PackedAdapters,
    PackedWeight,
    address_of,
    matrix,
)
from tokenloom_shard.kernels.cpu.base import CpuBase
from tokenloom_shard.kernels.cpu.q6_k import rearrange_q6_k
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation, LowRank, Weight

LINE_FLOATS = 16  # in one of the CPU's cache lines
FUNCTIONS = ("identity", "soft_cap", "gelu", "tanh_gelu", "silu", "relu2", "clamped_silu")  # `enum function`


class _Activation(ctypes.Structure):
    """Mirrors `activation` in `c/activations.h`."""

    _fields_ = (
        ("function", ctypes.c_int32),
        ("is_gated", ctypes.c_int32),
        ("limit", ctypes.c_float),
        ("alpha", ctypes.c_float),
    )


class _PreparedMatmul(NamedTuple):
    """An operation and the buffers that it points to, which must be held until it has run or is recorded."""

    op: Op
    y: Tensor
    rounded_x: Tensor | None


class CpuMatmuls(CpuBase):
    """Calls the kernels of `c/linear.h`."""

    # The integer matmul has code of its own for one row and for two, and cuts seven into tiles of 4, 2 and 1.
    # 17 rows reach its tile of 8, and 129 the tile that reads unpacked codes.
    tile_limits = (1, 6, 16, 128, 256)

    def rounds_inputs(self, code_format: CodeFormat | None) -> bool:
        return code_format not in (None, CodeFormat.FP8)

    def lay_out(self, weight: Tensor) -> Tensor:
        """Cut the outputs into panels, as `packed_index` in vector.h finds them. k counts the inputs."""
        weight = _pad_rows(weight, self._panel_columns)
        is_bf16 = self.dtype == torch.bfloat16 and weight.is_floating_point()
        panels: Tensor
        if is_bf16 and self._format == BF16_PAIRS:  # [panel][k / 2][column][k % 2]
            if weight.shape[1] % 2:
                weight = functional.pad(weight, (0, 1))
            panels = weight.unflatten(1, (-1, 2)).unflatten(0, (-1, self._panel_columns)).transpose(1, 2)
        elif is_bf16:  # [panel][k][column % lanes][column / lanes]
            panels = weight.unflatten(0, (-1, 2, self._lanes)).permute(0, 3, 2, 1)
        else:  # [panel][k][column]
            panels = weight.unflatten(0, (-1, self._panel_columns)).transpose(1, 2)
        return panels

    def lay_out_codes(self, words: Tensor, coding: Coding) -> Tensor:
        if coding.format is CodeFormat.FP8:  # by halves of words, so that a vector has two inputs for all of a panel
            return self.lay_out(words.view(torch.int16))
        panels = self.lay_out(words)
        return rearrange_q6_k(panels) if coding.format is CodeFormat.Q6_K else panels

    def compress(self, laid_out: Tensor) -> Tensor:
        """Fold bfloat16 weights into 12 bits each, as fold.h describes. The result is int16, with no coding."""
        laid_out = laid_out.to(self.dtype)
        group_weights = 8 * self._lanes  # four vectors of 16-bit numbers
        num_groups, rest = divmod(math.prod(laid_out.shape[1:]), group_weights)
        if self.dtype != torch.bfloat16 or not self._set.folds or rest or not laid_out.numel():
            return laid_out
        panels = laid_out.flatten(1).contiguous().view(torch.float32)
        header_lines = math.ceil(num_groups / (2 * LINE_FLOATS))  # 16 bits for each group
        offset_lines = 1
        folded = torch.zeros(len(panels), LINE_FLOATS * (offset_lines + header_lines) + panels.shape[1])
        self._run(folded, Op(self._kernel("fold"), x=matrix(panels), y=matrix(folded)))
        return folded.view(torch.int16)

    def interleave(self, both: Tensor) -> Tensor:
        halves = [_pad_rows(half, self._lanes).unflatten(0, (-1, self._lanes)) for half in both.chunk(2)]
        return torch.stack(halves, 1).flatten(0, 2)

    def _pack_bias(self, bias: Tensor) -> Tensor:
        return _pad_rows(bias, self._panel_columns).float().clone()

    def embed(self, ids: Tensor, weight: Weight, first_id: int, scale: float = 1) -> Tensor:
        y = self._new(ids, weight.inputs)
        op = Op(self._kernel("embed"), y=matrix(y), indices=ids.data_ptr(), first_id=first_id, scale=scale)
        op.weight = self._describe(weight)
        self._run(y, op)
        return y

    def linear(
        self, x: Tensor, weight: Weight, low_rank: LowRank | None = None, activation: Activation = IDENTITY
    ) -> Tensor:
        return self._linear_into(None, x, weight, low_rank, activation)

    def joined_linear(
        self, x: Tensor, parts: Sequence[tuple[Weight, LowRank | None]], activation: Activation = IDENTITY
    ) -> Tensor:
        """Each part writes whole panels. So they run from left to right, each over what the one before spilled."""
        *starts, width = itertools.accumulate((weight.outputs for weight, _ in parts), initial=0)
        y = self._new(x, width + (self._panel_columns if any(start % self._panel_columns for start in starts) else 0))
        for start, (weight, low_rank) in zip(starts, parts, strict=True):
            self._linear_into(y[:, start : start + weight.outputs], x, weight, low_rank, activation)
        return y[:, :width]

    def _linear_into(
        self, y: Tensor | None, x: Tensor, weight: Weight, low_rank: LowRank | None, activation: Activation
    ) -> Tensor:
        op, y, rounded_x = self._prepare_matmul(x, weight, activation, y)
        if low_rank:
            narrow = self._new(x, low_rank.max_rank)
            # An adapter shares the weight's rounded x, if that is in pairs.
            pairs = self._new(x, weight.inputs) if weight.coding or rounded_x is None else rounded_x
            op.adapters = self._describe_adapters(low_rank)
            op.adapters.narrow = matrix(narrow)
            op.adapters.pairs = matrix(pairs)
        self._run(y, op)
        return y

    def _prepare_matmul(
        self, x: Tensor, weight: Weight, activation: Activation = IDENTITY, y: Tensor | None = None
    ) -> _PreparedMatmul:
        assert x.shape[1] == weight.inputs
        if y is None:
            y = self._new(x, weight.outputs)
        op = Op(self._kernel("linear"), x=matrix(x), y=matrix(y), weight=self._describe(weight))
        op.arguments = ctypes.addressof(_describe_activation(activation))
        rounded_width = self._rounded_width(weight)
        if not rounded_width:
            return _PreparedMatmul(op, y, None)
        rounded_x = self._new(x, rounded_width)
        op.z = matrix(rounded_x)
        return _PreparedMatmul(op, y, rounded_x)

    def _rounded_width(self, weight: Weight) -> int:
        """Give the floats that a row of x takes in the form that `round_row` gives it, or 0 if it is read as it is."""
        coding = weight.coding
        if not coding:
            return math.ceil(weight.inputs / 2) if self._format == BF16_PAIRS else 0
        if not self.rounds_inputs(coding.format):
            return coding.depth
        # One more line keeps the rows from competing for the same few sets of the CPU's cache.
        return math.ceil(coding.depth / CHUNK) * ROUNDED_CHUNK_BYTES // 4 + LINE_FLOATS

    def _describe(self, weight: Weight) -> PackedWeight:
        data = weight.data
        packed = PackedWeight(data.data_ptr(), address_of(weight.bias), format=self._format, depth=weight.inputs)
        packed.columns = len(data) * self._panel_columns
        packed.panel_bytes = data.stride(0) * data.itemsize
        if coding := weight.coding:
            packed.format = CODES[coding.format]
            packed.order = address_of(coding.order)
            packed.depth = coding.depth
            packed.block = coding.block
            packed.integers = self._set.integers if self.rounds_inputs(coding.format) else None
        elif data.dtype == torch.int16:
            packed.format = FOLDED
        return packed

    def _describe_adapters(self, low_rank: LowRank) -> PackedAdapters:
        """Give all but their scratch."""
        return PackedAdapters(
            pool=low_rank.pool.data_ptr(),
            table=low_rank.table.data_ptr(),
            slots=low_rank.slots.data_ptr(),
            count=low_rank.count.data_ptr(),
            format=self._format,
        )


@functools.cache  # which keeps it alive for the operations that point to it
def _describe_activation(activation: Activation) -> _Activation:
    return _Activation(FUNCTIONS.index(activation.function), activation.is_gated, activation.limit, activation.alpha)


def _pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    missing = -len(tensor) % multiple
    if not missing:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
