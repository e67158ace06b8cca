"""Finds stop strings in text that arrives in pieces. The result does not depend on where the pieces are cut."""

from collections.abc import Sequence
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from tokenloom_proto.errors import InvalidRequest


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
