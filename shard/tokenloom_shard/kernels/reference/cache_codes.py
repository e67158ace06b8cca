"""Keys and values in 8 bits, in plain torch.

Each key and each value of one head and one token is divided by a scale of its own, and rounded to int8 or to E4M3. So
what the cache holds for a token depends on nothing else in its page or its batch.

A part of a frame is the codes of a page's tokens, followed by their scales in float32.
"""

import torch
from torch import Tensor

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.settings import CacheDtype

CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST_CODES = {"int8": 127, "fp8": 448}
LEAST_PEAK = 1e-30  # so that zeros have a scale too
SCALE_BYTES = 4


def part_bytes(width: int, scales_per_token: int = 1) -> int:
    """Give the size of the codes and the scales of a page of tokens, each of which has `width` numbers."""
    return PAGE_SIZE * (width + scales_per_token * SCALE_BYTES)


def split_part(parts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """View parts of frames, which lie along the last axis, as [..., token, width] bytes and [..., token, scale]."""
    data = parts.view(torch.uint8)
    codes = data[..., : PAGE_SIZE * width].unflatten(-1, (PAGE_SIZE, width))
    scales = data[..., PAGE_SIZE * width :].view(torch.float32).unflatten(-1, (-1, PAGE_SIZE))
    return codes, scales.mT


def to_codes(x: Tensor, cache_dtype: CacheDtype) -> tuple[Tensor, Tensor]:
    """Round along the last axis. Give the codes as bytes, and the scales with an axis of 1 in its place."""
    scales = x.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) * (1 / LARGEST_CODES[cache_dtype])
    scaled = x / scales
    if cache_dtype == "int8":
        scaled = scaled.round()
    return scaled.to(CODE_DTYPES[cache_dtype]).view(torch.uint8), scales


def from_codes(codes: Tensor, scales: Tensor, cache_dtype: CacheDtype) -> Tensor:
    return codes.view(CODE_DTYPES[cache_dtype]).float() * scales


def spread_outliers(heads: Tensor) -> Tensor:
    """Apply a Hadamard rotation to queries or keys, which leaves their dot products as they were.

    A few dimensions of a key are far larger than the others, and would decide its scale. The rotation spreads them over
    a block of dimensions: the largest power of two that divides the head's.
    """
    head_dim = heads.shape[-1]
    block = head_dim & -head_dim
    heads = heads * block**-0.5
    distance = 1
    while distance < block:
        low, high = heads.unflatten(-1, (-1, 2, distance)).unbind(-2)
        heads = torch.stack([low + high, low - high], -2).flatten(-3)
        distance *= 2
    return heads
