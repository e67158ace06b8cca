"""Turns one call's arguments into the JSON that clients get, as they arrive. Where they are cut makes no difference."""

from typing import Any

from tokenloom_router.arguments.elements import ElementsReading
from tokenloom_router.arguments.literals import copy_json_object, read_literal
from tokenloom_router.arguments.stream import Reading, Stream
from tokenloom_router.arguments.tagged import TaggedReading
from tokenloom_text import notations


class Reader:
    """Reads the arguments of one call. A grammar keeps them to their notation, so it need not be lenient."""

    def __init__(self, notation: notations.Notation, schema: dict[str, Any]) -> None:
        self.rest: str | None = None  # once the arguments have ended: the text that came after them
        self._stream = Stream()
        self._pieces: list[str] = []
        self._reading = _start_reading(self._stream, self._pieces, notation, schema)

    def add(self, text: str, is_last: bool = False) -> str:
        """Takes the reply's next text, and returns the JSON that can now be passed on."""
        self._stream.add(text, is_last)
        try:
            next(self._reading)
        except StopIteration:
            self.rest = self._stream.unread
        written = "".join(self._pieces)
        self._pieces.clear()
        return written


def _start_reading(
    stream: Stream, pieces: list[str], notation: notations.Notation, schema: dict[str, Any]
) -> Reading[None]:
    match notation:
        case notations.Json():
            return copy_json_object(stream, pieces.append)
        case notations.Tagged():
            return TaggedReading(stream, pieces.append, notation, schema).read()
        case notations.Elements():
            return ElementsReading(stream, pieces.append, notation, schema).read()
        case notations.Delimited():
            return read_literal(stream, pieces.append, notation.delimiter)
    return read_literal(stream, pieces.append)
