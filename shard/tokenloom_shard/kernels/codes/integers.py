"""INT4 and INT8.

Integers lie in blocks. A block's first word is its float32 scale, with the zero point in place of the lowest 8 bits; a
weight is (code - zero point) * scale. The codes follow, in order from a word's lowest bits up.
"""

import torch
from torch import Tensor

from tokenloom_shard.kernels.codes.blocks import cut_into_blocks
from tokenloom_shard.kernels.codes.formats import Coded, CodeFormat, Coding

ZERO_POINT_MASK = 255  # of a block's first word


def encode(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Coded:
    """Lay out integers, as uint8 [outputs, inputs]. `groups` gives each input's column of `scales` and `zeros`."""
    blocks = cut_into_blocks(groups, CodeFormat.integers(bits))
    zeros = zeros[:, blocks.groups].to(torch.uint8)
    rounded_scales = (scales[:, blocks.groups].view(torch.int32) + 128) & ~ZERO_POINT_MASK
    heads = rounded_scales | zeros
    codes = blocks.arrange(codes)
    if bits == 4:
        pairs = codes.flatten().contiguous().view(torch.int16)
        codes = (pairs | pairs >> 4).to(torch.uint8)
    words = torch.empty(*heads.shape, blocks.coding.block_words, dtype=torch.int32)
    words[..., 0] = heads
    words[..., 1:].view(torch.uint8).copy_(codes.reshape(*heads.shape, blocks.coding.block * bits // 8))
    return Coded(words.flatten(1), blocks.coding)


def decode_integers(words: Tensor, coding: Coding) -> Tensor:
    blocks = words.unflatten(1, (-1, coding.block_words))
    zeros = blocks[..., :1] & ZERO_POINT_MASK
    scales = (blocks[..., :1] & ~ZERO_POINT_MASK).view(torch.float32)
    codes = blocks[..., 1:].view(torch.uint8)
    if coding.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], 3).flatten(2)
    values: Tensor = (codes - zeros) * scales
    return values.flatten(1)
