"""The order in which sequences get a step's tokens and the cache's pages."""

import bisect
import itertools
from operator import attrgetter
from typing import NamedTuple

from tokenloom_shard.scheduler.sequence import Order, Sequence

PATIENCE_STEPS = 512  # how long a sequence may be passed over for newer ones, and the pause between two boosts
SEARCH_EVERY_STEPS = 64  # how often to look for a starved sequence
BOOST_TOKENS = 128  # that a boosted sequence draws ahead of all others
BOOSTED_LEVEL = -(2**64)  # ahead of every priority

_order_of = attrgetter("order")


class Boost(NamedTuple):
    sequence: Sequence
    until_length: int


class RunOrder:
    """Keeps the sequences sorted by priority, and then by age.

    So that priorities starve nobody, the oldest sequence that has long been passed over is boosted: it goes first for a
    while. At most one is boosted at a time.
    """

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self._arrivals = itertools.count()
        self._boost: Boost | None = None
        self._next_search = PATIENCE_STEPS  # the step at which to look for a starved sequence

    def add(self, sequence: Sequence) -> None:
        sequence.order = Order(-sequence.spec.priority, next(self._arrivals))
        bisect.insort(self.sequences, sequence, key=_order_of)

    def remove(self, sequence: Sequence, step: int) -> None:
        if self._boost and self._boost.sequence is sequence:
            self._end_boost(sequence, step)
        del self.sequences[bisect.bisect_left(self.sequences, sequence.order, key=_order_of)]

    def update_boost(self, step: int) -> None:
        """End the boost if it has been used up, or start one if it is time and somebody starves."""
        if self._boost:
            sequence, until_length = self._boost
            if len(sequence.transcript.tokens) >= until_length or not sequence.num_wanted:
                self._end_boost(sequence, step)
        elif step >= self._next_search:
            self._next_search = step + SEARCH_EVERY_STEPS
            if starved := self._oldest_starved(step):
                self._boost = Boost(starved, len(starved.transcript.tokens) + BOOST_TOKENS)
                self._move(starved, BOOSTED_LEVEL)

    def _oldest_starved(self, step: int) -> Sequence | None:
        starved = []
        newest_ahead = -1
        for sequence in self.sequences:
            is_behind_newer = newest_ahead > sequence.order.arrival
            if is_behind_newer and step - sequence.served_at >= PATIENCE_STEPS and sequence.num_wanted:
                starved.append(sequence)
            newest_ahead = max(newest_ahead, sequence.order.arrival)
        return min(starved, key=attrgetter("order.arrival"), default=None)

    def _end_boost(self, sequence: Sequence, step: int) -> None:
        self._boost = None
        self._next_search = step + PATIENCE_STEPS
        self._move(sequence, -sequence.spec.priority)

    def _move(self, sequence: Sequence, level: int) -> None:
        sequence.order = Order(level, sequence.order.arrival)
        self.sequences.sort(key=_order_of)
