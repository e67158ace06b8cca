"""Drafts what followed when a sequence's last tokens came before."""

import itertools
from array import array
from collections import defaultdict

from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.speculation.drafts import Drafts
from tokenloom_shard.speculation.speculator import Drafter

SIZES = (4, 2)  # of the n-grams that are looked up, longest first
# At first, the chance that a match goes on, by its length so far. The last is for all longer ones too.
CHANCES = (0, 0, 0.25, 0.4, 0.55, 0.65, 0.7, 0.75, 0.9)
LONGEST = len(CHANCES) - 1
LEARNING_RATE = 0.07


class NgramMatch:
    """Finds where one sequence repeats itself.

    It guesses every token, drafted or not, and so learns for free how often a match of each length goes on.
    """

    def __init__(self) -> None:
        self.source = 0  # the position of the token that should come next
        self.length = 0  # of the match before it, or 0 if there is none
        self.chances = list(CHANCES)
        self._num_read = 0
        self._followers: dict[tuple[int, ...], int] = {}  # the position after each n-gram's latest occurrence

    def read(self, tokens: "array[int]") -> None:
        """Catch up with the sequence, in a fixed time for each new token."""
        self._follow_match(tokens)
        for size in SIZES:
            self._index_ngrams(tokens, size)
            if self.length < size <= len(tokens):
                source = self._followers.get(tuple(tokens[-size:]))
                if source:
                    self.source = source
                    self.length = size
        self._num_read = len(tokens)

    def _follow_match(self, tokens: "array[int]") -> None:
        for position in range(self._num_read, len(tokens)):
            if not self.length:
                return
            is_hit = tokens[position] == tokens[self.source]
            self.chances[self.length] += LEARNING_RATE * (float(is_hit) - self.chances[self.length])
            self.length = min(self.length + 1, LONGEST) if is_hit else 0
            self.source += 1

    def _index_ngrams(self, tokens: "array[int]", size: int) -> None:
        """Note the new n-grams, but for the very last, which nothing follows yet."""
        first = max(0, self._num_read - size)
        ngrams = zip(*[tokens[first + offset : -1] for offset in range(size)], strict=False)
        self._followers.update(zip(ngrams, itertools.count(first + size)))


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._matches: defaultdict[Sequence, NgramMatch] = defaultdict(NgramMatch)

    def num_likely(self, sequence: Sequence, most: int, least_chance: float) -> int:
        match = self._matches[sequence]
        match.read(sequence.transcript.tokens)
        chance = 1.0
        for count in range(most):
            chance *= match.chances[min(match.length + count, LONGEST)]
            if chance < least_chance:
                return count
        return most

    def draft(self, wanted: dict[Sequence, Drafts]) -> None:
        for sequence, drafts in wanted.items():
            source = self._matches[sequence].source
            followers = sequence.transcript.tokens[source : source + drafts.room]
            drafts.follow(itertools.cycle(followers))  # a source near the end is a loop, and goes round again

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)
