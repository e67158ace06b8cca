"""The short convolution, the gated delta rule and its gated norm. `state.py` keeps their inputs for the next step."""

import triton
import triton.language as tl

from tokenloom_shard.kernels.operands.recurrent import L2_EPSILON, STATE_COLUMNS
from tokenloom_shard.kernels.triton.state import (
    HISTORY_NUMBERS,
    STATE_NUMBERS,
    STATE_TABLES,
    find_block,
    find_channels,
    load_inputs,
    look_back,
)

COLUMNS = tl.constexpr(STATE_COLUMNS)
EPSILON = tl.constexpr(L2_EPSILON)
CONVOLVED_AT_ONCE = tl.constexpr(512)  # channels


@triton.jit(
    do_not_specialize=[*STATE_NUMBERS, *HISTORY_NUMBERS],
    do_not_specialize_on_alignment=[*STATE_TABLES, "sequence_indices", "x"],
)
def convolve(
    x: tl.tensor,
    x_stride: tl.tensor,
    first_block: tl.tensor,
    first_input_block: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    sequence_indices: tl.tensor,
    frames: tl.tensor,
    frames_stride: tl.tensor,
    places: tl.tensor,
    replay_room: tl.tensor,
    page_tables: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    state_sources: tl.tensor,
    state_targets: tl.tensor,
    state_starts: tl.tensor,
    state_ends: tl.tensor,
    CHANNELS: tl.constexpr,
    LOOKBACK: tl.constexpr,
    HAS_SILU: tl.constexpr,
) -> None:
    """Convolve some channels at one token. This only reads the history."""
    token = tl.program_id(0).to(tl.int64)
    sequence = tl.load(sequence_indices + token)
    if sequence < 0:  # padding
        return
    first_row = tl.load(query_starts + sequence)
    chunk_start = tl.load(positions + first_row)
    state_start = tl.load(state_starts + sequence)
    source = page_tables + tl.load(state_sources + sequence)
    channels = tl.program_id(1) * CONVOLVED_AT_ONCE + tl.arange(0, CONVOLVED_AT_ONCE)
    inside = channels < CHANNELS
    new = x + first_row.to(tl.int64) * x_stride + channels
    saved = find_channels(frames, frames_stride, places, source, first_input_block, channels, inside)
    window = find_channels(frames, frames_stride, places, source, first_block, channels, inside)

    total = tl.zeros([CONVOLVED_AT_ONCE], tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, inside, 0.0)
    oldest = tl.load(positions + token) - LOOKBACK
    for tap in tl.static_range(LOOKBACK + 1):
        inputs = look_back(
            new, x_stride, saved, window, inside, oldest + tap, chunk_start, state_start, replay_room, LOOKBACK
        )
        total += inputs * tl.load(weights + tap * CHANNELS + channels, inside, 0.0)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(y + token * CHANNELS + channels, total.to(y.dtype.element_ty), inside)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + EPSILON)


