"""How the recurrent kernels in plain torch find a sequence's state, and the inputs that it keeps between steps."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.recurrent import HISTORY_CHANNELS, History


@dataclass(frozen=True)
class StateStep:
    """What a step does to one sequence's state in one layer. Positions count from the sequence's first token."""

    cache: LayerState
    source: Tensor  # the frames of the page that is read
    target: Tensor  # and of the one that is written
    rows: slice  # of the chunk, in the batch
    chunk_start: int
    state_start: int
    state_end: int

    @property
    def chunk_end(self) -> int:
        end: int = self.chunk_start + self.rows.stop - self.rows.start
        return end

    def load(self, first_block: int, count: int, size: int) -> Tensor:
        """Give a copy of so many blocks of the state at `state_start`, as [count, size]."""
        if not self.state_start:
            return self.cache.frames.new_zeros(count, size)
        return self.cache.frames[self._index(self.source, first_block, count, size)]

    def store(self, first_block: int, blocks: Tensor) -> None:
        """Write blocks of the state at `state_end`, which are [count, size]."""
        self.cache.frames[self._index(self.target, first_block, *blocks.shape)] = blocks

    def read_inputs(self, x: Tensor, history: History) -> Tensor:
        """Give the inputs from position `state_start - lookback` to the chunk's end, in float32."""
        window = self.load(history.first_block, len(history.blocks), history.lookback * HISTORY_CHANNELS)
        window = window.view(history.num_slices, history.lookback, HISTORY_CHANNELS)
        saved = self.cache.frames[self._saved_index(history, range(self.state_start, self.chunk_start))]
        earlier = torch.cat([window, saved], 1).transpose(0, 1).flatten(1)
        return torch.cat([earlier[:, : history.channels], x[self.rows].float()])

    def keep_inputs(self, x: Tensor, history: History) -> None:
        """Store the window at `state_end`, and save the chunk's inputs from there on."""
        inputs = self.read_inputs(x, history)
        inputs = functional.pad(inputs, (0, -history.channels % HISTORY_CHANNELS))
        slices = inputs.unflatten(1, (-1, HISTORY_CHANNELS)).transpose(0, 1)
        if history.lookback:
            first = self.state_end - self.state_start
            self.store(history.first_block, slices[:, first : first + history.lookback].flatten(1))
        unsettled = range(max(self.state_end, self.chunk_start), self.chunk_end)
        self.cache.frames[self._saved_index(history, unsettled)] = slices[:, len(inputs) - len(unsettled) :]

    def _index(self, page: Tensor, first_block: int, count: int, size: int) -> tuple[Tensor, Tensor]:
        """Give what picks [count, size] out of the frames."""
        places = self.cache.places[first_block : first_block + count].long()
        return page[places[:, :1]].long(), places[:, 1:] + torch.arange(size, device=places.device)

    def _saved_index(self, history: History, positions: range) -> tuple[Tensor, Tensor]:
        """Give what picks [slices, positions, HISTORY_CHANNELS] out of the frames."""
        first_block = self.cache.num_blocks + history.first_input_block
        frames, offsets = self._index(self.target, first_block, history.num_slices, HISTORY_CHANNELS)
        rows = torch.arange(positions.start, positions.stop, device=offsets.device) % self.cache.replay_room
        return frames[:, None], offsets[:, None] + rows[:, None] * HISTORY_CHANNELS


def state_steps(cache: LayerState, batch: Batch) -> Iterator[StateStep]:
    """Give a step for each sequence of the batch that is not padding."""
    for sequence, (start, end) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
        if start < end:
            yield StateStep(
                cache,
                source=batch.page_tables[int(batch.state_sources[sequence]) :],
                target=batch.page_tables[int(batch.state_targets[sequence]) :],
                rows=slice(start, end),
                chunk_start=int(batch.positions[start]),
                state_start=int(batch.state_starts[sequence]),
                state_end=int(batch.state_ends[sequence]),
            )
