"""RMS norms in two halves, between which the ranks can add up their terms. A program takes one part of one row."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(1024)  # columns that are read at once


@triton.jit(do_not_specialize=["width"])
def mean_squares(x: tl.tensor, width: tl.tensor, parts: tl.tensor, shares: tl.tensor, y: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    end = tl.load(parts + 2 * part + 1)
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(tl.load(parts + 2 * part), end, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(x + row * width + column, column < end, 0.0).to(tl.float32)
        squares += values * values
    tl.store(y + row * tl.num_programs(1) + part, tl.sum(squares) * tl.load(shares + part))


@triton.jit(do_not_specialize=["width"])
def scale_parts(
    x: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    squares: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    y: tl.tensor,
) -> None:
    """`y` may be `x`: a block has more columns than a program has threads, so no two threads read the same one."""
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    end = tl.load(parts + 2 * part + 1)
    scale = tl.rsqrt(tl.load(squares + row * tl.num_programs(1) + part) + epsilon)
    for first in range(tl.load(parts + 2 * part), end, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(x + row * width + column, column < end, 0.0).to(tl.float32)
        normed = values * scale * tl.load(gains + column, column < end, 0.0)
        tl.store(y + row * width + column, normed.to(y.dtype.element_ty), column < end)
