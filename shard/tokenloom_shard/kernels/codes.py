"""Weights that stay quantised in memory: each format's layout, which all kernels read, and the ways in and out of it.

An output's row is int32 words. It holds all that is needed to decode it, so rows of one coding can be joined at will.

Integers lie in blocks. A block's first word is its float32 scale, with the zero point in place of the lowest 8 bits; a
weight is (code - zero point) * scale. The codes follow, in runs of 32. The low halves of a run's words hold its first
16 codes and the high halves the rest, so a shift and a mask give a pair of 16-bit integers.

FP8 lies in blocks too: a float32 scale, and then E4M3 numbers in order.

MXFP4 and NVFP4 are indices into `FP4_VALUES`, in order from a word's lowest bits up. A row starts with a float32 factor
for all of it. Bundles of four blocks follow, of which the last may have fewer. A bundle's first word has a byte for
each block's scale, which is a power of two (E8M0) in MXFP4 and an E4M3 number in NVFP4.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

RUN = 32
ZERO_POINT_MASK = 255  # of a block's first word
BLOCKS = (128, 64, 32)  # with more, a sum of 16-bit by 8-bit products could overflow
OWN_BLOCKS = {8: 64, 4: 32}  # by bits, for the weights that we quantise
FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
FP4_OVER_E4M3 = 2**6  # an FP4 number, over the E4M3 one that has the same sign, exponent and mantissa
BUNDLE_BLOCKS = 4  # of FP4, whose scales fill a word
CHUNK_WEIGHTS = 2**18  # converted at a time, so that the float32 intermediates stay in the CPU's cache


class CodeFormat(Enum):
    """What a quantised weight's codes stand for. The Triton kernels know a format by its value."""

    INT4 = "int4"
    INT8 = "int8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    FP8 = "fp8"

    @classmethod
    def integers(cls, bits: int) -> "CodeFormat":
        return cls(f"int{bits}")

    @property
    def bits(self) -> int:
        return 8 if self in (CodeFormat.INT8, CodeFormat.FP8) else 4

    def bytes_per_weight(self, group: int) -> float:
        """Give a weight's size, scales included, where `group` neighbouring inputs share a scale. FP4 has its own."""
        if self in FP4_BLOCKS:
            return 1 / 2 + 1 / FP4_BLOCKS[self]
        return min(math.ceil(group / block) * (4 + block * self.bits / 8) for block in BLOCKS) / group


FP4_BLOCKS = {CodeFormat.MXFP4: 32, CodeFormat.NVFP4: 16}


@dataclass(frozen=True)
class Coding:
    """Says how to read a quantised weight's words."""

    format: CodeFormat
    block: int  # codes that share a scale
    inputs: int
    order: Tensor | None = field(compare=False)  # int32: the input that each code is for, unless that is its index

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def block_words(self) -> int:
        """The words from one word of scales to the next. For FP4, that is a bundle."""
        num_codes = BUNDLE_BLOCKS * self.block if self.format in FP4_BLOCKS else self.block
        return 1 + num_codes * self.bits // 32

    @property
    def row_words(self) -> int:
        code_words = self.depth * self.bits // 32
        scale_words = math.ceil(code_words / (self.block_words - 1))
        factor_words = 1 if self.format in FP4_BLOCKS else 0
        return factor_words + scale_words + code_words

    @property
    def depth(self) -> int:
        """The number of codes in a row, which with `order` may be more than `inputs`."""
        return self.inputs if self.order is None else len(self.order)


@dataclass(frozen=True)
class Coded:
    """A quantised weight that no kernels have packed yet."""

    words: Tensor  # int32 [outputs, words]
    coding: Coding


class _Blocks(NamedTuple):
    """Inputs that are sorted by group, with each group filled up to whole blocks."""

    coding: Coding
    groups: Tensor  # of each block
    places: Tensor | None  # of each input among the codes, unless that is its index

    def arrange(self, codes: Tensor, fillers: Tensor) -> Tensor:
        """Put the columns of `codes` in their places. `fillers` is each block's code for a weight of zero."""
        if self.places is None:
            return codes
        return fillers.repeat_interleave(self.coding.block, 1).index_copy_(1, self.places, codes)


def _cut_into_blocks(groups: Tensor, code_format: CodeFormat) -> _Blocks:
    """Choose the blocks that take the least room, for inputs that belong to these groups."""
    group_sizes = groups.bincount()

    def count_blocks(block: int) -> Tensor:
        return (group_sizes + block - 1) // block

    block = min(BLOCKS, key=lambda block: int(count_blocks(block).sum()) * (32 + block * code_format.bits))
    block_groups = torch.repeat_interleave(count_blocks(block))
    if len(block_groups) * block == len(groups) and (groups.diff() >= 0).all():
        return _Blocks(Coding(code_format, block, len(groups), None), block_groups, None)

    sorted_inputs = groups.argsort(stable=True)
    room = count_blocks(block) * block
    starts = group_sizes.cumsum(0) - group_sizes  # of each group, among the sorted inputs
    padded_starts = room.cumsum(0) - room  # and once the groups are filled up
    targets = torch.arange(len(groups)) + (padded_starts - starts).repeat_interleave(group_sizes)
    # A filler is for its group's first input.
    order = sorted_inputs[starts[block_groups]].repeat_interleave(block).index_put_([targets], sorted_inputs).int()
    places = torch.empty_like(targets).index_put_([sorted_inputs], targets)
    return _Blocks(Coding(code_format, block, len(groups), order), block_groups, places)


