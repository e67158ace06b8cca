"""Keys and values in 8 bits, as `reference/cache_codes.py` has them. CACHE is "auto", "int8" or "fp8".

With codes, a pointer into the cache is to bytes. E4M3 is made and widened by moving bits, as every card can.
"""

import triton
import triton.language as tl

from tokenloom_shard.kernels.reference import cache_codes
from tokenloom_shard.kernels.triton.codes import FP8_UNIT, from_e4m3

LEAST_PEAK = tl.constexpr(cache_codes.LEAST_PEAK)
SCALE_BYTES = tl.constexpr(cache_codes.SCALE_BYTES)
INT8_SHARE = tl.constexpr(1 / cache_codes.LARGEST_CODES["int8"])  # of a row's peak, which is the row's scale
FP8_SHARE = tl.constexpr(1 / cache_codes.LARGEST_CODES["fp8"])


@triton.jit
def _round_to_low_bits(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2**23 to a float leaves the nearest integer in its low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True)


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """Give the nearest E4M3 numbers in the low bytes. Ties go to the even one."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = (size - (120 << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20
    subnormal = _round_to_low_bits(tl.abs(x) * 512.0)
    return tl.where(tl.abs(x) < 1 / 64, subnormal, normal) & 0x7F | bits >> 24 & 0x80


@triton.jit
def store_row(at: tl.tensor, scale_at: tl.tensor, x: tl.tensor, inside: tl.tensor, CACHE: tl.constexpr) -> None:
    """Store one token's row, which is zero where it is not `inside`. Its scale is NaN unless all of it is finite."""
    if CACHE == "auto":
        tl.store(at, x, inside)
    else:
        scale = tl.maximum(tl.max(tl.abs(x)), LEAST_PEAK) * (INT8_SHARE if CACHE == "int8" else FP8_SHARE)
        scaled = tl.div_rn(x, scale)
        codes = _round_to_low_bits(scaled) if CACHE == "int8" else _to_e4m3(scaled)
        tl.store(at, codes.to(tl.uint8), inside)
        tl.store(scale_at.to(tl.pointer_type(tl.float32)), scale + tl.sum(x * 0.0))


@triton.jit
def widen(codes: tl.tensor, CACHE: tl.constexpr) -> tl.tensor:
    """Give numbers that are exact in 16 bits, and that `load_scales` has the factors for."""
    return codes.to(tl.int8, bitcast=True).to(tl.float32) if CACHE == "int8" else from_e4m3(codes.to(tl.int32))


@triton.jit
def load_scales(at: tl.tensor, is_cached: tl.tensor, CACHE: tl.constexpr) -> tl.tensor:
    scales = tl.load(at.to(tl.pointer_type(tl.float32)), is_cached, 0.0)
    return scales if CACHE == "int8" else scales * FP8_UNIT


@triton.jit
def load_rows(
    at: tl.tensor, scales_at: tl.tensor, is_cached: tl.tensor, inside: tl.tensor, like: tl.tensor, CACHE: tl.constexpr
) -> tl.tensor:
    """Give a row for each token, in the type of `like`. Tokens that are not cached give zeros.

    Values are scaled here, and not their weights: a weight times a scale is often too small for float16.
    """
    rows = tl.load(at, is_cached[:, None] & inside, 0)
    if CACHE != "auto":
        rows = (widen(rows, CACHE) * load_scales(scales_at, is_cached, CACHE)[:, None]).to(like.dtype)
    return rows


@triton.jit
def _mix_pairs(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Give the sum and the difference of each two dimensions that are DISTANCE apart."""
    pairs = tl.reshape(x, (x.numel // (2 * DISTANCE), 2, DISTANCE))
    is_low = tl.arange(0, 2)[None, :, None] == 0
    sums = tl.sum(pairs, 1, keep_dims=True)
    differences = tl.sum(tl.where(is_low, pairs, -pairs), 1, keep_dims=True)
    return tl.reshape(tl.where(is_low, sums, differences), x.shape)


@triton.jit
def spread_outliers(heads: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Apply the Hadamard rotation to queries or keys, which are [heads, padded dimensions]."""
    BLOCK: tl.constexpr = DIM & -DIM
    heads *= BLOCK**-0.5
    for stage in tl.static_range(16):
        if 1 << stage < BLOCK:
            heads = _mix_pairs(heads, 1 << stage)
    return heads
