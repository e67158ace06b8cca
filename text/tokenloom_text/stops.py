"""Finds stop strings in text that arrives in pieces. The result does not depend on where the pieces are cut."""

import bisect
from collections.abc import Sequence

from tokenloom_proto.errors import InvalidRequest
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.stop_patterns import NO_PATTERNS, TAIL_CHARACTERS, StopPatterns

MAX_STOP_CHARACTERS = 1000


def check_strings(texts: Sequence[str], limit: int, field: str) -> None:
    if len(texts) > limit:
        raise InvalidRequest(f"may have {limit} strings, got {len(texts)}", field)
    if not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in texts):
        raise InvalidRequest(f"strings must have 1 to {MAX_STOP_CHARACTERS} characters", field)


class StopMatcher:
    """Passes one sequence's text on up to its first stop string.

    Text that may yet turn out to start a stop string is held back, unless the stop is to be kept in the text.
    """

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.matched: str | None = None
        self._stops = tuple(sorted(stops))
        self._first_characters = {stop[0] for stop in stops}
        self._keep_stop = keep_stop
        self._tail = ""  # may yet turn out to start a stop string

    def add(self, piece: str, may_stop: bool = True) -> str:
        """Give the text that can be sent now. Of several stops, the one that ends first wins, and then the longest."""
        if not self._stops:
            return piece
        text = self._tail + piece
        if may_stop:
            piece_start = len(self._tail)
            for end in range(piece_start + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    self.matched = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                    self._tail = ""
                    return text[piece_start:end] if self._keep_stop else text[: end - len(self.matched)]
        safe = self._first_possible_start(text)
        self._tail = text[safe:]
        return piece if self._keep_stop else text[:safe]

    def flush(self) -> str:
        return "" if self._keep_stop else self._tail

    def _first_possible_start(self, text: str) -> int:
        """Find the first index from which the rest of the text begins a stop string.

        Each index is passed over only once in a sequence's life, and for all the stops together.
        """
        for start, character in enumerate(text):
            if character in self._first_characters:
                rest = text[start:]
                following = bisect.bisect_right(self._stops, rest)  # if any stop extends `rest`, this one does
                if following < len(self._stops) and self._stops[following].startswith(rest):
                    return start
        return len(text)


class StoppedText:
    """Turns one sequence's tokens into text, up to its first stop string or pattern, which `matched` then holds."""

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], keep_stop: bool, patterns: StopPatterns = NO_PATTERNS
    ) -> None:
        self.matched: str | None = None  # the stop string or pattern
        self._detokenizer = detokenizer
        self._keep_stop = keep_stop
        self._matcher = StopMatcher(stops, keep_stop)
        self._patterns = patterns
        self._tail = ""  # the end of the text, which the patterns are matched against
        # A special token is usually left out of the text, so a stop string that names one would never be found there.
        ids = {detokenizer.tokenizer.token_id(stop): stop for stop in stops}
        self._special_stops = {id_: stop for id_, stop in ids.items() if id_ in detokenizer.tokenizer.special_ids}

    def add(self, id_: int | None, is_stop_token: bool, is_last: bool, may_stop: bool) -> tuple[str, str]:
        """Give the token's own text, and the text that can be sent now. `id_` is None at an end without a token."""
        piece = ""
        if id_ is not None and (self._keep_stop or not is_stop_token):
            piece = self._detokenizer.add(id_)
        if is_last:
            piece += self._detokenizer.flush()
        text = self._matcher.add(piece, may_stop)
        if self._matcher.matched:
            self.matched = self._matcher.matched
        elif id_ in self._special_stops and may_stop and not is_stop_token:
            self.matched = self._special_stops[id_]
        elif self._patterns.patterns and piece:
            self._tail = (self._tail + piece)[-TAIL_CHARACTERS:]
            self.matched = self._patterns.search(self._tail) if may_stop else None
        if is_last or self.matched:
            text += self._matcher.flush()
        return piece, text


def first_possible_start(text: str, stop: str) -> int:
    """Find the first index from which the rest of the text begins `stop`, or else give the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
