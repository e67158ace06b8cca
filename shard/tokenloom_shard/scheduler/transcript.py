"""What a model reads of a sequence: its tokens, and how its prompt differs from plain text."""

import bisect
import math
from array import array
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class EmbeddingSpan(NamedTuple):
    """Rows, such as an image's, that stand in for the embeddings of a run of placeholder tokens."""

    start: int
    rows: NDArray[np.float32]

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


@dataclass(frozen=True, eq=False)
class PromptLayout:
    """How a model takes one prompt. The model makes it (`model/layouts.py`), and it never changes."""

    num_prompt: int
    embeddings: tuple[EmbeddingSpan, ...] = ()
    # Runs of tokens that all see each other, so that each run must be computed in one step. They are in order.
    bidirectional_spans: tuple[range, ...] = ()
    # [4, num_prompt + 1]: position ids, height ids, width ids and the last visible position, as in `Batch`.
    # Later tokens count on from the last column. None means that all four equal the position.
    coordinates: NDArray[np.int32] | None = None
    # LongRoPE: a sequence longer than this takes other rotary frequencies, for all its tokens.
    long_after: float = math.inf
    decoder_start: tuple[int, ...] = ()  # what an encoder-decoder's answer follows, in place of the prompt
    most_new_tokens: int | None = None  # if the model has room for fewer than the context suggests

    def last_cut(self, end: int) -> int:
        """Give the last position, at `end` or before, that does not lie inside a bidirectional span."""
        spans = self.bidirectional_spans
        num_begun = bisect.bisect_left(spans, end, key=attrgetter("start"))
        if num_begun and end < spans[num_begun - 1].stop:
            return spans[num_begun - 1].start
        return end

    def embeddings_within(self, start: int, end: int) -> tuple[EmbeddingSpan, ...]:
        """Give the spans that stand in for any of these tokens."""
        first = bisect.bisect_right(self.embeddings, start, key=attrgetter("end"))
        last = bisect.bisect_left(self.embeddings, end, key=attrgetter("start"))
        return self.embeddings[first:last]


@dataclass(frozen=True, eq=False)
class Transcript:
    """A sequence's prompt and reply so far. Only the scheduler appends to it.

    Steps name a sequence by its transcript. So the sampler and the pooler keep their state in weak dictionaries under
    it, and that state lasts exactly as long as the sequence or a step that is under way.
    """

    tokens: "array[int]"
    layout: PromptLayout

    @property
    def is_long(self) -> bool:
        return len(self.tokens) > self.layout.long_after

    def coordinates(self, start: int, end: int) -> NDArray[np.int32]:
        """Give the columns of the layout's coordinates for these tokens, which may lie past the prompt."""
        layout = self.layout
        assert layout.coordinates is not None
        positions = np.arange(start, end, dtype=np.int32)
        columns: NDArray[np.int32] = layout.coordinates[:, positions.clip(max=layout.num_prompt)]
        columns += (positions - layout.num_prompt).clip(min=0)
        if self.is_long:
            columns[:3] += int(layout.long_after)  # the rotary table has the long frequencies from that row on
        return columns
