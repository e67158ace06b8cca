"""Decodes quantised weights, whose layouts `kernels/codes/` gives. FORMAT is the value of a `CodeFormat`.

FP8 and FP4 become float16 by moving their bits, which needs no instruction that only some cards have.
"""

import triton
import triton.language as tl

from tokenloom_shard.kernels.triton.gguf_codes import decode_gguf, gguf_words, low_float16

# A number, over the float16 that has the same sign, exponent and mantissa.
FP8_UNIT = tl.constexpr(2.0**8)
FP4_UNIT = tl.constexpr(2.0**14)


@triton.jit
def row_words(depth: tl.tensor, FORMAT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Give what `Coding.row_words` does."""
    if FORMAT == "mxfp4" or FORMAT == "nvfp4":
        words = 1 + tl.cdiv(depth, 4 * BLOCK) + depth // 8
    elif FORMAT == "int4":
        words = depth // BLOCK * (1 + BLOCK // 8)
    elif FORMAT == "int8" or FORMAT == "fp8":
        words = depth // BLOCK * (1 + BLOCK // 4)
    else:
        words = gguf_words(depth, FORMAT)
    return words


@triton.jit
def decode(
    rows: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Decode DEPTH weights of each of these rows of words, from `start` on. Those from `depth` on are zeros."""
    if FORMAT == "int4":
        values = _decode_integers(rows, start, depth, DEPTH, 4, BLOCK)
    elif FORMAT == "int8":
        values = _decode_integers(rows, start, depth, DEPTH, 8, BLOCK)
    elif FORMAT == "fp8":
        values = _decode_fp8(rows, start, depth, DEPTH, BLOCK)
    elif FORMAT == "mxfp4" or FORMAT == "nvfp4":
        values = _decode_fp4(rows, start, depth, DEPTH, FORMAT, BLOCK)
    else:
        values = decode_gguf(rows, start, DEPTH, FORMAT, BLOCK)
    return tl.reshape(values, (rows.shape[0], DEPTH))


@triton.jit
def _decode_integers(
    rows: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    firsts = (start + 32 * tl.arange(0, DEPTH // 32))[None, :, None, None]  # [row, run, word, field]
    blocks = rows[:, None, None, None] + firsts // BLOCK * (1 + BLOCK * BITS // 32)
    heads = tl.load(blocks, firsts < depth, 0)
    places = 1 + firsts % BLOCK // 32 * BITS + tl.arange(0, BITS)[None, None, :, None]
    shifts = BITS * tl.arange(0, 32 // BITS)[None, None, None, :]
    codes = tl.load(blocks + places, firsts < depth, 0) >> shifts & ((1 << BITS) - 1)
    return (codes - (heads & 255)).to(tl.float32) * (heads & -256).to(tl.float32, bitcast=True)


@triton.jit
def from_e4m3(data: tl.tensor) -> tl.tensor:
    """Give the numbers in the lowest byte of each integer, in units of FP8_UNIT."""
    return low_float16((data & 0x80) << 8 | (data & 0x7F) << 7)


@triton.jit
def _from_e8m0(data: tl.tensor) -> tl.tensor:
    """Give the powers of two whose exponents are in the lowest byte of each integer."""
    return ((data & 0xFF) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _decode_fp8(
    rows: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    firsts = (start + 32 * tl.arange(0, DEPTH // 32))[None, :, None, None]  # [row, run, word, field]
    blocks = rows[:, None, None, None] + firsts // BLOCK * (1 + BLOCK // 4)
    scales = tl.load(blocks, firsts < depth, 0).to(tl.float32, bitcast=True) * FP8_UNIT
    words = tl.load(blocks + 1 + firsts % BLOCK // 4 + tl.arange(0, 8)[None, None, :, None], firsts < depth, 0)
    return from_e4m3(words >> 8 * tl.arange(0, 4)[None, None, None, :]) * scales


@triton.jit
def _decode_fp4(
    rows: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    BUNDLE: tl.constexpr = 4 * BLOCK
    firsts = (start + BLOCK * tl.arange(0, DEPTH // BLOCK))[None, :, None, None]  # [row, block, word, field]
    factors = tl.load(rows[:, None, None, None]).to(tl.float32, bitcast=True)
    bundles = rows[:, None, None, None] + 1 + firsts // BUNDLE * (1 + BUNDLE // 8)
    heads = tl.load(bundles, firsts < depth, 0) >> firsts % BUNDLE // BLOCK * 8
    scales = _from_e8m0(heads) if FORMAT == "mxfp4" else from_e4m3(heads) * FP8_UNIT
    places = 1 + firsts % BUNDLE // 8 + tl.arange(0, BLOCK // 8)[None, None, :, None]
    codes = tl.load(bundles + places, firsts < depth, 0) >> 4 * tl.arange(0, 8)[None, None, None, :]
    return low_float16((codes & 8) << 12 | (codes & 7) << 9) * (scales * factors * FP4_UNIT)
