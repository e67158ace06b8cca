"""Operations that treat each row by itself, one program to a row."""

import triton
import triton.language as tl

from tokenloom_shard.kernels.triton.matmul import apply_function


@triton.jit(do_not_specialize=["first_id", "num_ids"], do_not_specialize_on_alignment=["ids"])
def embed(
    ids: tl.tensor,
    table: tl.tensor,
    y: tl.tensor,
    first_id: tl.tensor,
    num_ids: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, PADDED)
    index = (tl.load(ids + row) - first_id).to(tl.int64)
    values = tl.load(table + index * WIDTH + i, (i < WIDTH) & (index >= 0) & (index < num_ids), 0.0)
    tl.store(y + row * WIDTH + i, values.to(tl.float32) * scale, i < WIDTH)


@triton.jit
def norm(
    x: tl.tensor,
    update: tl.tensor,
    x_stride: tl.tensor,
    update_stride: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    epsilon: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, PADDED)
    inside = i < WIDTH
    values = tl.load(x + row * x_stride + i, inside, 0.0).to(tl.float32)
    if update is not None:
        values += tl.load(update + row * update_stride + i, inside, 0.0).to(tl.float32) * factor
        tl.debug_barrier()  # in a narrow row several threads may load one element, which must precede its store
        tl.store(x + row * x_stride + i, values, inside)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(y + row * WIDTH + i, (values * scale * tl.load(weight + i, inside, 0.0)).to(y.dtype.element_ty), inside)


@triton.jit
def add(
    x: tl.tensor,
    update: tl.tensor,
    x_stride: tl.tensor,
    update_stride: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    y: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, PADDED)
    inside = i < WIDTH
    values = tl.load(x + row * x_stride + i, inside, 0.0).to(tl.float32)
    values += tl.load(update + row * update_stride + i, inside, 0.0).to(tl.float32) * scale
    if factor is not None:
        values *= tl.load(factor)
    tl.debug_barrier()
    tl.store(x + row * x_stride + i, values.to(x.dtype.element_ty), inside)
    if y is not None:
        tl.store(y + row * WIDTH + i, values.to(y.dtype.element_ty), inside)


@triton.jit
def gate_rows(
    x: tl.tensor,
    gates: tl.tensor,
    x_stride: tl.tensor,
    gates_stride: tl.tensor,
    y: tl.tensor,
    GATE: tl.constexpr,
    HAS_ONE_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, PADDED)
    inside = i < WIDTH
    columns = i * 0 if HAS_ONE_GATE else i
    gate = tl.load(gates + row * gates_stride + columns, inside, 0.0).to(tl.float32)
    if GATE == "sigmoid":
        gate = tl.sigmoid(gate)
    else:
        gate = apply_function(gate, "tanh_gelu" if GATE == "gelu" else GATE, 0, 0)
    values = tl.load(x + row * x_stride + i, inside, 0.0).to(tl.float32)
    tl.store(y + row * WIDTH + i, (values * gate).to(y.dtype.element_ty), inside)


@triton.jit
def layer_norm(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    i = tl.arange(0, PADDED)
    at = tl.program_id(0).to(tl.int64) * WIDTH + i
    inside = i < WIDTH
    summed = tl.load(x + at, inside, 0.0) + tl.load(update + at, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, summed - tl.sum(summed) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + epsilon)
    normed = normed * tl.load(weight + i, inside, 0.0) + tl.load(weight + WIDTH + i, inside, 0.0)
    tl.debug_barrier()
    tl.store(x + at, normed, inside)
    tl.store(y + at, normed.to(y.dtype.element_ty), inside)
