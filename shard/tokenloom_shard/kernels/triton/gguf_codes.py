"""Decodes GGUF's formats, as `codes/gguf_decoding.py` does. FORMAT is the value of a `CodeFormat`.

A matmul takes at most 64 inputs at once, so they lie in one bundle, and no load needs a mask. Values are shaped
[row, run, half, word, byte], for a bundle's input 32 * run + 16 * half + 4 * word + byte. What several of them share
is loaded once and broadcast, since each load takes shared memory for every stage of the pipeline.
"""

import triton
import triton.language as tl

from tokenloom_shard.kernels.codes.gguf_decoding import IQ4_WORDS

IQ4_FROM_0, IQ4_FROM_4, IQ4_FROM_8, IQ4_FROM_12 = map(tl.constexpr, IQ4_WORDS)  # each has the values of four codes


@triton.jit
def gguf_words(depth: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Give the words of the bundles that hold so many codes."""
    if FORMAT == "q4_0" or FORMAT == "iq4_nl":
        words = tl.cdiv(depth, 64) * 9
    elif FORMAT == "q5_0":
        words = tl.cdiv(depth, 64) * 11
    elif FORMAT == "q8_0":
        words = tl.cdiv(depth, 64) * 17
    elif FORMAT == "q4_k":
        words = depth // 256 * 36
    elif FORMAT == "q5_k":
        words = depth // 256 * 44
    elif FORMAT == "q6_k":
        words = depth // 256 * 53
    else:
        words = depth // 256 * 34
    return words


@triton.jit
def decode_gguf(
    rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Decode DEPTH weights of each of these rows of words, from `start` on, which is a multiple of DEPTH."""
    tl.static_assert(DEPTH == 32 or DEPTH == 64)
    BUNDLE: tl.constexpr = 64 if BLOCK == 32 else BLOCK
    first = start % BUNDLE
    bundles = rows[:, None, None, None, None] + gguf_words(start - first, FORMAT)
    run = first // 32 + tl.arange(0, DEPTH // 32)[None, :, None, None, None]
    half = tl.arange(0, 2)[None, None, :, None, None]
    word = tl.arange(0, 4)[None, None, None, :, None]
    if BLOCK == 32:
        values = _decode_blocks(bundles, run, half, word, FORMAT)
    elif FORMAT == "q6_k":
        values = _decode_q6_k(bundles, first, run, half, word)
    elif FORMAT == "iq4_xs":
        values = _decode_iq4_xs(bundles, run, half, word)
    else:
        values = _decode_with_minimums(bundles, first, run, 4 * half + word, FORMAT)
    return values


@triton.jit
def _fields(words: tl.tensor, shift: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Give the field that starts at bit `shift` of each of a word's bytes."""
    return words >> (shift + 8 * tl.arange(0, 4)[None, None, None, None, :]) & ((1 << BITS) - 1)


@triton.jit
def _signed_byte(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    return words << (24 - 8 * index) >> 24


@triton.jit
def low_float16(words: tl.tensor) -> tl.tensor:
    """Widen the float16 number whose bits are the low half of each word."""
    return words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _iq4_values(codes: tl.tensor) -> tl.tensor:
    negatives = tl.where(codes < 4, IQ4_FROM_0, IQ4_FROM_4)
    positives = tl.where(codes < 12, IQ4_FROM_8, IQ4_FROM_12)
    return _signed_byte(tl.where(codes < 8, negatives, positives), codes & 3)


@triton.jit
def _decode_blocks(
    bundles: tl.tensor, run: tl.tensor, half: tl.tensor, word: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    if FORMAT == "q8_0":
        byte = tl.arange(0, 4)[None, None, None, None, :]
        codes = _signed_byte(tl.load(bundles + 1 + 8 * run + 4 * half + word), byte)
    elif FORMAT == "q5_0":
        fifth_bits = _fields(tl.load(bundles + 1 + 5 * run), 4 * half + word, 1)
        codes = (_fields(tl.load(bundles + 2 + 5 * run + word), 4 * half, 4) | fifth_bits << 4) - 16
    else:
        nibbles = _fields(tl.load(bundles + 1 + 4 * run + word), 4 * half, 4)
        codes = nibbles - 8 if FORMAT == "q4_0" else _iq4_values(nibbles)
    return codes.to(tl.float32) * low_float16(tl.load(bundles) >> 16 * run)


@triton.jit
def _six_bits(own_word: tl.tensor, low_nibbles: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Give each run's scale or minimum. The last four runs have only their high bits in `own_word`."""
    shift = 8 * (run % 4)
    of_last_runs = low_nibbles >> shift & 15 | (own_word >> (shift + 6) & 3) << 4
    return tl.where(run < 4, own_word >> shift & 63, of_last_runs).to(tl.float32)


@triton.jit
def _decode_with_minimums(
    bundles: tl.tensor, first: tl.tensor, run: tl.tensor, run_word: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    heads = tl.load(bundles)
    low_nibbles = tl.load(bundles + 3)
    scales = low_float16(heads) * _six_bits(tl.load(bundles + 1), low_nibbles, run)
    minimums = low_float16(heads >> 16) * _six_bits(tl.load(bundles + 2), low_nibbles >> 4, run)
    FIRST_CODES: tl.constexpr = 12 if FORMAT == "q5_k" else 4
    codes = _fields(tl.load(bundles + FIRST_CODES + first // 64 * 8 + run_word), 4 * (run % 2), 4)
    if FORMAT == "q5_k":
        codes |= _fields(tl.load(bundles + 4 + run_word), run, 1) << 4
    return codes.to(tl.float32) * scales - minimums


@triton.jit
def _decode_q6_k(bundles: tl.tensor, first: tl.tensor, run: tl.tensor, half: tl.tensor, word: tl.tensor) -> tl.tensor:
    low_bits = _fields(tl.load(bundles + run // 4 * 16 + run % 2 * 8 + 4 * half + word), run % 4 // 2 * 4, 4)
    high_bits = _fields(tl.load(bundles + 32 + first // 128 * 8 + 4 * half + word), 2 * (run % 4), 2)
    part_scales = _signed_byte(tl.load(bundles + 48 + first // 64), 2 * (run % 2) + half)
    scales = low_float16(tl.load(bundles + 52)) * part_scales.to(tl.float32)
    return ((low_bits | high_bits << 4) - 32).to(tl.float32) * scales


@triton.jit
def _decode_iq4_xs(bundles: tl.tensor, run: tl.tensor, half: tl.tensor, word: tl.tensor) -> tl.tensor:
    heads = tl.load(bundles)
    part_scales = tl.load(bundles + 1) >> 4 * run & 15 | (heads >> (16 + 2 * run) & 3) << 4
    scales = low_float16(heads) * (part_scales - 32).to(tl.float32)
    codes = _fields(tl.load(bundles + 2 + 4 * run + word), 4 * half, 4)
    return _iq4_values(codes).to(tl.float32) * scales
