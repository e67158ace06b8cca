"""Reads the keywords of one JSON schema. What is not a valid keyword rules nothing out."""

import functools
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from tokenloom_text.notations import type_of

Schema = dict[str, Any]

STRING_BOUNDS = ("minLength", "maxLength", "pattern", "format")
NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
BY_TYPE = {  # that say something about each type
    "string": (*STRING_BOUNDS, "x-grammar"),
    "number": NUMBER_BOUNDS,
    "integer": NUMBER_BOUNDS,
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
}
_INDEX = re.compile("[0-9]{1,9}")


class References:
    """Follows references within one schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def target(self, reference: object) -> object:
        """Give the schema that a `$ref` names, or None."""
        if not isinstance(reference, str):
            return None
        _, _, pointer = reference.partition("#")
        if reference != "#" and not pointer.startswith("/"):
            return self._named.get(reference)
        target: object = self._root
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        return target

    @functools.cached_property
    def _named(self) -> dict[str, Schema]:
        """The schemas that have an `$id` or an `$anchor`, by the reference to each."""
        named = {}
        waiting: list[object] = [self._root]
        while waiting:
            node = waiting.pop()
            if isinstance(node, list):
                waiting += node
            elif isinstance(node, dict):
                waiting += node.values()
                for keyword, prefix in (("$id", ""), ("$anchor", "#")):
                    if isinstance(node.get(keyword), str):
                        named[prefix + node[keyword]] = node
        return named


def allows_type(schema: Schema, name: str) -> bool:
    written = sequence(schema, "type") or [schema.get("type")]
    known = [one for one in written if isinstance(one, str) and one in BY_TYPE]
    if name == "null" and schema.get("nullable") is True:  # as OpenAPI 3.0 spells it
        return True
    return not known or name in known or (name == "integer" and "number" in known)


def has_type(value: object, name: str) -> bool:
    return type_of(value) == name or (name == "number" and type_of(value) == "integer")


def listed_values(parts: Iterable[Schema]) -> list[Any] | None:
    """Give the values that every `enum` and `const` allows, or None if there are none of those."""
    lists = []
    for part in parts:
        if "const" in part:
            lists.append([part["const"]])
        if listed := sequence(part, "enum"):
            lists.append([*listed, None] if part.get("nullable") is True else listed)
    if not lists:
        return None
    others = [set(map(_identity, listed)) for listed in lists[1:]]
    return [value for value in lists[0] if all(_identity(value) in other for other in others)]


def _identity(value: object) -> object:
    """Give what is equal for equal JSON values. To Python, True is 1."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return type_of(value), tuple(map(_identity, value)) if isinstance(value, list) else value


def exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def items(schema: Schema) -> tuple[list[Any], object]:
    """Give the schemas of an array's first items, and that of the others."""
    if isinstance(schema.get("items"), list):  # as drafts before 2020 spell a tuple
        return schema["items"], schema.get("additionalItems")
    return sequence(schema, "prefixItems"), schema.get("items")


def mapping(schema: Schema, keyword: str) -> dict[Any, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def sequence(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
