"""Rearranges Q6_K's bits for the C kernels, as `q6_k_codes` in c/integer_unpacking.h reads them.

In the file, a code's bits lie in two words that are far apart, and shared with three other runs. Here a run's codes lie
together, and three in four need only a mask, which makes a matmul of eight rows about a fifth faster.
"""

import torch
from torch import Tensor

BLOCK_WORDS = 53
WORDS_AT_ONCE = 2**16  # so that the intermediates stay in the CPU's cache
LOW_TWO_BITS = 0x03030303  # of each byte
LOW_FOUR_BITS = 0x0F0F0F0F


def rearrange_q6_k(panels: Tensor) -> Tensor:
    """Take int32 [panels, words, columns], and give the same shape."""
    blocks = panels.unflatten(1, (-1, BLOCK_WORDS))
    result = torch.empty(blocks.shape, dtype=torch.int32)
    at_once = max(1, WORDS_AT_ONCE // blocks[0].numel())
    for source, target in zip(blocks.split(at_once), result.split(at_once), strict=True):
        low_bits, high_bits, integer_scales, float_scale = source.contiguous().split([32, 16, 4, 1], 2)
        torch.cat([float_scale, integer_scales, _pack(_join(low_bits, high_bits))], 2, out=target)
    return result.flatten(1, 2)


def _join(low_bits: Tensor, high_bits: Tensor) -> Tensor:
    """Give a block's codes a byte each, in order, as [panel, block, 64 words, column]."""
    low = low_bits.unflatten(2, (2, 1, 16)) >> _shifts(0, 4) & LOW_FOUR_BITS
    high = high_bits.unflatten(2, (2, 1, 8)) >> _shifts(0, 2, 4, 6) & LOW_TWO_BITS
    codes: Tensor = low.flatten(2, 4) | high.flatten(2, 4) << 4
    return codes


def _pack(codes: Tensor) -> Tensor:
    """Spread every fourth word's codes over the spare top bits of the three words before it."""
    first_three, fourth = codes.unflatten(2, (16, 4)).split([3, 1], 3)
    pieces = fourth >> _shifts(0, 2, 4).view(3, 1) & LOW_TWO_BITS
    packed: Tensor = first_three | pieces << 6
    return packed.flatten(2, 3)


def _shifts(*amounts: int) -> Tensor:
    return torch.tensor(amounts, dtype=torch.int32).view(-1, 1, 1)
