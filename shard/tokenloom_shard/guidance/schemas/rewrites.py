"""Puts `oneOf`, `propertyNames` and `uniqueItems` into keywords that llguidance has, where those can say the same."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tokenloom_shard.guidance.schemas.parts import subschemas
from tokenloom_shard.guidance.schemas.string_formats import FORMATS
from tokenloom_text.schema_keywords import Schema
from tokenloom_text.shapes import Shape, Shapes, TooComplex

BASE_STEPS = 200_000  # that any schema may take, beside one for each of its characters
MAX_TAG_DEPTH = 3  # of objects within each other, in which a property may tell two options apart
MAX_UNIQUE_VALUES = 4  # which make 65 arrays; five would take half a second to compile
ARRAY_STEPS = 100  # what listing one of those counts for


class Rewriter:
    """Changes one schema in place, and owns the budget of steps for that. Once it is spent, the rest stays as it is."""

    def __init__(self, root: Schema, size: int, is_lenient: bool) -> None:
        self._root = root
        self._parts = subschemas(root)
        self._is_lenient = is_lenient
        self._steps_left = BASE_STEPS + size
        self._shapes = Shapes(root, self._steps_left, is_lenient=False)
        self._num_definitions = itertools.count()
        # A keyword cannot be renamed or moved if some reference leads through it.
        references = [part["$ref"] for part in self._parts if isinstance(part.get("$ref"), str)]
        self._pinned = {step for reference in references for step in reference.split("/")}

    def rewrite(self) -> None:
        with contextlib.suppress(TooComplex):
            self._require_tags()
            for part in self._parts:
                if "propertyNames" in part:
                    self._rewrite_names(part)
                if self._is_lenient:  # then `oneOf` counts as `anyOf`, and `uniqueItems` is passed over
                    continue
                if "oneOf" in part:
                    self._rewrite_one_of(part)
                if part.get("uniqueItems") is True:
                    self._rewrite_unique_items(part)

    def _require_tags(self) -> None:
        """Whoever reads a union with a `discriminator` needs its tag, even where the tag has a default."""
        shapes = Shapes(self._root, self._steps_left, is_lenient=False)  # of its own, since this outdates them
        for part in self._parts:
            discriminator = part.pop("discriminator", None)
            tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
            if not isinstance(tag, str):
                continue
            for shape in shapes.of([part]):
                self._spend(len(shape.parts))
                for option in shape.parts:
                    listed, required = option.get("properties"), option.get("required", [])
                    if isinstance(listed, dict) and tag in listed and isinstance(required, list):
                        option["required"] = required if tag in required else [*required, tag]

    def _rewrite_one_of(self, schema: Schema) -> None:
        """llguidance sees that options exclude each other only in the plainest cases, and never through `$ref`."""
        options = schema["oneOf"]
        if not isinstance(options, list) or "anyOf" in schema or "oneOf" in self._pinned:
            return
        shapes = [self._shapes.of([option]) for option in options]
        if all(self._are_disjoint(*pair, MAX_TAG_DEPTH) for pair in itertools.combinations(shapes, 2)):
            schema["anyOf"] = schema.pop("oneOf")

    def _are_disjoint(self, firsts: list[Shape], seconds: list[Shape], depth: int) -> bool:
        self._spend(1 + len(firsts) * len(seconds) // 2)
        return all(self._excludes(first, second, depth) for first in firsts for second in seconds)

    def _excludes(self, first: Shape, second: Shape, depth: int) -> bool:
        if first.type != second.type and {first.type, second.type} != {"integer", "number"}:
            return True
        if first.values is not None and second.values is not None:
            self._spend((len(first.values) + len(second.values)) // 10)
            return set(first.values).isdisjoint(second.values)
        if first.type != "object" or depth == 0:
            return False
        if first.key_patterns or second.key_patterns:  # which keys those match is not always known here
            return False
        for key in itertools.chain(first.required, second.required):
            values = [self._shapes.of(self._shapes.property(shape, key)) for shape in (first, second)]
            if self._are_disjoint(values[0], values[1], depth - 1):
                return True
        return False

    def _rewrite_names(self, schema: Schema) -> None:
        names = schema["propertyNames"]
        if not isinstance(names, dict) or not _is_understood(names):
            return
        shapes = [shape for shape in self._shapes.of([names]) if shape.type == "string"]
        if not any(shape.values is None and not shape.parts for shape in shapes):  # it rules some names out
            listed = schema.get("properties", {})
            if "patternProperties" in schema or not isinstance(listed, dict) or "additionalProperties" in self._pinned:
                return
            if all(shape.values is not None for shape in shapes):
                self._list_names(schema, [name for shape in shapes for name in shape.values or ()])
            elif len(shapes) == 1 and not listed and (pattern := _name_pattern(shapes[0])):
                schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
            else:
                return
            schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _list_names(self, schema: Schema, names: list[str]) -> None:
        self._spend(len(names))
        listed = schema.get("properties", {})
        unlisted = self._shared(schema.get("additionalProperties", True))
        allowed = set(names)
        kept = {name: value if name in allowed else False for name, value in listed.items()}
        schema["properties"] = kept | {name: unlisted for name in names if name not in listed}

    def _shared(self, schema: object) -> object:
        """Give a reference to the schema, so that it is not written out once for each use."""
        definitions = self._root.get("$defs", {})
        if not isinstance(definitions, dict):
            raise ValueError("`$defs` must be an object")
        if not isinstance(schema, dict):
            return schema
        names = (f"value{number}" for number in self._num_definitions)
        name = next(name for name in names if name not in definitions)
        self._root["$defs"] = definitions
        definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def _rewrite_unique_items(self, schema: Schema) -> None:
        """With only a few values for an item, every array that has none twice can be listed."""
        items = schema.get("items")
        if schema.get("type") != "array" or not isinstance(items, dict) or schema.keys() & {"prefixItems", "enum"}:
            return
        values = _few_values(self._shapes.of([items]))
        if values is None:
            return
        arrays = [list(one) for length in range(len(values) + 1) for one in itertools.permutations(values, length)]
        self._spend(ARRAY_STEPS * len(arrays))
        schema["enum"] = arrays
        del schema["uniqueItems"]

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise TooComplex


def _is_understood(names: Schema) -> bool:
    """Say whether the shapes of a schema for names tell all that it rules out."""
    return not any(part.keys() & {"not", "if", "oneOf"} for part in subschemas(names))


def _name_pattern(shape: Shape) -> str | None:
    """Give the one pattern that says all that the shape does, if there is one. A format only names its pattern."""
    patterns = shape.keyword("pattern", str)
    if not patterns:
        patterns = [f"^({FORMATS[name]})$" for name in shape.keyword("format", str) if name in FORMATS]
    least, most = shape.bounds("Length")
    if least > 0 or most < math.inf:
        patterns.append(rf"^[\s\S]{{{least},{'' if most == math.inf else most}}}$")
    return patterns[0] if len(patterns) == 1 else None


def _few_values(shapes: Sequence[Shape]) -> list[Any] | None:
    values: dict[tuple[bool, Any], Any] = {}  # to Python, True is 1
    for shape in shapes:
        listed = shape.values or {"boolean": (True, False), "null": (None,)}.get(shape.type)
        if listed is None or len(listed) > MAX_UNIQUE_VALUES:
            return None
        values |= {(isinstance(value, bool), value): value for value in listed}
    return list(values.values()) if len(values) <= MAX_UNIQUE_VALUES else None
