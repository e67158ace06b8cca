"""Takes a recurrent kernel through a sequence in steps, as the engine would. All recurrent cases build on this."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_shard.kernels.batch import FIELD_SIZES, Batch, Counts
from tokenloom_shard.kernels.cases.base import Run
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.scheduler.cache_specs import StateSpec

# Runs the kernel on a batch. It takes its inputs from the rows of a table that the tensor names, one for each token.
Compute = Callable[[Kernels, Tensor, LayerState, Batch], Tensor]

REPLAY_ROOM = 5
BLOCK_ALIGNMENT = 16  # in floats
BLOCKS_PER_FRAME = 3
CASE_TOKENS = 40  # more than the C kernels prepare at once


class Step(NamedTuple):
    """One chunk of a sequence. It starts from the state that the step before it stored."""

    start: int
    end: int
    state_end: int
    moves: bool = False  # whether the state goes to another page


# The state ends within, before and at the end of a chunk, with and without a move. The first chunk is partly undone.
_UNEVEN_STEPS = (Step(0, 34, 30), Step(33, 36, 32, moves=True), Step(36, 38, 38), Step(38, 40, 38, moves=True))


def state_run(spec: StateSpec, compute: Compute) -> Run:
    """Give the run of a case whose table has `CASE_TOKENS` rows: in one step, and in several among other sequences."""

    def run(kernels: Kernels) -> Iterator[Tensor]:
        yield run_in_steps(kernels, spec, compute, [Step(0, CASE_TOKENS, CASE_TOKENS)])[0]
        *_, short, last = run_in_steps(kernels, spec, compute, _UNEVEN_STEPS, companions=1)
        yield torch.cat([short, last])

    return run


def run_in_steps(
    kernels: Kernels, spec: StateSpec, compute: Compute, steps: Sequence[Step], companions: int = 0
) -> list[Tensor]:
    """Give each step's results for one sequence, on frames that are out of order and start full of NaN.

    Where a later step repeats a position, the earlier one had another row of the table there, as after a wrong draft.
    In each batch, `companions` sequences of one token come first, and a sequence of padding last.
    """
    pages = _Pages(spec, num_sequences=companions + 1, device=kernels.device.torch)
    state_start = 0
    side = 0
    results = []
    for index, step in enumerate(steps):
        source = pages.start(companions, side)
        side = (side + step.moves) % 2
        others = [pages.start(sequence, 0) for sequence in range(companions)]
        chunk = list(range(step.start, step.end))
        kept_until = min((later.start for later in steps[index + 1 :]), default=step.end)
        rows = [0] * companions + [position if position < kept_until else position // 2 for position in chunk]
        num_tokens = len(rows)
        fields = {
            "counts": list(Counts(tokens=num_tokens, sequences=companions + 1)),
            "sequence_indices": [*range(companions), *[companions] * len(chunk)],
            "positions": [0] * companions + chunk,
            "query_starts": [*range(companions + 1), num_tokens, num_tokens],
            "page_tables": pages.tables,
            "state_sources": [*others, source, 0],
            "state_targets": [*others, pages.start(companions, side), 0],
            "state_starts": [*[0] * companions, state_start, 0],
            "state_ends": [*[1] * companions, step.state_end, 0],
        }
        # Any other field gets the rows, and is read for no more than its length.
        values = dict.fromkeys([*FIELD_SIZES, "embeddings"], rows) | fields
        tensors = {name: _ints(each, kernels.device.torch) for name, each in values.items()}
        batch = Batch(**tensors, may_adapt=False)
        results.append(compute(kernels, batch.token_ids, pages.cache, batch)[companions:])
        state_start = step.state_end
    return results


class _Pages:
    """Two pages for each sequence, which share their frames of saved inputs."""

    def __init__(self, spec: StateSpec, num_sequences: int, device: torch.device) -> None:
        input_sizes = [size * REPLAY_ROOM for size in spec.input_blocks]
        spacing = BLOCK_ALIGNMENT * math.ceil(max([*spec.blocks, *input_sizes]) / BLOCK_ALIGNMENT)
        state_frames = math.ceil(len(spec.blocks) / BLOCKS_PER_FRAME)
        input_frames = math.ceil(len(input_sizes) / BLOCKS_PER_FRAME)
        places = [(block % state_frames, block // state_frames * spacing) for block in range(len(spec.blocks))]
        for block in range(len(input_sizes)):
            places.append((state_frames + block % input_frames, block // input_frames * spacing))

        num_frames = num_sequences * (2 * state_frames + input_frames)
        free = reversed(range(num_frames))
        self.tables: list[int] = []
        for _ in range(num_sequences):
            shared = list(itertools.islice(free, input_frames))
            for _ in range(2):
                self.tables += [*itertools.islice(free, state_frames), *shared]
        self._page_frames = state_frames + input_frames
        self.cache = LayerState(
            frames=torch.full((num_frames, BLOCKS_PER_FRAME * spacing), math.nan, device=device),
            places=_ints(places, device),
            num_blocks=len(spec.blocks),
            replay_room=REPLAY_ROOM,
        )

    def start(self, sequence: int, side: int) -> int:
        """Say where one of a sequence's pages is in `tables`."""
        return (2 * sequence + side) * self._page_frames


def _ints(values: Sequence[object], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(device)
