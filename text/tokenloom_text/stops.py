"""Finds stop strings in text that arrives in pieces. The result does not depend on where the pieces are cut."""

from collections.abc import Sequence
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from tokenloom_proto.errors import InvalidRequest
from tokenloom_text.detokenizer import Detokenizer

MAX_STOP_CHARACTERS = 1000


def check_strings(texts: Sequence[str], limit: int, field: str) -> None:
    if len(texts) > limit:
        raise InvalidRequest(f"may have {limit} strings, got {len(texts)}", field)
    if not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in texts):
        raise InvalidRequest(f"strings must have 1 to {MAX_STOP_CHARACTERS} characters", field)


class StopMatcher:
    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._tail = ""  # may yet turn out to start a stop string

    def add(self, piece: str, may_stop: bool = True) -> str:
        """The text that can be sent now. Of several stops, the one that ends first wins, and then the longest."""
        if not self._stops:
            return piece
        text, old = self._tail + piece, len(self._tail)
        starts = {stop: text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops if may_stop}
        if found := [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]:
            end, start, self.matched = min(found)
            self._tail = ""
            return text[old:end] if self._keep_stop else text[:start]
        safe = min(first_possible_start(text, stop) for stop in self._stops)
        self._tail = text[safe:]
        return piece if self._keep_stop else text[:safe]

    def flush(self) -> str:
        return "" if self._keep_stop else self._tail


class StopPatterns:
    """Regular expressions, run by Rust's engine: its time is linear, so no pattern can stall the router."""

    TAIL_CHARACTERS = 1024  # a match must lie within the text's last so many

    def __init__(self, patterns: Sequence[str]) -> None:
        self.compiled = {pattern: _compile(pattern) for pattern in patterns}

    def search(self, tail: str) -> str | None:
        return next((pattern for pattern, regex in self.compiled.items() if regex.isinstance_python(tail)), None)


NO_PATTERNS = StopPatterns(())


class StoppedText:
    """A sequence's text, token by token, up to its first stop."""

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], keep_stop: bool, patterns: StopPatterns = NO_PATTERNS
    ) -> None:
        self.matched: str | None = None  # the stop string or pattern
        self._detokenizer, self._keep_stop = detokenizer, keep_stop
        self._matcher, self._patterns, self._tail = StopMatcher(stops, keep_stop), patterns, ""
        # A special token is usually left out of the text, so a stop string that names one would never be found there.
        ids = {detokenizer.tokenizer.token_id(stop): stop for stop in stops}
        self._special_stops = {id_: stop for id_, stop in ids.items() if id_ in detokenizer.tokenizer.special_ids}

    def add(self, id_: int | None, is_stop_token: bool, is_last: bool, may_stop: bool) -> tuple[str, str]:
        """The token's own text, and the text that can be sent now."""
        piece = self._detokenizer.add(id_) if id_ is not None and (self._keep_stop or not is_stop_token) else ""
        if is_last:
            piece += self._detokenizer.flush()
        text = self._matcher.add(piece, may_stop)
        if self._matcher.matched:
            self.matched = self._matcher.matched
        elif id_ in self._special_stops and may_stop and not is_stop_token:
            self.matched = self._special_stops[id_]
        elif self._patterns.compiled and piece:
            self._tail = (self._tail + piece)[-self._patterns.TAIL_CHARACTERS :]
            self.matched = self._patterns.search(self._tail) if may_stop else None
        return piece, text + self._matcher.flush() if is_last or self.matched else text


@lru_cache(maxsize=64)
def _compile(pattern: str) -> SchemaValidator:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError as error:
        raise InvalidRequest(f"cannot be used: {str(error).splitlines()[-1].strip()}", "stop_regex") from None


def first_possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
