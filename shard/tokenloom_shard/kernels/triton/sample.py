"""Reductions over the vocabulary, one program to a row. `reference.py` states what they mean."""

import triton
import triton.language as tl

from tokenloom_shard.kernels import reference

BLOCK = tl.constexpr(4096)
WEIGHT_ONE = tl.constexpr(reference.WEIGHT_ONE)


@triton.jit
def _load(logits: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    i = start + tl.arange(0, BLOCK)
    return tl.load(logits + i, i < count, -float("inf"))


@triton.jit
def _peak(logits: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The largest logit, NaN counting as infinite, and the first token that has it."""
    peaks, starts = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        x = _load(logits, start, count)
        x = tl.where(x != x, float("inf"), x)
        peaks, starts = tl.maximum(peaks, x), tl.where(x > peaks, start, starts)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, starts + tl.arange(0, BLOCK), count))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["logits"])  # so one layout, and one order
def logsumexp(logits: tl.tensor, y: tl.tensor, count: tl.tensor) -> None:
    logits += tl.program_id(0).to(tl.int64) * count
    peak, _ = _peak(logits, count)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        sums += tl.exp(_load(logits, start, count) - peak)
    tl.store(y + tl.program_id(0), peak + tl.log(tl.sum(sums)))


@triton.jit
def _weights(x: tl.tensor, peak: tl.tensor, scale: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(x >= floor, tl.exp((x - peak) * scale) * WEIGHT_ONE, 0.0).to(tl.int64)


@triton.jit
def _total(
    logits: tl.tensor, count: tl.tensor, peak: tl.tensor, scale: tl.tensor, floor: tl.tensor, IS_COUNT: tl.constexpr
) -> tl.tensor:
    """The weight, or the number, of the tokens from `floor` up."""
    sums = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, count, BLOCK):
        x = _load(logits, start, count)
        sums += (x >= floor).to(tl.int64) if IS_COUNT else _weights(x, peak, scale, floor)
    return tl.sum(sums)


@triton.jit
def _float_of(key: tl.tensor) -> tl.tensor:
    """Signed 32-bit keys sort as these floats do."""
    return tl.where(key < 0, key ^ 0x7FFFFFFF, key).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _threshold(
    logits: tl.tensor, count: tl.tensor, peak: tl.tensor, scale: tl.tensor, wanted: tl.tensor, IS_COUNT: tl.constexpr
) -> tl.tensor:
    """The highest floor that leaves a total of `wanted`, by bisecting the floats from minus to plus infinity."""
    low, high = tl.full((), -0x7F800001, tl.int64), tl.full((), 0x7F800000, tl.int64)
    for _ in range(32):
        middle = (low + high) >> 1
        is_enough = _total(logits, count, peak, scale, _float_of(middle), IS_COUNT) >= wanted
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
    return _float_of(low)


@triton.jit
def draw(logits: tl.tensor, settings: tl.tensor, ids: tl.tensor, floors: tl.tensor, count: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, settings = logits + row * count, settings + row * 5
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    min_p, uniform = tl.load(settings + 3), tl.load(settings + 4)
    peak, token = _peak(logits, count)
    floor = tl.full((), -float("inf"), tl.float32)

    if tl.abs(peak) == float("inf"):
        token = token * 0 - 1
    elif temperature > 0:
        scale = (1 / temperature).to(tl.float32)
        if (top_k > 0) & (top_k < count):
            floor = _threshold(logits, count, peak, scale, top_k.to(tl.int64), True)
        if top_p < 1:
            wanted = tl.ceil(top_p * _total(logits, count, peak, scale, floor, False).to(tl.float64)).to(tl.int64)
            floor = tl.maximum(floor, _threshold(logits, count, peak, scale, wanted, False))
        if min_p > 0:
            floor = tl.maximum(floor, (peak + temperature * tl.log(min_p)).to(tl.float32))
        total = _total(logits, count, peak, scale, floor, False)
        left, token = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1), token * 0
        for start in range(0, count, BLOCK):  # the token is the number of running totals that do not pass the point
            weights = _weights(_load(logits, start, count), peak, scale, floor)
            token += tl.sum((tl.cumsum(weights, 0) <= left).to(tl.int32))
            left -= tl.sum(weights)
    tl.store(ids + row, token.to(tl.int64))
    tl.store(floors + row, floor)