def encode(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Coded:
    """Lay out integers, as uint8 [outputs, inputs]. `groups` gives each input's column of `scales` and `zeros`."""
    blocks = _cut_into_blocks(groups, CodeFormat.integers(bits))
    zeros = zeros[:, blocks.groups].to(torch.uint8)
    rounded_scales = (scales[:, blocks.groups].view(torch.int32) + 128) & ~ZERO_POINT_MASK
    heads = rounded_scales | zeros
    words = _pack_words(blocks.arrange(codes, zeros), bits).view(*heads.shape, blocks.coding.block_words - 1)
    return Coded(torch.cat([heads[..., None], words], 2).flatten(1), blocks.coding)


def _pack_words(codes: Tensor, bits: int) -> Tensor:
    """Pack whole runs of codes into a flat tensor of words. A run takes `bits` of them."""
    data = codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    halves = data.flatten().view(torch.int16).view(len(codes), codes.shape[1] // RUN, 2, bits)
    return halves.mT.flatten().view(torch.int32)


def encode_fp8(codes: Tensor, scales: Tensor, group_size: int, columns: range) -> Coded:
    """Lay out some columns of E4M3 numbers, [outputs, inputs]. `scales` has a column for each group of inputs."""
    codes = codes.view(torch.uint8)[:, columns.start : columns.stop]
    if _has_e4m3_nan(codes):
        raise ValueError("some of its weights are NaN")
    blocks = _cut_into_blocks(torch.arange(columns.start, columns.stop) // group_size, CodeFormat.FP8)
    heads = scales[:, blocks.groups].float()
    if not heads.isfinite().all():
        raise ValueError("some of its scales are NaN or infinite")
    codes = blocks.arrange(codes, codes.new_zeros(heads.shape))
    words = torch.empty(*heads.shape, blocks.coding.block_words, dtype=torch.int32)
    words[..., 0] = heads.view(torch.int32)
    words[..., 1:].view(torch.uint8).copy_(codes.unflatten(1, (-1, blocks.coding.block)))
    return Coded(words.flatten(1), blocks.coding)


def encode_fp4(codes: Tensor, scales: Tensor, columns: range, factor: float | Tensor = 1.0) -> Coded:
    """Lay out some columns of a weight whose `codes` are uint8 [outputs, inputs / 2], the even input in the low bits.

    `scales` is uint8 for MXFP4, and float8_e4m3fn for NVFP4. `factor` multiplies all rows, or each of them.
    """
    code_format = {torch.uint8: CodeFormat.MXFP4, torch.float8_e4m3fn: CodeFormat.NVFP4}[scales.dtype]
    block = FP4_BLOCKS[code_format]
    first = columns.start - columns.start % block
    depth = math.ceil((columns.stop - first) / RUN) * RUN
    num_bundles = math.ceil(depth / (BUNDLE_BLOCKS * block))
    codes = _padded(codes[:, first // 2 : (first + depth) // 2], depth // 2)
    scales = _padded(
        scales.view(torch.uint8)[:, first // block : (first + depth) // block], num_bundles * BUNDLE_BLOCKS
    )
    factors = torch.as_tensor(factor, dtype=torch.float32).flatten()
    has_nan_scale = scales.max() == 255 if code_format is CodeFormat.MXFP4 else _has_e4m3_nan(scales)
    if has_nan_scale or not factors.isfinite().all():
        raise ValueError("some of its scales are NaN or infinite")

    order = None
    if depth != len(columns):  # the codes of other inputs become zeros
        inputs = torch.arange(depth) + first - columns.start
        order = inputs.clamp(0, len(columns) - 1).int()
        is_kept = (inputs == order).to(torch.uint8)
        codes = codes & (is_kept[0::2] * 0x0F | is_kept[1::2] * 0xF0)
    coding = Coding(code_format, block, len(columns), order)

    words = torch.empty(len(codes), 1 + num_bundles * coding.block_words, dtype=torch.int32)
    words[:, 0] = factors.view(torch.int32)
    bundles = words[:, 1:].unflatten(1, (num_bundles, -1))
    bundles[..., 0] = scales.flatten().clone().view(torch.int32).view(len(codes), num_bundles)
    bundle_codes = bundles[..., 1:].view(torch.uint8)
    num_whole, rest = divmod(codes.shape[1], bundle_codes.shape[2])
    whole_codes, last_codes = codes.split([codes.shape[1] - rest, rest], 1)
    bundle_codes[:, :num_whole] = whole_codes.unflatten(1, (num_whole, bundle_codes.shape[2]))
    bundle_codes[:, -1, :rest] = last_codes
    return Coded(words[:, : coding.row_words], coding)


def _padded(matrix: Tensor, width: int) -> Tensor:
    return matrix if matrix.shape[1] == width else functional.pad(matrix, (0, width - matrix.shape[1]))


def _has_e4m3_nan(data: Tensor) -> bool:
    """NaN has all bits set but maybe the sign, and so is the highest byte, either unsigned or signed."""
    return bool(data.amax(1).max() == 255 or data.view(torch.int8).amax(1).max() == 127)


def decode(words: Tensor, coding: Coding) -> Tensor:
    """Give the weights that these rows of words stand for, as float32 [outputs, inputs]."""
    match coding.format:
        case CodeFormat.INT4 | CodeFormat.INT8:
            values = _decode_integers(words, coding)
        case CodeFormat.MXFP4 | CodeFormat.NVFP4:
            values = _decode_fp4(words, coding)
        case CodeFormat.FP8:
            values = _decode_fp8(words, coding)
    if coding.order is None:
        return values
    return values.new_zeros(len(words), coding.inputs).index_add_(1, coding.order, values)


def _decode_integers(words: Tensor, coding: Coding) -> Tensor:
    blocks = words.unflatten(1, (-1, coding.block_words))
    zeros = blocks[..., :1] & ZERO_POINT_MASK
    scales = (blocks[..., :1] & ~ZERO_POINT_MASK).view(torch.float32)
    runs = blocks[..., 1:].unflatten(2, (-1, 1, coding.bits, 1))  # [output, block, run, half, word, code]
    shifts = torch.arange(0, 32, coding.bits, dtype=torch.int32, device=words.device).view(2, 1, -1)
    codes = ((runs >> shifts) & (2**coding.bits - 1)).flatten(2)
    values: Tensor = (codes - zeros) * scales
    return values.flatten(1)


def _decode_fp8(words: Tensor, coding: Coding) -> Tensor:
    blocks = words.unflatten(1, (-1, coding.block_words))
    values: Tensor = blocks[..., 1:].view(torch.float8_e4m3fn).float() * blocks[..., :1].view(torch.float32)
    return values.flatten(1)


def _decode_fp4(words: Tensor, coding: Coding) -> Tensor:
    factors = words[:, :1].view(torch.float32)
    missing = -(words.shape[1] - 1) % coding.block_words
    bundles = functional.pad(words[:, 1:], (0, missing)).unflatten(1, (-1, coding.block_words))
    if coding.format is CodeFormat.MXFP4:
        scales = (bundles[..., :1].view(torch.uint8).int() << 23).view(torch.float32)
    else:
        scales = bundles[..., :1].view(torch.float8_e4m3fn).float()
    pairs = bundles[..., 1:].view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], 3).view(len(words), -1, coding.block)
    # A GPU looks up embeddings through this, within a CUDA graph, which could not upload `FP4_VALUES`.
    as_e4m3 = ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn)
    values: Tensor = as_e4m3.float() * FP4_OVER_E4M3 * (scales.flatten(1) * factors)[..., None]
    return values.flatten(1)[:, : coding.depth]


def quantize(weight: Tensor, bits: int) -> Coded:
    """Quantise a weight of [outputs, inputs], with each thread on rows of its own.

    Torch's own threads would meet after each small operation, which is many times slower if a core is busy.
    """
    num_inputs = weight.shape[1]
    chunks = weight.split(max(1, CHUNK_WEIGHTS // max(1, num_inputs)))
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(num_threads) as pool:
            parts = list(pool.map(partial(_round, bits=bits), chunks))
        codes, scales, zeros = map(torch.cat, zip(*parts, strict=True))
        return encode(codes, scales, zeros, torch.arange(num_inputs) // OWN_BLOCKS[bits], bits)
    finally:
        torch.set_num_threads(num_threads)


def _round(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Round each block to the nearest of evenly spaced values that span it, then fit the scale by least squares."""
    num_inputs = weight.shape[1]
    block = OWN_BLOCKS[bits]
    highest_code = 2**bits - 1
    values = functional.pad(weight.float(), (0, -num_inputs % block)).unflatten(1, (-1, block))
    low = values.amin(2, keepdim=True).clamp(max=0)
    high = values.amax(2, keepdim=True).clamp(min=0)
    spacing = ((high - low) / highest_code).clamp(min=1e-30)
    zeros = (-low / spacing).round()
    steps = (values / spacing).round_().clamp_(-zeros, highest_code - zeros)
    scales = (steps * values).sum(2) / steps.square().sum(2).clamp(min=1)
    codes = steps.add_(zeros).to(torch.uint8).flatten(1)[:, :num_inputs]
    return codes, scales, zeros[..., 0]
