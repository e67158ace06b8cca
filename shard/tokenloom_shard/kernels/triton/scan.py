"""Mamba-2's selective scan. `SelectiveScan` in `operands/scan.py` gives its arithmetic."""

import triton
import triton.language as tl

from tokenloom_shard.kernels.triton.recurrent import COLUMNS, softplus
from tokenloom_shard.kernels.triton.state import STATE_NUMBERS, STATE_TABLES, find_block, find_channels, load_inputs


@triton.jit(
    do_not_specialize=[*STATE_NUMBERS, "first_x_block", "first_time_block", "time_steps_stride", "gates_stride"],
    do_not_specialize_on_alignment=[*STATE_TABLES, "time_steps", "gates"],
)
def selective_scan(
    xbc: tl.tensor,
    xbc_stride: tl.tensor,
    first_x_block: tl.tensor,
    time_steps: tl.tensor,
    time_steps_stride: tl.tensor,
    first_time_block: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    decay_rates: tl.tensor,
    time_biases: tl.tensor,
    skips: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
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
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    PADDED_STATE_SIZE: tl.constexpr,
) -> None:
    """Take one block of one sequence's state through its tokens. It is [COLUMNS, STATE_SIZE], and stays in registers.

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

    BLOCKS_PER_HEAD: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    block = tl.program_id(1)
    head = block // BLOCKS_PER_HEAD
    n = tl.arange(0, PADDED_STATE_SIZE)
    columns = block % BLOCKS_PER_HEAD * COLUMNS + tl.arange(0, COLUMNS)
    in_state = n < STATE_SIZE
    in_head = columns < DIM
    is_head = head < HEADS  # always, but the time step's load needs a mask too

    x_channels = head * DIM + columns
    b_channels = HEADS * DIM + head // (HEADS // GROUPS) * STATE_SIZE + n
    xbc += first_row.to(tl.int64) * xbc_stride
    time_steps += first_row.to(tl.int64) * time_steps_stride + head
    saved_x = find_channels(frames, frames_stride, places, source, first_x_block, x_channels, in_head)
    saved_b = find_channels(frames, frames_stride, places, source, first_x_block, b_channels, in_state)
    saved_times = find_channels(frames, frames_stride, places, source, first_time_block, head, is_head)
    decay_rate = tl.load(decay_rates + head)
    time_bias = tl.load(time_biases + head)
    skip = tl.load(skips + head)

    in_block = tl.arange(0, COLUMNS)[:, None] * STATE_SIZE + n[None, :]
    stored = find_block(frames, frames_stride, places, target, block) + in_block
    start = find_block(frames, frames_stride, places, source, block) + in_block
    state = tl.load(start, in_state[None, :] & (state_start > 0), 0.0)
    tl.debug_barrier()  # in a narrow block several threads may load one element, which must precede its store
    if state_end == state_start:
        tl.store(stored, state, in_state[None, :])

    for position in range(state_start, chunk_start + num_rows):
        x = load_inputs(xbc + x_channels, xbc_stride, saved_x, in_head, position, chunk_start, replay_room)
        b = load_inputs(xbc + b_channels, xbc_stride, saved_b, in_state, position, chunk_start, replay_room)
        time = load_inputs(time_steps, time_steps_stride, saved_times, is_head, position, chunk_start, replay_room)
        step = tl.minimum(tl.maximum(softplus(time + time_bias), least_step), most_step)
        state = state * tl.exp(-decay_rate * step) + (step * x)[:, None] * b[None, :]
        if position + 1 == state_end:
            tl.store(stored, state, in_state[None, :])

        row = (position - chunk_start).to(tl.int64)  # negative for a replayed token, which has no output
        token = first_row + row
        c = tl.load(xbc + row * xbc_stride + GROUPS * STATE_SIZE + b_channels, in_state & (row >= 0), 0.0)
        gate = tl.load(gates + token * gates_stride + x_channels, in_head & (row >= 0), 0.0).to(tl.float32)
        output = tl.sum(state * c.to(tl.float32)[None, :], 1) + skip * x
        tl.store(y + token * HEADS * DIM + x_channels, output * gate * tl.sigmoid(gate), in_head & (row >= 0))
