"""Reads values that have no quotes, so that only the tool's schema can say which of them are strings."""

import json

from tokenloom_router.arguments.literals import WORD, escaped, read_literal
from tokenloom_router.arguments.stream import Reading, Sink, Stream
from tokenloom_text.notations import BRACKETS
from tokenloom_text.shapes import Shape, Shapes

MAX_STEPS = 20_000  # in taking a schema apart, which happens on the event loop
MAX_WORD = 100  # characters of a value that may be a number, where it may also be a string
UNKNOWN = object()  # stands for a value that was passed on without being kept


class Candidates:
    """Owns the shapes that an object can still have. One member, such as a `kind`, may decide the types of others."""

    def __init__(self, shapes: Shapes, possible: list[Shape]) -> None:
        self._shapes = shapes
        self._objects = [shape for shape in possible if shape.type == "object"]

    def of_value(self, key: str) -> list[Shape]:
        """Returns the shapes that this key's value may have."""
        return [shape for one in self._objects for shape in self._within(one, key)] or self._shapes.of([])

    def narrow(self, key: str, value: object) -> None:
        def fits(allowed: list[Shape]) -> bool:
            return bool(allowed) if value is UNKNOWN else self._shapes.admits(allowed, value)

        if len(self._objects) > 1:
            self._objects = [one for one in self._objects if fits(self._within(one, key))] or self._objects

    def _within(self, shape: Shape, key: str) -> list[Shape]:
        return self._shapes.of(self._shapes.property(shape, key))


class StringOrOther:
    """Passes a text on as a string, unless all of it spells a value of one of the other shapes.

    The text is held back for as long as it may.
    """

    def __init__(self, sink: Sink, shapes: Shapes, others: list[Shape], has_python_literals: bool = False) -> None:
        self._sink = sink
        self._shapes = shapes
        self._others = others
        self._has_python_literals = has_python_literals
        self._openings = tuple(BRACKETS[shape.type] for shape in others if shape.type in BRACKETS)
        self._pieces: list[str] = []
        self._beginning = ""
        self._is_held = True

    def read(self, stream: Stream, end: str) -> Reading[object]:
        """Reads up to the end and past it, and returns the value."""
        yield from stream.pass_on_until(end, self._add)
        text = "".join(self._pieces)
        if self._is_held and (literal := self._as_other(text)):
            self._sink(literal)
            return parsed(literal)
        self._release()
        self._sink('"')
        return text

    def _add(self, piece: str) -> None:
        self._pieces.append(piece)
        if not self._is_held:
            self._sink(escaped(piece))
            return
        self._beginning = (self._beginning + piece)[: MAX_WORD + 1]
        may_be_word = self._others and len(self._beginning) <= MAX_WORD and WORD.fullmatch(self._beginning)
        if not may_be_word and not self._beginning.startswith(self._openings):
            self._release()

    def _release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._sink('"' + escaped("".join(self._pieces)))

    def _as_other(self, text: str) -> str | None:
        """Returns the JSON of the value that the text spells, if that has one of the other shapes."""
        literal = text
        value = parsed(text)
        if value is UNKNOWN and self._has_python_literals:
            literal = _as_json(text)
            value = parsed(literal)
            if "".join(repr(value).split()) != "".join(text.split()):  # code such as {a: 1} is not what Python prints
                return None
        return literal if value is not UNKNOWN and self._shapes.admits(self._others, value) else None


def parsed(text: str) -> object:
    """Returns the value of a JSON text, or else UNKNOWN."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return UNKNOWN


def _as_json(text: str) -> str:
    """Returns as much JSON as can be made of the literal that begins the text."""
    pieces: list[str] = []
    next(read_literal(Stream(f"{text} ", is_over=True), pieces.append), None)
    return "".join(pieces)
