"""Tokenizes a long text in windows, since the library needs about 400 bytes for each byte that it is given at once.

A window's tokens may be wrong near its two ends. So windows overlap, and one takes over from another only at a seam:
a stretch well inside both, on whose tokens and words they agree. A window that has no seam grows until it has one.
"""

import bisect
from collections.abc import Callable, Iterator

import tokenizers

WINDOW_CHARACTERS = 2**16
MARGIN_CHARACTERS = 512  # the length of a seam, and its least distance from a window's end


class Window:
    """The tokens of a part of a text. Those from `first` up to `stop` are also the whole text's."""

    def __init__(self, encoding: tokenizers.Encoding, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self.first = 0
        self.stop = len(encoding)
        self._encoding = encoding

    def ids(self) -> list[int]:
        ids: list[int] = self._encoding.ids
        return ids[self.first : self.stop]

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Give each token's id, and where in the whole text it starts and ends."""
        for index, id_ in enumerate(self.ids(), self.first):  # `offsets` would keep the GIL while it makes every pair
            yield id_, *self.span(index)

    def span(self, index: int) -> tuple[int, int]:
        start, end = self._encoding.token_to_chars(index) or (0, 0)
        return self.start + start, self.start + end

    def starts_word(self, index: int) -> bool:
        return index == 0 or self._encoding.token_to_word(index) != self._encoding.token_to_word(index - 1)

    def starting_within(self, start: int, end: int) -> range:
        """Give the indices of the tokens that start in this part of the whole text."""
        indices = range(len(self._encoding))

        def start_of(index: int) -> int:
            return self.span(index)[0]

        first = bisect.bisect_left(indices, start, key=start_of)
        stop = bisect.bisect_left(indices, end, key=start_of)
        return range(first, stop)

    def outline(self, indices: range) -> list[tuple[int, tuple[int, int], bool]]:
        """Give all that two windows must agree on for these tokens: their ids, their spans, and which start a word."""
        ids = self._encoding.ids
        return [(ids[index], self.span(index), self.starts_word(index)) for index in indices]


def windows(text: str, encode: Callable[[str], tokenizers.Encoding], may_cut_words: bool) -> Iterator[Window]:
    """Give windows whose tokens, one after another, are the text's.

    Only byte-pair encoding `may_cut_words`: its tokens are right whenever each two neighbours are.
    """

    def window(start: int, length: int) -> Window:
        part = text[start : start + length]
        return Window(encode(part), start, start + len(part))

    current = window(0, WINDOW_CHARACTERS)
    while current.end < len(text):
        seam = (current.end - 2 * MARGIN_CHARACTERS, current.end - MARGIN_CHARACTERS)
        following = window(_next_start(current), WINDOW_CHARACTERS)
        is_blank = text[slice(*seam)].isspace()  # how blanks are split into words can depend on the last of them
        if not is_blank and _join(current, following, seam, may_cut_words):
            yield current
            current = following
        else:
            first = current.first
            current = window(current.start, 4 * (current.end - current.start))
            current.first = first
    yield current


def _next_start(current: Window) -> int:
    """Start the next window at a word or else a token, so that it groups a run of digits or letters in the same way."""
    latest = current.end - 3 * MARGIN_CHARACTERS
    indices = current.starting_within(latest - MARGIN_CHARACTERS, latest)
    if not indices:
        return latest
    first_word = next(filter(current.starts_word, indices), indices[0])
    start, _ = current.span(first_word)
    return start


def _join(current: Window, following: Window, seam: tuple[int, int], may_cut_words: bool) -> bool:
    """Let `following` take over within the seam, and tell whether it could."""
    ours = current.starting_within(*seam)
    theirs = following.starting_within(*seam)
    if current.outline(ours) != following.outline(theirs):
        return False
    for our_index, their_index in zip(ours, theirs, strict=True):
        if may_cut_words or current.starts_word(our_index):
            current.stop = our_index
            following.first = their_index
            return True
    return False
