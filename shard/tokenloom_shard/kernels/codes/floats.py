"""FP8, MXFP4 and NVFP4.

FP8 lies in blocks: a float32 scale, and then E4M3 numbers in order.

MXFP4 and NVFP4 are indices into `FP4_VALUES`, in order from a word's lowest bits up. A row starts with a float32 factor
for all of it. Bundles of four blocks follow, of which the last may have fewer. A bundle's first word has a byte for
each block's scale, which is a power of two (E8M0) in MXFP4 and an E4M3 number in NVFP4.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.kernels.codes.blocks import cut_into_blocks, order_of
from tokenloom_shard.kernels.codes.formats import BUNDLE_BLOCKS, FP4_BLOCKS, RUN, Coded, CodeFormat, Coding

FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
FP4_OVER_E4M3 = 2**6  # an FP4 number, over the E4M3 one that has the same sign, exponent and mantissa
LEAST_E8M0_BITS = 1 << 22  # 2**-127, which is subnormal in float32


def encode_fp8(codes: Tensor, scales: Tensor, group_size: int, columns: range) -> Coded:
    """Lay out some columns of E4M3 numbers, [outputs, inputs]. `scales` has a column for each group of inputs."""
    codes = codes.view(torch.uint8)[:, columns.start : columns.stop]
    if _has_e4m3_nan(codes):
        raise ValueError("some of its weights are NaN")
    blocks = cut_into_blocks(torch.arange(columns.start, columns.stop) // group_size, CodeFormat.FP8)
    heads = scales[:, blocks.groups].float()
    if not heads.isfinite().all():
        raise ValueError("some of its scales are NaN or infinite")
    codes = blocks.arrange(codes)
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

    order = None if depth == len(columns) else order_of(range(columns.start - first, columns.stop - first), depth)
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


def decode_fp8(words: Tensor, coding: Coding) -> Tensor:
    blocks = words.unflatten(1, (-1, coding.block_words))
    values: Tensor = blocks[..., 1:].view(torch.float8_e4m3fn).float() * blocks[..., :1].view(torch.float32)
    return values.flatten(1)


def decode_fp4(words: Tensor, coding: Coding) -> Tensor:
    factors = words[:, :1].view(torch.float32)
    missing = -(words.shape[1] - 1) % coding.block_words
    bundles = functional.pad(words[:, 1:], (0, missing)).unflatten(1, (-1, coding.block_words))
    if coding.format is CodeFormat.MXFP4:
        scales = (bundles[..., :1].view(torch.uint8).int() << 23).clamp(min=LEAST_E8M0_BITS).view(torch.float32)
    else:
        scales = bundles[..., :1].view(torch.float8_e4m3fn).float()
    pairs = bundles[..., 1:].view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], 3).view(len(words), -1, coding.block)
    as_e4m3 = ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn)  # `FP4_VALUES` would be an upload
    values: Tensor = as_e4m3.float() * FP4_OVER_E4M3 * (scales.flatten(1) * factors)[..., None]
    return values.flatten(1)[:, : coding.depth]
