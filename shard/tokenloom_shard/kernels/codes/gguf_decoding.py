"""What the bytes of GGUF's formats stand for, once `gguf_encoding.py` has laid them out.

A super-block has parts of 32 codes (of 16 in Q6_K), each with a small integer that multiplies the float16 scale.
All those products, and their products with a code, are exact in float32.
"""

import struct

import torch
from torch import Tensor

from tokenloom_shard.kernels.codes.formats import SUPER_BLOCK, CodeFormat, Coding

# What the codes of IQ4_NL and IQ4_XS stand for.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4_WORDS: tuple[int, ...] = struct.unpack("<4i", struct.pack("16b", *IQ4_VALUES))


def decode_gguf(words: Tensor, coding: Coding) -> Tensor:
    """Give the value of each code, as float32 [outputs, depth]."""
    data = words.view(torch.uint8).unflatten(1, (-1, 4 * coding.block_words))  # [output, bundle, byte]
    if coding.block != SUPER_BLOCK:
        values = _decode_bundles(data, coding.format)
    elif coding.format is CodeFormat.Q6_K:
        values = _decode_q6_k(data)
    elif coding.format is CodeFormat.IQ4_XS:
        values = _decode_iq4_xs(data)
    else:
        values = _decode_with_minimums(data, coding.format)
    return values.flatten(1)[:, : coding.depth]


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into fields. Each `run` of bytes gives the lowest field of all of them, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    fields: Tensor = data.unflatten(-1, (-1, 1, run)) >> shifts & (2**bits - 1)
    return fields.flatten(-3)


def _float16(data: Tensor) -> Tensor:
    return data.view(torch.float16).float()


def _iq4_values(codes: Tensor) -> Tensor:
    table = torch.cat([codes.new_full((1,), word, dtype=torch.int32) for word in IQ4_WORDS])  # filled, not uploaded
    return table.view(torch.int8).index_select(0, codes.flatten().int()).view(codes.shape)


def _times_parts(codes: Tensor, scales: Tensor) -> Tensor:
    """Cut each bundle's codes into as many parts as it has scales, and multiply. The parts stay apart."""
    values: Tensor = codes.unflatten(2, (scales.shape[2], -1)) * scales[..., None]
    return values


def _decode_bundles(data: Tensor, code_format: CodeFormat) -> Tensor:
    blocks = data[..., 4:].unflatten(2, (2, -1))
    if code_format is CodeFormat.Q8_0:
        codes = blocks.view(torch.int8)
    elif code_format is CodeFormat.Q5_0:
        codes = (_fields(blocks[..., 4:], 4, 16) | _fields(blocks[..., :4], 1, 4) << 4).view(torch.int8) - 16
    elif code_format is CodeFormat.Q4_0:
        codes = _fields(blocks, 4, 16).view(torch.int8) - 8
    else:
        codes = _iq4_values(_fields(blocks, 4, 16))
    return _times_parts(codes.flatten(2), _float16(data[..., :4]))


def _decode_with_minimums(data: Tensor, code_format: CodeFormat) -> Tensor:
    """Decode Q4_K or Q5_K, whose parts each have a scale and a minimum of 6 bits.

    Four bytes have the first four scales, and four the minimums. Those of the other parts have their high bits above
    these, and their low bits in four more bytes.
    """
    firsts = data[..., 4:12].unflatten(2, (2, 4))  # [output, super-block, scale or minimum, part]
    lasts = _fields(data[..., 12:16], 4, 4).unflatten(2, (2, 4)) | firsts >> 6 << 4
    scales, minimums = (torch.cat([firsts & 63, lasts], 3) * _float16(data[..., :4])[..., None]).unbind(2)
    codes = _fields(data[..., -128:], 4, 32)
    if code_format is CodeFormat.Q5_K:
        codes |= _fields(data[..., 16:48], 1, 32) << 4
    return _times_parts(codes, scales) - minimums[..., None]


def _decode_q6_k(data: Tensor) -> Tensor:
    codes = _fields(data[..., :128], 4, 64) | _fields(data[..., 128:192], 2, 32) << 4
    scales = data[..., 192:208].view(torch.int8) * _float16(data[..., 208:210])
    return _times_parts(codes.view(torch.int8) - 32, scales)


def _decode_iq4_xs(data: Tensor) -> Tensor:
    part_scales = _fields(data[..., 4:8], 4, 1) | _fields(data[..., 2:4], 2, 1) << 4
    scales = (part_scales.view(torch.int8) - 32) * _float16(data[..., :2])
    return _times_parts(_iq4_values(_fields(data[..., 8:], 4, 16)), scales)
