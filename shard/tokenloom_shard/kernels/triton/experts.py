"""What a mixture of experts needs beside the product: each row's choices, and the sum of their results."""

import triton
import triton.language as tl


@triton.jit
def route(
    scores: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    TURNS: tl.constexpr,
    NORMALIZES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A row's best experts, and the share of every expert. Padded rows hold junk, and must still choose real ones."""
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(scores + row * WIDTH + i, i < WIDTH, -float("inf"))
    left, weights = tl.where((values > -1e30) | (i >= WIDTH), values, -1e30), tl.exp(values - tl.max(values))
    for turn in tl.static_range(TURNS):
        best = tl.argmax(left, 0, tie_break_left=True)
        tl.store(chosen + row * TURNS + turn, best)
        left = tl.where(i == best, -float("inf"), left)
    total = tl.sum(tl.where(left == -float("inf"), weights, 0.0) if NORMALIZES else weights)
    tl.store(shares + row * WIDTH + i, weights / total, i < WIDTH)


@triton.jit
def mix(
    results: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    y: tl.tensor,
    TURNS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A row's results, which lie at `places`, added up from its best expert's on."""
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    total = tl.zeros((PADDED,), tl.float32)
    for turn in tl.static_range(TURNS):
        result = tl.load(results + tl.load(places + row * TURNS + turn) * WIDTH + i, i < WIDTH, 0.0)
        total += tl.load(shares + row * TURNS + turn) * result.to(tl.float32)
    tl.store(y + row * WIDTH + i, total.to(y.dtype.element_ty), i < WIDTH)
