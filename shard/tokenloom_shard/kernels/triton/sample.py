"""Reductions over the vocabulary, one program to a row. `reference/sampling.py` states what they mean.

A draw makes at most eight passes over its row: one for the peak, three each for top-k and top-p, and one to weigh what
they kept. It then reads the block that holds its token once more. Counts and weights are integers, so no result depends
on the order in which they are added.
"""

import triton
import triton.language as tl

from tokenloom_shard.kernels.reference import sampling

BLOCK = tl.constexpr(4096)
BINS = tl.constexpr(2048)  # of a histogram; three of them narrow 32 bits down to one value
GROUPS = tl.constexpr(256)  # into which the tokens are dealt, to bound top-k's threshold
WEIGHT_ONE = tl.constexpr(sampling.WEIGHT_ONE)


@triton.jit
def _load(logits: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    i = start + tl.arange(0, BLOCK)
    return tl.load(logits + i, i < count, -float("inf"))


@triton.jit
def _peak(logits: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Give the largest logit, the first token that has it, and a logit that at least GROUPS tokens reach.

    NaN counts as infinite.
    """
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    starts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        x = _load(logits, start, count)
        x = tl.where(x != x, float("inf"), x)
        higher = tl.maximum(peaks, x)
        starts = tl.where(x > peaks, start, starts)
        peaks = higher
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, starts + tl.arange(0, BLOCK), count))
    group_peaks = tl.max(tl.reshape(peaks, (GROUPS, BLOCK // GROUPS)), 1)
    return peak, token, tl.min(group_peaks)


# With one binary for every alignment, there is one layout, and so one order of summing.
@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["logits"])
def logsumexp(logits: tl.tensor, y: tl.tensor, count: tl.tensor) -> None:
    logits += tl.program_id(0).to(tl.int64) * count
    peak, _, _ = _peak(logits, count)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        sums += tl.exp(_load(logits, start, count) - peak)
    tl.store(y + tl.program_id(0), peak + tl.log(tl.sum(sums)))


@triton.jit
def _weights(x: tl.tensor, peak: tl.tensor, scale: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(x >= floor, tl.exp((x - peak) * scale) * WEIGHT_ONE, 0.0).to(tl.int64)


@triton.jit
def _key_of(x: tl.tensor) -> tl.tensor:
    """Give integers that sort as the floats do. Both zeros have one key."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _float_of(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def _threshold(
    logits: tl.tensor,
    count: tl.tensor,
    histogram: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    lowest: tl.tensor,
    goal: tl.tensor,
    IS_COUNT: tl.constexpr,
) -> tl.tensor:
    """Give the highest logit, from `lowest` up, that keeps `goal`: a number of tokens, or a share of their weight.

    This is a radix selection. Each pass sorts the tokens of a range of keys into bins, and the bin in which the goal
    is reached becomes the next range. The closer `lowest` is, the fewer tokens need an atomic addition.
    """
    bins = tl.arange(0, BINS)
    low = _key_of(lowest)
    high = _key_of(peak)
    above = tl.zeros((), tl.int64)  # the amount of the tokens above the range
    while high > low:
        shift = tl.sum(((high - low) >> tl.arange(0, 32) >= BINS).to(tl.int64))  # the least that fits it into the bins
        tl.store(histogram + bins, tl.zeros((BINS,), tl.int64))
        tl.debug_barrier()
        sums = tl.zeros((BLOCK,), tl.int64)
        for start in range(0, count, BLOCK):
            x = _load(logits, start, count)
            amounts = tl.full((BLOCK,), 1, tl.int64) if IS_COUNT else _weights(x, peak, scale, floor)
            sums += amounts
            keys = _key_of(x)
            # `low` is the answer if no higher key is, so its own tokens, which may be all the banned ones, stay out.
            tl.atomic_add(histogram + ((keys - low) >> shift), amounts, (keys > low) & (keys <= high), sem="relaxed")
        tl.debug_barrier()
        binned = tl.load(histogram + bins, volatile=True)
        tl.debug_barrier()  # before the next pass clears it

        wanted = (goal if IS_COUNT else tl.ceil(goal * tl.sum(sums).to(tl.float64))).to(tl.int64)
        from_each_up = above + tl.sum(binned) - tl.cumsum(binned, 0) + binned
        chosen = tl.max(tl.where(from_each_up >= wanted, bins, 0)).to(tl.int64)
        above += tl.sum(tl.where(bins > chosen, binned, 0))
        high = tl.minimum(high, low + ((chosen + 1) << shift) - 1)
        low += chosen << shift
    return _float_of(low)


@triton.jit
def _pick(
    logits: tl.tensor, count: tl.tensor, peak: tl.tensor, scale: tl.tensor, floor: tl.tensor, uniform: tl.tensor
) -> tl.tensor:
    """Give the token at which the running total of weights passes `uniform` of the whole: first its block, then it."""
    blocks = tl.arange(0, BINS)
    totals = tl.zeros((BINS,), tl.int64)
    for start in range(0, count, BLOCK):
        weight = tl.sum(_weights(_load(logits, start, count), peak, scale, floor))
        totals = tl.where(blocks == start // BLOCK, weight, totals)
    total = tl.sum(totals)
    point = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)
    is_passed = tl.cumsum(totals, 0) <= point
    first = tl.sum(is_passed.to(tl.int32)) * BLOCK
    point -= tl.sum(tl.where(is_passed, totals, 0))
    weights = _weights(_load(logits, first, count), peak, scale, floor)
    return first + tl.sum((tl.cumsum(weights, 0) <= point).to(tl.int32))


# With aligned loads, each block would have to go through shared memory to reach the layout of the atomic additions.
@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["logits"])
def draw(
    logits: tl.tensor, settings: tl.tensor, histograms: tl.tensor, ids: tl.tensor, floors: tl.tensor, count: tl.tensor
) -> None:
    """Draw one row's token. `histograms` is scratch: int64 [rows, BINS]."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * count
    histogram = histograms + row * BINS
    temperature = tl.load(settings + row * 5)
    top_k = tl.load(settings + row * 5 + 1)
    top_p = tl.load(settings + row * 5 + 2)
    min_p = tl.load(settings + row * 5 + 3)
    uniform = tl.load(settings + row * 5 + 4)
    peak, token, reached_by_groups = _peak(logits, count)
    floor = tl.full((), -float("inf"), tl.float32)

    if tl.abs(peak) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        scale = (1 / temperature).to(tl.float32)
        if (top_k > 0) & (top_k < count):
            lowest = tl.where(top_k <= GROUPS, reached_by_groups, floor)
            floor = _threshold(logits, count, histogram, peak, scale, floor, lowest, top_k, True)
        if top_p < 1:
            # Tokens below this are so light that all of them together weigh less than top-p cuts off.
            too_light = (peak + temperature * (tl.log((1 - top_p) / count) - 1)).to(tl.float32)
            floor = _threshold(logits, count, histogram, peak, scale, floor, tl.maximum(floor, too_light), top_p, False)
        if min_p > 0:
            floor = tl.maximum(floor, (peak + temperature * tl.log(min_p)).to(tl.float32))
        token = _pick(logits, count, peak, scale, floor, uniform)
    tl.store(ids + row, token.to(tl.int64))
    tl.store(floors + row, floor)
