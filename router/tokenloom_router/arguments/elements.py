"""Reads arguments that are elements within elements."""

import json
from typing import Any

from tokenloom_router.arguments.literals import escaped
from tokenloom_router.arguments.stream import Reading, Sink, Stream
from tokenloom_router.arguments.unquoted import MAX_STEPS, UNKNOWN, Candidates, StringOrOther, parsed
from tokenloom_text import notations
from tokenloom_text.shapes import Shape, Shapes

_EMPTY_VALUES: tuple[object, ...] = ("", [], {}, None)  # an empty element is the first of these that fits


class _Parent:
    """An element that is open, and holds others. The name of the first shows whether it is an array."""

    def __init__(self, shapes: Shapes, possible: list[Shape]) -> None:
        self.arrays = [shape for shape in possible if shape.type == "array"]
        self.objects = Candidates(shapes, possible)
        self.is_array = False
        self.num_children = 0


class ElementsReading:
    """Reads one call's elements, and passes them on as JSON."""

    def __init__(self, stream: Stream, sink: Sink, notation: notations.Elements, schema: dict[str, Any]) -> None:
        self._stream = stream
        self._sink = sink
        self._notation = notation
        self._shapes = Shapes(schema, MAX_STEPS, is_lenient=True)
        objects = [shape for shape in self._shapes.of([schema]) if shape.type == "object"]
        self._parents = [_Parent(self._shapes, objects)]  # a list, since a model may nest deeper than Python recurses

    def read(self) -> Reading[None]:
        stream = self._stream
        while True:
            yield from stream.skip_whitespace()
            if (yield from self._take_opening()):
                yield from self._read_children()
                continue
            parent = self._parents.pop()
            if not parent.num_children:
                self._sink("{")
            self._sink("]" if parent.is_array else "}")
            if not self._parents:
                return
            yield from stream.read_until(self._notation.closing)
            yield from stream.read_until(">")

    def _take_opening(self) -> Reading[bool]:
        if (yield from self._stream.is_next(self._notation.closing)):
            return False
        return (yield from self._stream.take(self._notation.opening))

    def _read_children(self) -> Reading[None]:
        """Reads from an element's name to the end of the first element, in it or itself, that holds no other."""
        while True:
            name = yield from self._stream.read_until(">")
            possible = self._begin_child(name)
            if not (yield from self._take_opening()):
                break
            self._parents.append(_Parent(self._shapes, possible))
        value = yield from self._read_text(possible)
        self._parents[-1].objects.narrow(name, value)
        yield from self._stream.read_until(">")

    def _begin_child(self, name: str) -> list[Shape]:
        """Passes on what comes before the child's value, and returns the shapes that the value may have."""
        parent = self._parents[-1]
        index = parent.num_children
        parent.num_children += 1
        if index == 0:
            parent.is_array = name == self._notation.item and bool(parent.arrays)
            self._sink("[" if parent.is_array else "{")
        else:
            self._sink(", ")
        if parent.is_array:
            return [shape for array in parent.arrays for shape in self._shapes.of(array.item(index))]
        self._sink(f'"{escaped(name)}": ')
        return parent.objects.of_value(name)

    def _read_text(self, possible: list[Shape]) -> Reading[object]:
        stream, closing = self._stream, self._notation.closing
        if (yield from stream.take(closing)):
            value = next((one for one in _EMPTY_VALUES if self._shapes.admits(possible, one)), "")
            self._sink(json.dumps(value))
            return value
        if any(shape.type == "string" for shape in possible):
            others = [shape for shape in possible if shape.type not in ("string", "array", "object")]
            return (yield from StringOrOther(self._sink, self._shapes, others).read(stream, closing))
        text = yield from stream.read_until(closing)
        value = parsed(text)
        self._sink(f'"{escaped(text)}"' if value is UNKNOWN else text)
        return value
