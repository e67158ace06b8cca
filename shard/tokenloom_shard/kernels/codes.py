"""Weights that stay quantised in memory: the one layout that all kernels read, and the ways in and out of it.

An output's row is int32 words, in blocks. A block's first word is its float32 scale, with the zero point in place of
the lowest 8 bits; a weight is (code - zero point) * scale. The codes follow, in runs of 32. The low halves of a run's
words hold its first 16 codes and the high halves the rest, so a shift and a mask give a pair of 16-bit integers.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

RUN = 32
ZERO_POINT_MASK = 255  # of a block's first word
BLOCKS = (128, 64, 32)  # with more, a sum of 16-bit by 8-bit products could overflow
OWN_BLOCKS = {8: 64, 4: 32}  # by bits, for the weights that we quantise
CHUNK_WEIGHTS = 2**18  # converted at a time, so that the float32 intermediates stay in the CPU's cache


@dataclass(frozen=True)
class Coding:
    """Says how to read a quantised weight's words."""

    bits: int  # 4 or 8
    block: int  # codes that share a scale
    inputs: int
    order: Tensor | None = field(compare=False)  # int32: the input that each code is for, unless that is its index

    @property
    def block_words(self) -> int:
        return 1 + self.block * self.bits // 32

    @property
    def depth(self) -> int:
        """The number of codes in a row, which with `order` may be more than `inputs`."""
        return self.inputs if self.order is None else len(self.order)


@dataclass(frozen=True)
class Coded:
    """A quantised weight that no kernels have packed yet."""

    words: Tensor  # int32 [outputs, words]
    coding: Coding


def bytes_per_weight(bits: int, group: int) -> float:
    """Give a weight's size, scales included, where `group` neighbouring inputs share a scale."""
    return min(math.ceil(group / block) * (4 + block * bits / 8) for block in BLOCKS) / group


def encode(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Coded:
    """Lay out `codes`, which is uint8 [outputs, inputs]. `groups` gives each input's column of `scales` and `zeros`.

    Inputs are sorted by group, and each group is filled up to whole blocks with weights of zero.
    """
    group_sizes = groups.bincount(minlength=scales.shape[1])

    def count_blocks(block: int) -> Tensor:
        return (group_sizes + block - 1) // block

    block = min(BLOCKS, key=lambda block: int(count_blocks(block).sum()) * (32 + block * bits))  # the smallest result
    block_groups = torch.repeat_interleave(count_blocks(block))
    zeros = zeros[:, block_groups].to(torch.uint8)

    order = None
    is_in_order = len(block_groups) * block == len(groups) and (groups.diff() >= 0).all()
    if not is_in_order:
        sorted_inputs = groups.argsort(stable=True)
        room = count_blocks(block) * block
        starts = group_sizes.cumsum(0) - group_sizes  # of each group, among the sorted inputs
        padded_starts = room.cumsum(0) - room  # and once the groups are filled up
        targets = torch.arange(len(groups)) + (padded_starts - starts).repeat_interleave(group_sizes)
        # A filler is the zero point's code, for its group's first input.
        order = sorted_inputs[starts[block_groups]].repeat_interleave(block).index_put_([targets], sorted_inputs).int()
        codes = zeros.repeat_interleave(block, 1).index_copy_(1, targets, codes[:, sorted_inputs])

    rounded_scales = (scales[:, block_groups].view(torch.int32) + 128) & ~ZERO_POINT_MASK
    heads = rounded_scales | zeros
    words = _pack_words(codes, bits).view(len(codes), len(block_groups), block * bits // 32)
    return Coded(torch.cat([heads[..., None], words], 2).flatten(1), Coding(bits, block, len(groups), order))


def _pack_words(codes: Tensor, bits: int) -> Tensor:
    """Pack whole runs of codes into a flat tensor of words. A run takes `bits` of them."""
    data = codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    halves = data.flatten().view(torch.int16).view(len(codes), codes.shape[1] // RUN, 2, bits)
    return halves.mT.flatten().view(torch.int32)


def decode(words: Tensor, coding: Coding) -> Tensor:
    """Give the weights that these rows of words stand for, as float32 [outputs, inputs]."""
    blocks = words.unflatten(1, (-1, coding.block_words))
    zeros = blocks[..., :1] & ZERO_POINT_MASK
    scales = (blocks[..., :1] & ~ZERO_POINT_MASK).view(torch.float32)
    runs = blocks[..., 1:].unflatten(2, (-1, 1, coding.bits, 1))  # [output, block, run, half, word, code]
    shifts = torch.arange(0, 32, coding.bits, dtype=torch.int32, device=words.device).view(2, 1, -1)
    codes = ((runs >> shifts) & (2**coding.bits - 1)).flatten(2)
    values: Tensor = ((codes - zeros) * scales).flatten(1)
    if coding.order is None:
        return values
    return values.new_zeros(len(words), coding.inputs).index_add_(1, coding.order, values)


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
