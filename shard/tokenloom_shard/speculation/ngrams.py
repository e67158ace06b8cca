"""Drafts what followed when a sequence's last tokens came before."""

import itertools
from array import array

from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.speculation.speculator import Drafter

SIZES = (4, 2)  # of the n-grams that are looked up, longest first
# At first, the chance that a match goes on, by its length so far. The last is for all longer ones too.
CHANCES = (0, 0, 0.25, 0.4, 0.55, 0.65, 0.7, 0.75, 0.9)
LONGEST = len(CHANCES) - 1
LEARNING_RATE = 0.07


class Echo:
    """Where a sequence repeats itself. It guesses every token, drafted or not, and so learns for free how it fares."""

    def __init__(self) -> None:
        self.source = 0  # the position of the token that should come next
        self.length = 0  # of the match before it; 0: there is none
        self.chances = list(CHANCES)
        self._num_read = 0
        self._followers: dict[tuple[int, ...], int] = {}  # the position after each n-gram's latest occurrence

    def read(self, tokens: "array[int]") -> None:
        """Takes a fixed time for each new token."""
        position = self._num_read
        while self.length and position < len(tokens):
            is_hit = tokens[position] == tokens[self.source]
            self.chances[self.length] += LEARNING_RATE * (is_hit - self.chances[self.length])
            self.length = min(self.length + 1, LONGEST) if is_hit else 0
            self.source, position = self.source + 1, position + 1
        for size in SIZES:
            first = max(0, self._num_read - size)
            ngrams = zip(*[tokens[first + i : -1] for i in range(size)], strict=False)
            self._followers.update(zip(ngrams, itertools.count(first + size)))
            if self.length < size <= len(tokens) and (source := self._followers.get(tuple(tokens[-size:]))):
                self.source, self.length = source, size
        self._num_read = len(tokens)


class NgramDrafter(Drafter):
    def num_likely(self, sequence: Sequence, most: int, least_chance: float) -> int:
        echo = sequence.drafting = sequence.drafting or Echo()
        echo.read(sequence.tokens)
        chance = 1.0
        for count in range(most):
            chance *= echo.chances[min(echo.length + count, LONGEST)]
            if chance < least_chance:
                return count
        return most

    def draft(self, counts: dict[Sequence, int]) -> "list[array[int]]":
        # A source near the end is a loop, and goes round again.
        return [(s.tokens[s.drafting.source : s.drafting.source + n] * n)[:n] for s, n in counts.items()]
