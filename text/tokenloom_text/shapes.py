"""Takes a JSON schema apart into the shapes that a value may have, each of one type.

The grammar of a call's arguments and their reader both learn from here which types a value may have.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from tokenloom_text import schema_keywords as keywords
from tokenloom_text.schema_keywords import Schema
from tokenloom_text.stop_patterns import MAX_PATTERN_SIZE, pattern_size

Schemas = Sequence[object]  # all of which a value must fit; none at all allows any value

MAX_DEPTH = 60  # of references and combinations within each other, and of a value that is checked
MAX_PARTS = 200  # that hold for one value together
PATTERN_STEPS = 200  # what compiling a pattern counts for


class TooComplex(ValueError):
    """A schema has more combinations, or deeper ones, than its size can justify."""


@dataclass(frozen=True, eq=False)
class Shape:
    """The values of one type that fit all of `parts`. References and combinations in those are already followed."""

    type: str
    parts: tuple[Schema, ...] = ()
    values: tuple[Any, ...] | None = None  # if only these are allowed; they are never arrays or objects

    def keyword(self, name: str, kind: Any) -> list[Any]:
        """Give the keyword's value in each part that has one of this kind."""
        found = [part.get(name) for part in self.parts]
        return [value for value in found if isinstance(value, kind) and not isinstance(value, bool)]

    def bounds(self, noun: str) -> tuple[int, float]:
        """Give the least and the greatest "Length", or number of "Items" or "Properties"."""
        least = max([0, *self.keyword(f"min{noun}", int)])
        return least, min([math.inf, *self.keyword(f"max{noun}", int)])

    @functools.cached_property
    def required(self) -> dict[str, None]:
        return {key: None for keys in self.keyword("required", list) for key in keys if isinstance(key, str)}

    @functools.cached_property
    def keys(self) -> dict[str, None]:
        """The keys that the schema names, in its order."""
        return {key: None for listed in self.keyword("properties", dict) for key in listed} | self.required

    @property
    def key_patterns(self) -> list[str]:
        return list({pattern: None for listed in self.keyword("patternProperties", dict) for pattern in listed})

    def unlisted(self, pattern: str | None) -> Schemas:
        """Give the schemas of a property that is not named, and whose key matches this pattern or none."""
        return [
            keywords.mapping(part, "patternProperties").get(pattern, part.get("additionalProperties"))
            for part in self.parts
        ]

    @property
    def num_prefix_items(self) -> int:
        return max([0, *(len(keywords.items(part)[0]) for part in self.parts)])

    def item(self, index: int) -> Schemas:
        return [prefix[index] if index < len(prefix) else rest for prefix, rest in map(keywords.items, self.parts)]


