"""Turns the blocks of each quantised GGUF type into codes that the kernels read.

Nine types are held as they are. Some others have values that one of our formats holds exactly. The rest are rounded to
a format whose error is far below their own. Blocks come as uint8 [rows, blocks, bytes].
"""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from tokenloom_shard.kernels.codes import CHUNK_WEIGHTS, GGUF_FORMATS, Coded, CodeFormat, encode_fp4, encode_gguf

KEPT = tuple(GGUF_FORMATS)
ROUNDED_TO_Q6_K = ("Q2_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")
ROUNDED_TO_Q8_0 = ("Q4_1", "Q5_1")  # 6 bits would add to their error, and their rows need not be whole super-blocks
ROUNDED = (*ROUNDED_TO_Q6_K, *ROUNDED_TO_Q8_0)
UE4M3_NAN = 0x7F  # as a scale of NVFP4, GGUF reads it as 0


def held_format(stored_type: str) -> CodeFormat:
    return CodeFormat[_REWRITES[stored_type].type if stored_type in _REWRITES else stored_type]


def expand(blocks: Tensor, stored_type: str) -> Tensor:
    """Give the weights, as float32 [rows, inputs]."""
    data = blocks.flatten(1).contiguous().numpy()
    return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[stored_type]))


def encode(blocks: Tensor, stored_type: str, columns: range) -> Coded:
    """Lay out some of the blocks' columns in `held_format`. Raise `ValueError` if the numbers are unsound."""
    if stored_type == "NVFP4":
        return _encode_nvfp4(blocks, columns)
    if rewrite := _REWRITES.get(stored_type):
        chunks = blocks.split(max(1, CHUNK_WEIGHTS // columns.stop))
        blocks = torch.cat([rewrite.blocks(chunk, _expand_finite(chunk, stored_type)) for chunk in chunks])
    return encode_gguf(blocks.flatten(1), held_format(stored_type), columns)


def _expand_finite(blocks: Tensor, stored_type: str) -> Tensor:
    values = expand(blocks, stored_type)
    if not values.sum().isfinite():
        raise ValueError("some of its scales are NaN or infinite")
    return values


def _encode_nvfp4(blocks: Tensor, columns: range) -> Coded:
    """A block is four scales, and then 8 bytes for each, whose low halves are its first 8 codes."""
    scales = blocks[..., :4].flatten(1) & UE4M3_NAN  # they have no sign
    scales = scales.masked_fill(scales == UE4M3_NAN, 0)
    data = blocks[..., 4:].unflatten(2, (4, 8))
    codes = torch.cat([data & 15, data >> 4], 3).flatten(1)
    return encode_fp4(codes[:, 0::2] | codes[:, 1::2] << 4, scales.view(torch.float8_e4m3fn), columns)


def _round_to_q8_0(_: Tensor, values: Tensor) -> Tensor:
    values = values.unflatten(1, (-1, 32))
    scales = _float16_at_least(values.abs().amax(2, keepdim=True) / 127)
    codes = _divide(values, scales.float()).to(torch.int8)
    return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 2)


def _round_to_q6_k(_: Tensor, values: Tensor) -> Tensor:
    steps = values.unflatten(1, (-1, 16, 16)).abs().amax(3) / 31
    factors = _float16_at_least(steps.amax(2, keepdim=True) / 127)
    scales = (steps / factors.where(factors != 0, 1)).ceil_().clamp_(max=127).to(torch.int8)
    return _to_q6_k(values, scales, factors.view(torch.uint8))


def _float16_at_least(scales: Tensor) -> Tensor:
    """Round scales up, so that the codes which are then fitted to them stay in range. A small one has few bits."""
    nearest = scales.half()
    return (nearest.view(torch.int16) + (nearest < scales)).view(torch.float16)


def _ternary_to_q4_0(_: Tensor, values: Tensor) -> Tensor:
    """Every weight is 0, or its block's float16 scale with either sign."""
    values = values.unflatten(1, (-1, 32))
    scales = values.abs().amax(2, keepdim=True).half()
    codes = (values.sign() + 8).to(torch.uint8)
    return torch.cat([scales.view(torch.uint8), codes[..., :16] | codes[..., 16:] << 4], 2)


def _q3_k_to_q6_k(blocks: Tensor, values: Tensor) -> Tensor:
    """A block ends in 16 scales of 6 bits, the low 4 of each apart from the high 2, and then in their factor."""
    low = torch.cat([blocks[..., 96:104] & 15, blocks[..., 96:104] >> 4], 2)
    high = torch.cat([blocks[..., 104:108] >> shift & 3 for shift in (0, 2, 4, 6)], 2)
    return _to_q6_k(values, (low | high << 4).to(torch.int8) - 32, blocks[..., 108:])


def _iq3_s_to_q6_k(blocks: Tensor, values: Tensor) -> Tensor:
    """A block starts with its factor, and ends in 4 bits for each 32 weights, which name an odd scale."""
    fields = torch.stack([blocks[..., 106:] & 15, blocks[..., 106:] >> 4], 3).flatten(2)
    return _to_q6_k(values, (2 * fields + 1).to(torch.int8).repeat_interleave(2, 2), blocks[..., :2])


def _to_q6_k(values: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
    """Give Q6_K blocks, from an int8 scale for each 16 weights and the two bytes of a float16 factor for each 256."""
    steps = factors.contiguous().view(torch.float16).float() * scales
    codes = (_divide(values.view(*scales.shape, 16), steps[..., None]) + 32).to(torch.uint8)
    first, second, third, fourth = codes.view(*scales.shape[:2], 2, 4, 32).unbind(3)  # the quarters of each half
    low = torch.cat([first & 15 | third << 4, second & 15 | fourth << 4], 3)
    high = first >> 4 | (second >> 4) << 2 | (third >> 4) << 4 | (fourth >> 4) << 6
    return torch.cat([low.flatten(2), high.flatten(2), scales.view(torch.uint8), factors], 2)


def _divide(values: Tensor, steps: Tensor) -> Tensor:
    """Give the nearest whole number of steps. Where a step is 0, so are its values."""
    return (values / steps.where(steps != 0, 1)).round_()


class _Rewrite(NamedTuple):
    type: str
    blocks: Callable[[Tensor, Tensor], Tensor]  # gives those of `type`, from the stored blocks and their values


_REWRITES = {
    "Q3_K": _Rewrite("Q6_K", _q3_k_to_q6_k),
    "IQ3_S": _Rewrite("Q6_K", _iq3_s_to_q6_k),
    "TQ1_0": _Rewrite("Q4_0", _ternary_to_q4_0),
    "TQ2_0": _Rewrite("Q4_0", _ternary_to_q4_0),
    **dict.fromkeys(ROUNDED_TO_Q6_K, _Rewrite("Q6_K", _round_to_q6_k)),
    **dict.fromkeys(ROUNDED_TO_Q8_0, _Rewrite("Q8_0", _round_to_q8_0)),
}
READABLE = (*KEPT, "NVFP4", *_REWRITES)
