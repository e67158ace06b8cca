"""Weights that stay quantised in memory: the one layout that all kernels read, and the ways in and out of it.

An output's row is int32 words, in blocks. A block's first word is its float32 scale, with the zero point in place of
the lowest 8 bits; a weight is (code - zero point) * scale. The codes follow, in runs of 32. The low halves of a run's
words hold its first 16 codes and the high halves the rest, so a shift and a mask give a pair of 16-bit integers.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

RUN = 32
BLOCKS = (128, 64, 32)  # with more, a sum of 16-bit by 8-bit products could overflow
OWN_BLOCKS = {8: 64, 4: 32}  # by bits, for the weights that we quantise
CHUNK_WEIGHTS = 2**18  # converted at a time, so that the float32 intermediates stay in the CPU's cache


@dataclass(frozen=True)
class Coding:
    bits: int  # 4 or 8
    block: int  # codes that share a scale
    inputs: int
    order: Tensor | None = field(compare=False)  # int32: the input that each code is for, unless that is its index

    @property
    def block_words(self) -> int:
        return 1 + self.block * self.bits // 32

    @property
    def depth(self) -> int:
        """Codes in a row."""
        return self.inputs if self.order is None else len(self.order)


@dataclass(frozen=True)
class Coded:
    words: Tensor  # int32 [outputs, words]
    coding: Coding


def bytes_per_weight(bits: int, group: int) -> float:
    """Where so many neighbouring inputs share a scale."""
    return min(-(-group // block) * (4 + block * bits / 8) for block in BLOCKS) / group


def encode(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Coded:
    """`codes` is uint8 [outputs, inputs]. `groups` gives each input's column of `scales` and `zeros`.

    Inputs are sorted by group, and each group is filled up to whole blocks with weights of zero.
    """
    counts, sorted_inputs = groups.bincount(minlength=scales.shape[1]), groups.argsort(stable=True)
    block = min(BLOCKS, key=lambda block: int((-(-counts // block)).sum()) * (32 + block * bits))
    num_blocks, order = -(-counts // block), None
    owners = torch.repeat_interleave(num_blocks)  # each block's group
    zeros = zeros[:, owners].to(torch.uint8)
    if len(owners) * block != len(groups) or (groups.diff() < 0).any():
        firsts, room = counts.cumsum(0) - counts, num_blocks * block
        places = torch.arange(len(groups)) + (room.cumsum(0) - room - firsts).repeat_interleave(counts)
        order = sorted_inputs[firsts[owners]].repeat_interleave(block).index_put_([places], sorted_inputs).int()
        codes = zeros.repeat_interleave(block, 1).index_copy_(1, places, codes[:, sorted_inputs])
    data = codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    halves = data.flatten().view(torch.int16).view(len(codes), len(owners) * block // RUN, 2, bits)
    words = halves.mT.flatten().view(torch.int32).view(len(codes), len(owners), block * bits // 32)
    heads = (scales[:, owners].view(torch.int32) + 128) & ~255 | zeros
    return Coded(torch.cat([heads[..., None], words], 2).flatten(1), Coding(bits, block, len(groups), order))


def decode(words: Tensor, coding: Coding) -> Tensor:
    """float32 [outputs, inputs]."""
    blocks = words.unflatten(1, (-1, coding.block_words))
    shifts = torch.arange(0, 32, coding.bits, dtype=torch.int32, device=words.device).view(2, 1, -1)
    runs = blocks[..., 1:].unflatten(2, (-1, 1, coding.bits, 1))
    heads, codes = blocks[..., :1], (runs >> shifts & 2**coding.bits - 1).flatten(2)
    values: Tensor = ((codes - (heads & 255)) * (heads & ~255).view(torch.float32)).flatten(1)
    if coding.order is None:
        return values
    return values.new_zeros(len(words), coding.inputs).index_add_(1, coding.order, values)


def quantize(weight: Tensor, bits: int) -> Coded:
    """Torch's own threads would meet after each small operation, which is many times slower if a core is busy."""
    threads, chunks = torch.get_num_threads(), weight.split(max(1, CHUNK_WEIGHTS // max(1, weight.shape[1])))
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads) as pool:
            parts = list(pool.map(partial(_round, bits=bits), chunks))
        codes, scales, zeros = map(torch.cat, zip(*parts, strict=True))
        return encode(codes, scales, zeros, torch.arange(weight.shape[1]) // OWN_BLOCKS[bits], bits)
    finally:
        torch.set_num_threads(threads)


def _round(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Round each block to the nearest of evenly spaced values that span it, then fit the scale by least squares."""
    inputs, block, top = weight.shape[1], OWN_BLOCKS[bits], 2**bits - 1
    values = functional.pad(weight.float(), (0, -inputs % block)).unflatten(1, (-1, block))
    low, high = values.amin(2, True).clamp(max=0), values.amax(2, True).clamp(min=0)
    spacing = ((high - low) / top).clamp(min=1e-30)
    zeros = (-low / spacing).round()
    steps = (values / spacing).round_().clamp_(-zeros, top - zeros)
    scales = (steps * values).sum(2) / steps.square().sum(2).clamp(min=1)
    return steps.add_(zeros).to(torch.uint8).flatten(1)[:, :inputs], scales, zeros[..., 0]