class Shapes:
    """Finds the shapes within one schema, and owns the budget of steps for that.

    Once it is spent, a lenient one lets every further value be anything, and another raises `TooComplex`.
    """

    def __init__(self, root: Schema, max_steps: int, is_lenient: bool) -> None:
        self._references = keywords.References(root)
        self._steps_left = max_steps
        self._is_lenient = is_lenient
        self._known: dict[tuple[int, ...], tuple[Schemas, list[Shape]]] = {}  # keeps the schemas, and so their ids
        self._shared: dict[tuple[object, ...], Shape] = {}
        self._patterns: dict[str, SchemaValidator | None] = {}

    def of(self, schemas: Schemas) -> list[Shape]:
        """Give the shapes of the values that fit all the schemas. Equal shapes are mostly the same object."""
        identity = tuple(map(id, schemas))
        if identity not in self._known:
            try:
                shapes = [shape for parts in self._alternatives(schemas, ()) for shape in self._by_type(parts)]
            except TooComplex:
                if not self._is_lenient:
                    raise
                shapes = list(self._by_type(()))
            self._known[identity] = (schemas, _merged(shapes))
        return self._known[identity][1]

    def property(self, shape: Shape, key: str) -> Schemas:
        """Give the schemas that an object's value for this key must fit."""
        schemas = []
        for part in shape.parts:
            patterns = keywords.mapping(part, "patternProperties")
            found = [schema for pattern, schema in patterns.items() if self._matches(pattern, key)]
            if key in keywords.mapping(part, "properties"):
                found.append(part["properties"][key])
            schemas += found or [part.get("additionalProperties")]
        return schemas

    def admits(self, shapes: Iterable[Shape], value: Any, depth: int = 0) -> bool:
        """Say whether the value has one of the shapes. A string's `format` is not checked."""
        self._steps_left -= 1
        if depth > MAX_DEPTH or self._steps_left < 0:
            return True
        return any(self._has_shape(value, shape, depth) for shape in shapes)

    def _has_shape(self, value: Any, shape: Shape, depth: int) -> bool:
        if not keywords.has_type(value, shape.type) or (shape.values is not None and value not in shape.values):
            return False
        if shape.type in ("integer", "number"):
            return _is_in_range(value, shape)
        if shape.type in ("boolean", "null"):
            return True
        least, most = shape.bounds({"string": "Length", "array": "Items", "object": "Properties"}[shape.type])
        if not least <= len(value) <= most:
            return False
        if shape.type == "string":
            return all(self._matches(pattern, value) is not False for pattern in shape.keyword("pattern", str))
        if shape.type == "array":
            inner = ((shape.item(index), item) for index, item in enumerate(value))
        elif shape.required.keys() <= value.keys():
            inner = ((self.property(shape, key), item) for key, item in value.items())
        else:
            return False
        return all(self.admits(self.of(schemas), item, depth + 1) for schemas, item in inner)

    def _alternatives(self, schemas: Schemas, path: tuple[int, ...]) -> list[tuple[Schema, ...]]:
        """Give each way to fit all the schemas, as the parts that must then hold. `path` has the ids above them."""
        if len(path) > MAX_DEPTH:
            raise TooComplex(f"its references and combinations may nest {MAX_DEPTH} deep")
        ways: list[tuple[Schema, ...]] = [()]
        for schema in schemas:
            if schema is False or id(schema) in path:  # a circle of references leads to no value
                return []
            if not isinstance(schema, dict):
                continue
            below = (*path, id(schema))
            ways = self._combine(ways, [(schema,)])
            implied = [self._references.target(schema.get("$ref")), *keywords.sequence(schema, "allOf")]
            ways = self._combine(ways, self._alternatives(implied, below))
            for keyword in ("anyOf", "oneOf"):
                if options := keywords.sequence(schema, keyword):
                    ways = self._combine(ways, [way for one in options for way in self._alternatives([one], below)])
        return ways

    def _combine(self, firsts: list[tuple[Schema, ...]], seconds: list[tuple[Schema, ...]]) -> list[tuple[Schema, ...]]:
        self._spend(len(firsts) * len(seconds))
        ways = [first + second for first in firsts for second in seconds]
        if any(len(way) > MAX_PARTS for way in ways):
            raise TooComplex(f"it may combine {MAX_PARTS} schemas for one value")
        return ways

    def _spend(self, num_steps: int) -> None:
        self._steps_left -= num_steps
        if num_steps and self._steps_left < 0:
            raise TooComplex("it has too many combinations of `anyOf`, `oneOf` and `allOf`")

    def _by_type(self, parts: tuple[Schema, ...]) -> Iterator[Shape]:
        parts = tuple({id(part): part for part in parts}.values())
        self._spend(sum(len(keywords.sequence(part, "enum")) + len(keywords.sequence(part, "type")) for part in parts))
        types = [name for name in keywords.BY_TYPE if all(keywords.allows_type(part, name) for part in parts)]
        values = keywords.listed_values(parts)
        if "number" in types:
            types.remove("integer")
        for name in types:
            relevant = tuple(part for part in parts if not part.keys().isdisjoint(keywords.BY_TYPE[name]))
            shape = self._shape(name, relevant)
            if values is None:
                yield shape
            elif name in ("array", "object"):
                yield from (
                    Shape(name, (keywords.exactly(value), *relevant))
                    for value in values
                    if keywords.has_type(value, name)
                )
            elif fitting := tuple(value for value in values if self._has_shape(value, shape, 0)):
                yield Shape(name, (), fitting)

    def _shape(self, name: str, parts: tuple[Schema, ...]) -> Shape:
        identity = (name, *map(id, parts))
        if identity not in self._shared:
            shape = Shape(name, parts)
            self._spend(len(parts) * (len(shape.keys) + shape.num_prefix_items))  # for what a caller does with them
            self._shared[identity] = shape
        return self._shared[identity]

    def _matches(self, pattern: str, text: str) -> bool | None:
        """Search in linear time. Give None for a pattern that cannot be searched for."""
        self._steps_left -= 1
        if self._steps_left < 0:
            return None
        if pattern not in self._patterns:
            self._steps_left -= PATTERN_STEPS
            self._patterns[pattern] = _compile(pattern)
        compiled = self._patterns[pattern]
        return compiled.isinstance_python(text) if compiled else None


def _merged(shapes: list[Shape]) -> list[Shape]:
    """Make one shape of all those of a type that list their values, and drop repeated ones."""
    values: dict[str, list[Any]] = {}
    for shape in shapes:
        if shape.values is not None:
            values.setdefault(shape.type, []).extend(shape.values)
    others = dict.fromkeys(shape for shape in shapes if shape.values is None)
    return [*others, *(Shape(name, (), tuple(listed)) for name, listed in values.items())]


def _compile(pattern: str) -> SchemaValidator | None:
    if pattern_size(pattern) > MAX_PATTERN_SIZE:
        return None
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return None


def _is_in_range(number: float, shape: Shape) -> bool:
    def limits(name: str) -> list[float]:
        return shape.keyword(name, int | float)

    return (
        all(number >= limit for limit in limits("minimum"))
        and all(number <= limit for limit in limits("maximum"))
        and all(number > limit for limit in limits("exclusiveMinimum"))
        and all(number < limit for limit in limits("exclusiveMaximum"))
        and all(number % step == 0 for step in shape.keyword("multipleOf", int) if step)
    )
