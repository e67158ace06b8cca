"""Repairs the schema of a tool that is not strict. Many are written by hand, or have passed through a gateway.

What is valid stays as it is. What is not is read as its author meant it, or else left out.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from tokenloom_router.workers import give_way
from tokenloom_text.notations import type_of
from tokenloom_text.schema_keywords import NUMBER_BOUNDS, References, Schema

_SPELLINGS = {
    "string": "str text char varchar date datetime uuid",
    "integer": "int int32 int64 uint long short bigint",
    "number": "float float32 float64 double decimal numeric",
    "boolean": "bool",
    "null": "none nil nonetype",
    "array": "list tuple set arraylist sequence",
    "object": "dict map hashmap dictionary record",
}
_TYPES = {spelling: name for name, others in _SPELLINGS.items() for spelling in [name, *others.split()]}
_SCHEMAS = ("items", "additionalItems", "additionalProperties", "propertyNames", "not", "contains")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_COUNTS = (("minLength", "maxLength"), ("minItems", "maxItems"), ("minProperties", "maxProperties"))
_COUNT_KEYWORDS = {keyword for pair in _COUNTS for keyword in pair}
_TEXTS = ("description", "title", "pattern", "format", "$ref")
MAX_POINTER = 500  # characters; references further down stay as they are


def repaired(parameters: Schema) -> Schema:
    """Returns a valid schema of an object, and leaves the given one unchanged."""
    if _is_bare_properties(parameters):
        parameters = {"type": "object", "properties": parameters}
    schema = _schema(parameters)
    assert isinstance(schema, dict)
    if "properties" not in schema and "object" not in types_of(schema, default=["object"]):
        return {"type": "object"}  # a call has no way to give anything else
    if "type" in schema:
        schema["type"] = "object"
    schema.pop("nullable", None)
    _mend_references(schema)
    return schema


def types_of(schema: Schema, default: list[str]) -> list[str]:
    types = schema.get("type", default)
    return types if isinstance(types, list) else [types]


def _is_bare_properties(parameters: Schema) -> bool:
    """Whether the arguments are listed with no schema around them, as in `{"city": {"type": "string"}}`."""
    if not parameters or parameters.keys() & {"additionalProperties", *_MAPS}:
        return False
    return all(isinstance(value, dict) and "type" in value for value in parameters.values())


def _schema(given: object) -> Schema | bool:
    give_way()
    if isinstance(given, bool):
        return given
    if isinstance(given, str):  # the name of a type, or else a description
        given = {"type": given} if given.lower() in _TYPES else {"description": given}
    if not isinstance(given, dict):
        return {}
    given = _with_required_outside(given)
    schema = {}
    for keyword, value in given.items():
        if keyword in ("const", "default"):
            schema[keyword] = value
        elif (mended := _value(keyword, value)) is not None:
            schema[keyword] = mended
    _gather_required(schema, given)
    _fit_enum_to_type(schema)
    _drop_crossed_bounds(schema)
    return schema


def _with_required_outside(given: Schema) -> Schema:
    """A misplaced brace leaves the list of required properties among the properties."""
    listed = given.get("properties")
    if not isinstance(listed, dict) or not isinstance(listed.get("required"), list):
        return given
    others = {name: part for name, part in listed.items() if name != "required"}
    return {"required": listed["required"]} | given | {"properties": others}


def _value(keyword: str, value: Any) -> object:
    """Returns the keyword's value in a valid form, or None if it says nothing."""
    if keyword == "properties":
        return {name: _schema(part) for name, part in _by_name(value).items()}
    if value is None:
        return None
    if keyword == "type":
        return _type(value)
    if keyword in _MAPS:
        return {name: _schema(part) for name, part in value.items()} if isinstance(value, dict) else None
    if keyword in _LISTS or (keyword == "items" and isinstance(value, list)):
        return [_schema(part) for part in _as_list(value)] or None
    if keyword in _SCHEMAS:
        return value == "true" if value in ("true", "false") else _schema(value)
    if keyword == "required":
        return list({name: None for name in _as_list(value) if isinstance(name, str)})
    if keyword == "enum":
        return value if isinstance(value, list) and value else None
    if keyword in _COUNT_KEYWORDS or keyword in NUMBER_BOUNDS:
        return _number(keyword, value)
    if keyword in _TEXTS:
        return value if isinstance(value, str) else None
    return value


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_name(properties: object) -> dict[str, Any]:
    """Properties may come as a list of objects that have names. PHP and Lua also write an empty map as a list."""
    if isinstance(properties, dict):
        return properties
    named = [one for one in _as_list(properties) if isinstance(one, dict) and isinstance(one.get("name"), str)]
    return {one["name"]: {key: value for key, value in one.items() if key != "name"} for one in named}


