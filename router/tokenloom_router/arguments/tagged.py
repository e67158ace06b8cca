"""Reads arguments that are pairs of a key and a value between tags."""

from typing import Any

from tokenloom_router.arguments.literals import escaped, read_literal
from tokenloom_router.arguments.stream import Reading, Sink, Stream
from tokenloom_router.arguments.unquoted import MAX_STEPS, Candidates, StringOrOther, parsed
from tokenloom_text import notations
from tokenloom_text.shapes import Shape, Shapes


class TaggedReading:
    """Reads one call's pairs, and passes them on as JSON."""

    def __init__(self, stream: Stream, sink: Sink, notation: notations.Tagged, schema: dict[str, Any]) -> None:
        self._stream = stream
        self._sink = sink
        self._notation = notation
        self._shapes = Shapes(schema, MAX_STEPS, is_lenient=True)
        self._candidates = Candidates(self._shapes, self._shapes.of([schema]))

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
            value = yield from self._read_value(key)
            self._candidates.narrow(key, value)
        self._sink("}")

    def _read_value(self, key: str) -> Reading[object]:
        """Reads from the end of a key to the end of its pair."""
        stream, notation = self._stream, self._notation
        _, has_label, after_label = notation.after_key.partition(notations.TYPE)
        if has_label:
            label = yield from stream.read_until(after_label)
            may_be_string = label == dict(notation.labels).get("string")
            others = []
        else:
            shapes = self._candidates.of_value(key)
            others = [shape for shape in shapes if shape.type != "string"]
            may_be_string = len(others) < len(shapes)
        if notation.before_value:
            yield from stream.read_until(notation.before_value)
        return (yield from self._read_string(others) if may_be_string else self._read_other())

    def _read_other(self) -> Reading[object]:
        pieces: list[str] = []

        def add(text: str) -> None:
            pieces.append(text)
            self._sink(text)

        yield from read_literal(self._stream, add)
        yield from self._stream.read_until(self._notation.after_value)
        return parsed("".join(pieces))

    def _read_string(self, others: list[Shape]) -> Reading[object]:
        stream, notation = self._stream, self._notation
        end = notation.after_value
        if notation.empty_value and (yield from stream.take(notation.empty_value)):
            self._sink('""')
            return ""
        if notation.has_cdata and (yield from stream.take(notations.CDATA)):
            end = notations.END_CDATA + end
            others = []
        value = StringOrOther(self._sink, self._shapes, others, notation.has_python_literals)
        return (yield from value.read(stream, end))
