"""Reads pairs between tags, whose strings have no quotes. So the tool's schema must say what is a string."""

import json
from typing import Any

from tokenloom_router.arguments.literals import WORD, escaped, read_literal
from tokenloom_router.arguments.stream import Reading, Sink, Stream
from tokenloom_text import notations
from tokenloom_text.shapes import Shape, Shapes

MAX_STEPS = 20_000  # in taking the schema apart, which happens on the event loop
MAX_WORD = 100  # characters of a value that may be a number, where it may also be a string
_BRACKETS = {"array": "[", "object": "{"}
_UNKNOWN = object()  # stands for a value that was passed on without being kept


class TaggedReading:
    """Reads one call's pairs, and owns the shapes that its arguments can still have."""

    def __init__(self, stream: Stream, sink: Sink, notation: notations.Tagged, schema: dict[str, Any]) -> None:
        self._stream = stream
        self._sink = sink
        self._notation = notation
        self._shapes = Shapes(schema, MAX_STEPS, is_lenient=True)
        self._candidates = [shape for shape in self._shapes.of([schema]) if shape.type == "object"]

    def read(self) -> Reading[None]:
        stream, notation = self._stream, self._notation
        self._sink("{")
        separator = ""
        while True:
            yield from stream.skip_whitespace()
            if not (yield from stream.take(notation.before_key)):
                break
            key = yield from stream.read_until(notation.key_end)
            self._sink(f'{separator}"{escaped(key)}": ')
            separator = ", "
            yield from self._read_value(key)
        self._sink("}")

    def _read_value(self, key: str) -> Reading[None]:
        """Reads from the end of a key to the end of its pair."""
        stream, notation = self._stream, self._notation
        _, has_label, after_label = notation.after_key.partition(notations.TYPE)
        label = (yield from stream.read_until(after_label)) if has_label else None
        if notation.before_value:
            yield from stream.read_until(notation.before_value)
        if label is not None:
            is_string = label == dict(notation.labels).get("string")
            yield from self._read_string([]) if is_string else self._read_other()
            return

        by_candidate = {one: self._shapes.of(self._shapes.property(one, key)) for one in self._candidates}
        shapes = [shape for allowed in by_candidate.values() for shape in allowed] or self._shapes.of([])
        others = [shape for shape in shapes if shape.type != "string"]
        if len(others) == len(shapes):
            value = yield from self._read_other()
        else:
            value = yield from self._read_string(others)
        if len(self._candidates) > 1:  # what this argument is may decide the types of later ones
            self._candidates = [
                one for one, allowed in by_candidate.items() if allowed and self._may_have(allowed, value)
            ] or self._candidates

    def _may_have(self, shapes: list[Shape], value: object) -> bool:
        return value is _UNKNOWN or self._shapes.admits(shapes, value)

    def _read_other(self) -> Reading[object]:
        """Reads a value that is no string."""
        pieces: list[str] = []

        def add(text: str) -> None:
            pieces.append(text)
            self._sink(text)

        yield from read_literal(self._stream, add)
        yield from self._stream.read_until(self._notation.after_value)
        return _parsed("".join(pieces)) if len(self._candidates) > 1 else _UNKNOWN

    def _read_string(self, others: list[Shape]) -> Reading[object]:
        """Reads a string, unless its whole text spells a value of one of the other shapes."""
        stream, notation = self._stream, self._notation
        end = notation.after_value
        if notation.empty_value and (yield from stream.take(notation.empty_value)):
            self._sink('""')
            return ""
        if notation.has_cdata and (yield from stream.take(notations.CDATA)):
            end = notations.END_CDATA + end
            others = []

        text = _HeldText(self._sink, others)
        yield from stream.pass_on_until(end, text.add)
        if text.is_held and (literal := self._as_other(text.whole(), others)):
            self._sink(literal)
            return _parsed(literal)
        text.release()
        self._sink('"')
        return text.whole()

    def _as_other(self, text: str, shapes: list[Shape]) -> str | None:
        """Returns the JSON of the value that the text spells, if it spells one with one of these shapes."""
        literal = text
        if self._notation.has_python_literals and _parsed(text) is _UNKNOWN:
            pieces: list[str] = []
            stream = Stream(text + " ", is_over=True)
            is_whole = next(read_literal(stream, pieces.append), True) is True
            if not is_whole or stream.unread != " ":
                return None
            literal = "".join(pieces)
        value = _parsed(literal)
        return literal if value is not _UNKNOWN and self._shapes.admits(shapes, value) else None


class _HeldText:
    """Passes a text on as a JSON string, but only once it can be nothing else."""

    def __init__(self, sink: Sink, others: list[Shape]) -> None:
        self.is_held = True
        self._sink = sink
        self._pieces: list[str] = []
        self._beginning = ""
        self._openings = tuple(_BRACKETS[shape.type] for shape in others if shape.type in _BRACKETS)
        if not others:
            self.release()

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        if not self.is_held:
            self._sink(escaped(piece))
            return
        self._beginning = (self._beginning + piece)[: MAX_WORD + 1]
        may_be_word = len(self._beginning) <= MAX_WORD and WORD.fullmatch(self._beginning)
        if not may_be_word and not self._beginning.startswith(self._openings):
            self.release()

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            self._sink('"' + escaped(self.whole()))

    def whole(self) -> str:
        return "".join(self._pieces)


def _parsed(text: str) -> object:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return _UNKNOWN
