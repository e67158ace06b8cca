"""The sum of an all-reduce, in rank order."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(1024)


@triton.jit
def add_in_order(parts: tl.tensor, y: tl.tensor, count: tl.tensor, RANKS: tl.constexpr) -> None:
    """Add a block of `parts`, which is [RANKS, count], from the first rank to the last, in float32."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(parts + i, i < count).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        parts += count
        total += tl.load(parts + i, i < count).to(tl.float32)
    tl.store(y + i, total.to(y.dtype.element_ty), i < count)
