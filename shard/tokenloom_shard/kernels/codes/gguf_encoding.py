"""Lays out the quantised tensors of GGUF files, changing no value and moving as little as it can.

Q4_K, Q5_K and IQ4_XS are the file's bytes. So is Q6_K, with two zeros after each super-block to fill its last word.

Q4_0, Q5_0, Q8_0 and IQ4_NL lie in bundles of two blocks, and a block of zeros fills up the last. A bundle's first word
has both float16 scales, the first block's in the low half. Each block's codes follow, as the file has them. In Q5_0 a
word of fifth bits comes before a block's codes, and bit s of its byte b is for input 4 * s + b.

MXFP4 takes the layout of `floats.py`. `gguf_decoding.py` says what the file's bytes stand for.
"""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_shard.kernels.codes.blocks import order_of
from tokenloom_shard.kernels.codes.floats import encode_fp4
from tokenloom_shard.kernels.codes.formats import SUPER_BLOCK, Coded, CodeFormat, Coding

# A block as the file has it. numpy copies such a field of raw bytes at one go, where torch would take it byte by byte.
FILE_BLOCKS = {
    CodeFormat.Q4_0: np.dtype([("scale", "<f2"), ("codes", "V16")]),
    CodeFormat.Q5_0: np.dtype([("scale", "<f2"), ("fifth_bits", "<u4"), ("codes", "V16")]),
    CodeFormat.Q8_0: np.dtype([("scale", "<f2"), ("codes", "V32")]),
    CodeFormat.IQ4_NL: np.dtype([("scale", "<f2"), ("codes", "V16")]),
    CodeFormat.Q4_K: np.dtype([("scale", "<f2"), ("minimum", "<f2"), ("part_scales", "V12"), ("codes", "V128")]),
    CodeFormat.Q5_K: np.dtype([("scale", "<f2"), ("minimum", "<f2"), ("part_scales", "V12"), ("codes", "V160")]),
    CodeFormat.Q6_K: np.dtype([("codes", "V192"), ("part_scales", "V16"), ("scale", "<f2")]),
    CodeFormat.IQ4_XS: np.dtype([("scale", "<f2"), ("part_scales", "V6"), ("codes", "V128")]),
    CodeFormat.MXFP4: np.dtype([("scale", "u1"), ("codes", "V16")]),
}


def encode_gguf(blocks: Tensor, format: CodeFormat, columns: range) -> Coded:
    """Lay out some columns of a GGUF tensor, whose `blocks` are uint8 [outputs, bytes of a whole row].

    Blocks that the columns cut through are kept whole. The words may be a view of `blocks`.
    """
    block = format.block
    assert block is not None
    first = columns.start // block
    stop = math.ceil(columns.stop / block)
    kept = blocks.numpy().view(FILE_BLOCKS[format])[:, first:stop]
    kept_columns = range(columns.start - first * block, columns.stop - first * block)
    if format is CodeFormat.MXFP4:
        return _encode_mxfp4(kept, kept_columns)

    if not all(np.isfinite(kept[name]).all() for name in ("scale", "minimum") if name in (kept.dtype.names or ())):
        raise ValueError("some of its scales are NaN or infinite")
    depth = (stop - first) * block
    coding = Coding(format, block, len(columns), None if depth == len(columns) else order_of(kept_columns, depth))
    words = _super_blocks(kept) if block == SUPER_BLOCK else _bundles(kept, coding)
    return Coded(torch.from_numpy(words), coding)


def _super_blocks(blocks: NDArray[np.void]) -> NDArray[np.int32]:
    size = blocks.dtype.itemsize
    if size % 4 == 0:
        return np.require(blocks.view(np.int32), requirements=["ALIGNED"])
    padded = np.zeros(blocks.shape, [("block", f"V{size}"), ("padding", f"V{-size % 4}")])
    padded["block"] = blocks.view(f"V{size}")
    return padded.view(np.int32)


def _bundles(blocks: NDArray[np.void], coding: Coding) -> NDArray[np.int32]:
    has_fifth_bits = coding.format is CodeFormat.Q5_0
    body = [("fifth_bits", "<u4")] if has_fifth_bits else []
    bundle = np.dtype([("scales", "<f2", 2), ("blocks", [*body, ("codes", blocks.dtype["codes"])], 2)])
    words = np.zeros((len(blocks), coding.row_words), np.int32)
    for side in range(2):
        ours = blocks[:, side::2]
        bundles = words.view(bundle)[:, : ours.shape[1]]
        bundles["scales"][..., side] = ours["scale"]
        bundles["blocks"]["codes"][..., side] = ours["codes"]
        if has_fifth_bits:
            bits = ours["fifth_bits"]
            bundles["blocks"]["fifth_bits"][..., side] = _dealt_bits()[bits & 0xFFFF] | _dealt_bits()[bits >> 16] << 4
    return words


@cache
def _dealt_bits() -> NDArray[np.uint32]:
    """Give a table that deals any 16 bits out to a word's four bytes in turn."""
    halves = np.arange(2**16, dtype=np.uint32)
    dealt = np.zeros_like(halves)
    for bit in range(16):
        dealt |= (halves >> bit & 1) << (bit % 4 * 8 + bit // 4)
    return dealt


def _encode_mxfp4(blocks: NDArray[np.void], columns: range) -> Coded:
    """A file's byte has the codes of inputs i and i + 16, where ours has those of two neighbours."""
    pairs = blocks["codes"].copy().view("<u2").reshape(*blocks.shape, 8)
    codes = np.empty((*blocks.shape, 2, 8), np.uint8)
    codes[:, :, 0] = pairs & 0x0F | pairs >> 4 & 0xF0
    codes[:, :, 1] = pairs >> 4 & 0x0F | pairs >> 8 & 0xF0
    return encode_fp4(torch.from_numpy(codes).flatten(1), torch.from_numpy(blocks["scale"].copy()), columns)
