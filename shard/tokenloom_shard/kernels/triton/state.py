"""How the recurrent kernels find a sequence's state, and the inputs that it keeps from one step to the next."""

import triton
import triton.language as tl

from tokenloom_shard.kernels.operands.recurrent import HISTORY_CHANNELS

SLICE = tl.constexpr(HISTORY_CHANNELS)
BLOCK_ALIGNMENT = tl.constexpr(16)  # in floats
# Those of the arguments from `gpu/state.py` that must not choose another binary.
HISTORY_NUMBERS = ["x_stride", "first_block", "first_input_block"]
STATE_NUMBERS = ["replay_room"]
STATE_TABLES = [
    "places",
    "page_tables",
    "query_starts",
    "positions",
    "state_sources",
    "state_targets",
    "state_starts",
    "state_ends",
]


@triton.jit
def find_block(
    frames: tl.tensor, frames_stride: tl.tensor, places: tl.tensor, page: tl.tensor, block: tl.tensor
) -> tl.tensor:
    """Point to the start of a block. `page` points to the source's or the target's frames in the page tables."""
    frame = tl.load(page + tl.load(places + 2 * block)).to(tl.int64)
    offset = tl.multiple_of(tl.load(places + 2 * block + 1), BLOCK_ALIGNMENT)
    return frames + frame * frames_stride + offset


@triton.jit
def find_channels(
    frames: tl.tensor,
    frames_stride: tl.tensor,
    places: tl.tensor,
    page: tl.tensor,
    first_block: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Point to some channels in the first row of a history's window or of its saved inputs."""
    block = first_block + tl.where(inside, channels, 0) // SLICE
    return find_block(frames, frames_stride, places, page, block) + channels % SLICE


@triton.jit
def load_inputs(
    new: tl.tensor,
    stride: tl.tensor,
    saved: tl.tensor,
    inside: tl.tensor,
    position: tl.tensor,
    chunk_start: tl.tensor,
    replay_room: tl.tensor,
) -> tl.tensor:
    """Give some channels at a position from the state's start on. `new` points to them in the chunk's first row."""
    is_new = position >= chunk_start
    from_chunk = tl.load(new + (position - chunk_start).to(tl.int64) * stride, inside & is_new, 0.0)
    replayed = tl.load(saved + position % replay_room * SLICE, inside & (position < chunk_start), 0.0)
    return tl.where(is_new, from_chunk.to(tl.float32), replayed)


@triton.jit
def look_back(
    new: tl.tensor,
    stride: tl.tensor,
    saved: tl.tensor,
    window: tl.tensor,
    inside: tl.tensor,
    position: tl.tensor,
    chunk_start: tl.tensor,
    state_start: tl.tensor,
    replay_room: tl.tensor,
    LOOKBACK: tl.constexpr,
) -> tl.tensor:
    """Do what `load_inputs` does, at a position that may also lie in the source's window, or before the first token."""
    is_early = position < state_start
    row = position - state_start + LOOKBACK
    early = tl.load(window + row * SLICE, inside & is_early & (position >= 0), 0.0)
    late = load_inputs(new, stride, saved, inside & (position >= state_start), position, chunk_start, replay_room)
    return tl.where(is_early, early, late)


@triton.jit(do_not_specialize=[*STATE_NUMBERS, *HISTORY_NUMBERS], do_not_specialize_on_alignment=[*STATE_TABLES, "x"])
def keep_inputs(
    x: tl.tensor,
    x_stride: tl.tensor,
    first_block: tl.tensor,
    first_input_block: tl.tensor,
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
) -> None:
    """For one sequence and one slice of the channels, store the window and save the inputs that may yet be undone."""
    sequence = tl.program_id(0)
    first_row = tl.load(query_starts + sequence)
    num_rows = tl.load(query_starts + sequence + 1) - first_row
    if num_rows == 0:  # padding
        return
    chunk_start = tl.load(positions + first_row)
    state_end = tl.load(state_ends + sequence)
    target = page_tables + tl.load(state_targets + sequence)
    which = tl.program_id(1)
    within = tl.arange(0, SLICE)
    inside = which * SLICE + within < CHANNELS
    new = x + first_row.to(tl.int64) * x_stride + which * SLICE + within
    saved = find_block(frames, frames_stride, places, target, first_input_block + which) + within

    if LOOKBACK > 0:
        state_start = tl.load(state_starts + sequence)
        source = page_tables + tl.load(state_sources + sequence)
        window = find_block(frames, frames_stride, places, source, first_block + which) + within
        moved = find_block(frames, frames_stride, places, target, first_block + which) + within
        for row in tl.static_range(LOOKBACK):  # within one page, rows move only towards the start
            earlier = state_end - LOOKBACK + row
            kept = look_back(
                new, x_stride, saved, window, inside, earlier, chunk_start, state_start, replay_room, LOOKBACK
            )
            tl.debug_barrier()  # every warp must have loaded a row before one overwrites it
            tl.store(moved + row * SLICE, kept)

    for position in range(tl.maximum(state_end, chunk_start), chunk_start + num_rows):
        inputs = tl.load(new + (position - chunk_start).to(tl.int64) * x_stride, inside, 0.0)
        tl.store(saved + position % replay_room * SLICE, inputs.to(tl.float32))