def _type(given: object) -> str | list[str] | None:
    """Also reads the likes of `STRING`, `List[int]`, `int[]` and `str | None`. An unknown type allows anything."""
    names = []
    for spelling in _as_list(given):
        for option in str(spelling)[:100].lower().split("|"):
            word = "array" if option.strip().endswith("[]") else re.split(r"\W", option.strip())[0]
            if word not in _TYPES:
                return None
            names.append(_TYPES[word])
    names = list(dict.fromkeys(names))
    if len(names) == 1 and not isinstance(given, list):
        return names[0]
    return names or None


def _number(keyword: str, value: object) -> float | None:
    if isinstance(value, bool):
        return value if keyword.startswith("exclusive") else None  # as draft 4 spells those
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]{1,30})?", value):
        value = float(value) if "." in value else int(value)
    if not isinstance(value, int | float):
        return None
    if keyword in _COUNT_KEYWORDS:
        return int(value) if 0 <= value < 2**31 else None
    return None if keyword == "multipleOf" and value <= 0 else value


def _gather_required(schema: Schema, given: Schema) -> None:
    """Draft 3 has `required: true` in a property, in place of a list beside the properties."""
    if isinstance(given.get("required"), bool):
        del schema["required"]
    listed = _by_name(given.get("properties"))
    flagged = [name for name, part in listed.items() if isinstance(part, dict) and part.get("required") is True]
    if flagged:
        schema["required"] = list(dict.fromkeys([*schema.get("required", []), *flagged]))
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if is_closed and "required" in schema:
        schema["required"] = [name for name in schema["required"] if name in listed]


def _fit_enum_to_type(schema: Schema) -> None:
    """Where no listed value has the type, the list is meant for an array's items, or else the type is wrong."""
    types = types_of(schema, default=[])
    if not types or "enum" not in schema:
        return
    found = list(dict.fromkeys(map(type_of, schema["enum"])))
    if any(name in types or (name == "integer" and "number" in types) for name in found):
        return
    if "array" in types and isinstance(schema.get("items", {}), dict):
        schema["items"] = {"enum": schema.pop("enum")} | schema.get("items", {})
    else:
        schema["type"] = found[0] if len(found) == 1 else found


def _drop_crossed_bounds(schema: Schema) -> None:
    for least, most in (*_COUNTS, ("minimum", "maximum")):
        if least in schema and most in schema and schema[least] > schema[most]:
            del schema[least], schema[most]


def _mend_references(root: Schema) -> None:
    """A schema that was pasted into another has references that lead nowhere. They are matched by their last word."""
    parts = dict(_parts(root, "#"))
    defined: dict[str, str] = {}
    for pointer in parts:
        *_, container, name = f"/{pointer}".split("/")
        if container in _DEFINITIONS:
            defined.setdefault(name, pointer)
    references = References(root)
    for part in parts.values():
        reference = part.get("$ref", "#")
        name = unquote(reference).rpartition("/")[2]
        if name in defined and references.target(reference) is None:
            part["$ref"] = quote(defined[name], safe="#/$~")


def _parts(schema: object, pointer: str) -> Iterator[tuple[str, Schema]]:
    """Yields every schema within a repaired one, with its JSON pointer."""
    if not isinstance(schema, dict) or len(pointer) > MAX_POINTER:
        return
    yield pointer, schema
    for keyword, value in schema.items():
        if keyword in _MAPS:
            for name, part in value.items():
                yield from _parts(part, f"{pointer}/{keyword}/{name.replace('~', '~0').replace('/', '~1')}")
        elif keyword in (*_LISTS, "items") and isinstance(value, list):
            for index, part in enumerate(value):
                yield from _parts(part, f"{pointer}/{keyword}/{index}")
        elif keyword in _SCHEMAS:
            yield from _parts(value, f"{pointer}/{keyword}")
