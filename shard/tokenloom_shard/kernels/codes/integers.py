"""INT4 and INT8.

Integers lie in blocks. A block's first word is its float32 scale, with the zero point in place of the lowest 8 bits; a
weight is (code - zero point) * scale. The codes follow, in runs of 32. The low halves of a run's words hold its first
16 codes and the high halves the rest, so a shift and a mask give a pair of 16-bit integers.
"""

import torch
from torch import Tensor

from tokenloom_shard.kernels.codes.blocks import cut_into_blocks
from tokenloom_shard.kernels.codes.formats import RUN, Coded, CodeFormat, Coding

ZERO_POINT_MASK = 255  # of a block's first word


def encode(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Coded:
    """Lay out integers, as uint8 [outputs, inputs]. `groups` gives each input's column of `scales` and `zeros`."""
    blocks = cut_into_blocks(groups, CodeFormat.integers(bits))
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


def decode_integers(words: Tensor, coding: Coding) -> Tensor:
    blocks = words.unflatten(1, (-1, coding.block_words))
    zeros = blocks[..., :1] & ZERO_POINT_MASK
    scales = (blocks[..., :1] & ~ZERO_POINT_MASK).view(torch.float32)
    runs = blocks[..., 1:].unflatten(2, (-1, 1, coding.bits, 1))  # [output, block, run, half, word, code]
    shifts = torch.arange(0, 32, coding.bits, dtype=torch.int32, device=words.device).view(2, 1, -1)
    codes = ((runs >> shifts) & (2**coding.bits - 1)).flatten(2)
    values: Tensor = (codes - zeros) * scales
    return values.flatten(1)
