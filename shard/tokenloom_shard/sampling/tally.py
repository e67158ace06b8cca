"""Counts of a sequence's tokens, for the penalties on repetition."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class TokenCounts(NamedTuple):
    ids: "array[int]"  # each occurs once
    counts: "array[float]"


class Tally:
    """Counts how often each token has come. It reads only the new tokens as a sequence grows."""

    def __init__(self, initial: Iterable[int], num_read: int) -> None:
        counts = Counter(initial)
        self._num_read = num_read
        self._counts = TokenCounts(array("i", counts), array("d", counts.values()))
        self._index_of = dict(zip(counts, itertools.count()))

    def count(self, tokens: "array[int]", drafts: "array[int]") -> TokenCounts:
        """Give a copy of the counts over the sequence's tokens and these drafts. The drafts are not remembered."""
        self._add(tokens[self._num_read :], self._counts, self._index_of)
        self._num_read = len(tokens)
        copy = TokenCounts(self._counts.ids[:], self._counts.counts[:])
        self._add(drafts, copy, {})
        return copy

    def _add(self, tokens: Iterable[int], to: TokenCounts, new_indices: dict[int, int]) -> None:
        """Count the tokens into `to`. Those that have not come before get their index in `new_indices`."""
        for token in tokens:
            index = self._index_of.get(token)
            if index is None:
                index = new_indices.setdefault(token, len(to.ids))
            if index == len(to.ids):
                to.ids.append(token)
                to.counts.append(0)
            to.counts[index] += 1