@triton.jit(
    do_not_specialize=[*STATE_NUMBERS, "first_key_block", "first_gate_block"],
    do_not_specialize_on_alignment=STATE_TABLES,
)
def delta_rule(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    first_key_block: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    first_gate_block: tl.tensor,
    decay_rates: tl.tensor,
    time_biases: tl.tensor,
    query_scale: tl.tensor,
    y: tl.tensor,
    frames: tl.tensor,
    frames_stride: tl.tensor,
    places: tl.tensor,
    replay_room: tl.tensor,
    page_tables: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    state_sources: tl.tensor,
    state_targets: tl.tensor,
    state_starts: tl.tensor,
    state_ends: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """Take one block of one sequence's state through its tokens. It is [COLUMNS, KEY_DIM], and stays in registers.

    Replayed and new tokens share one loop, so that the compiler cannot give them different arithmetic.
    """
    sequence = tl.program_id(0)
    first_row = tl.load(query_starts + sequence)
    num_rows = tl.load(query_starts + sequence + 1) - first_row
    if num_rows == 0:  # padding
        return
    chunk_start = tl.load(positions + first_row)
    state_start = tl.load(state_starts + sequence)
    state_end = tl.load(state_ends + sequence)
    source = page_tables + tl.load(state_sources + sequence)
    target = page_tables + tl.load(state_targets + sequence)

    BLOCKS_PER_HEAD: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    block = tl.program_id(1)
    head = block // BLOCKS_PER_HEAD
    d = tl.arange(0, PADDED_KEY_DIM)
    columns = block % BLOCKS_PER_HEAD * COLUMNS + tl.arange(0, COLUMNS)
    in_key = d < KEY_DIM
    in_value = columns < VALUE_DIM
    is_head = head < VALUE_HEADS  # always, but the gates' loads need a mask too

    # Channels count from the first key, as those of the history do.
    key_channels = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + d
    value_channels = KEY_WIDTH + head * VALUE_DIM + columns
    queries = qkv + first_row.to(tl.int64) * qkv_stride + key_channels
    keys = queries + KEY_WIDTH
    values = qkv + first_row.to(tl.int64) * qkv_stride + KEY_WIDTH + value_channels
    strengths = gates + first_row.to(tl.int64) * gates_stride + head
    times = strengths + VALUE_HEADS
    saved_keys = find_channels(frames, frames_stride, places, source, first_key_block, key_channels, in_key)
    saved_values = find_channels(frames, frames_stride, places, source, first_key_block, value_channels, in_value)
    saved_strengths = find_channels(frames, frames_stride, places, source, first_gate_block, head, is_head)
    saved_times = find_channels(frames, frames_stride, places, source, first_gate_block, VALUE_HEADS + head, is_head)
    decay_rate = tl.load(decay_rates + head)
    time_bias = tl.load(time_biases + head)

    in_block = tl.arange(0, COLUMNS)[:, None] * KEY_DIM + d[None, :]
    stored = find_block(frames, frames_stride, places, target, block) + in_block
    start = find_block(frames, frames_stride, places, source, block) + in_block
    state = tl.load(start, in_key[None, :] & (state_start > 0), 0.0)
    tl.debug_barrier()  # in a narrow block several threads may load one element, which must precede its store
    if state_end == state_start:
        tl.store(stored, state, in_key[None, :])

    for position in range(state_start, chunk_start + num_rows):
        row = (position - chunk_start).to(tl.int64)
        query = _unit_length(tl.load(queries + row * qkv_stride, in_key & (row >= 0), 0.0).to(tl.float32))
        key = _unit_length(load_inputs(keys, qkv_stride, saved_keys, in_key, position, chunk_start, replay_room))
        value = load_inputs(values, qkv_stride, saved_values, in_value, position, chunk_start, replay_room)
        strength = load_inputs(strengths, gates_stride, saved_strengths, is_head, position, chunk_start, replay_room)
        time = load_inputs(times, gates_stride, saved_times, is_head, position, chunk_start, replay_room)

        state *= tl.exp(-decay_rate * softplus(time + time_bias))
        change = (value - tl.sum(state * key[None, :], 1)) * tl.sigmoid(strength)
        state += change[:, None] * key[None, :]
        output = tl.sum(state * query[None, :], 1) * query_scale
        outputs = y + ((first_row + row) * VALUE_HEADS + head) * VALUE_DIM + columns
        tl.store(outputs, output.to(y.dtype.element_ty), in_value & (row >= 0))
        if position + 1 == state_end:
            tl.store(stored, state, in_key[None, :])


@triton.jit(do_not_specialize=["gates_stride"], do_not_specialize_on_alignment=["gates"])
def gated_norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    y: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HAS_SILU: tl.constexpr,
) -> None:
    """Norm and gate a few heads of one row."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    d = tl.arange(0, PADDED_DIM)[None, :]
    columns = heads * DIM + d
    inside = (heads < HEADS) & (d < DIM)
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gates_stride + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
    gated = values * scale * tl.load(gains + d, d < DIM, 0.0) * tl.sigmoid(gate)
    if HAS_SILU:
        gated *= gate
    tl.store(y + row * HEADS * DIM + columns, gated.to(y.dtype.element_ty), inside)
