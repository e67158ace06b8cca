"""Finds the parts of a schema, adds to them, and tries them on llguidance."""

import functools
import json

from llguidance import LLMatcher

from tokenloom_shard.guidance.time_limit import check_time
from tokenloom_text.schema_keywords import Schema

_DATA = ("const", "enum", "default", "examples", "x-guidance", "x-grammar")  # their values are not schemas
# These map names to schemas. OpenAPI keeps its definitions in `components.schemas`.
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions", "schemas")


def subschemas(root: Schema) -> list[Schema]:
    """Give the root and every schema within it. A reference can lead under any key, so unknown ones are searched."""
    found = []
    waiting: list[object] = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            found.append(node)
            for keyword, value in node.items():
                if keyword in _BY_NAME and isinstance(value, dict):
                    waiting += value.values()
                elif keyword not in _DATA:
                    waiting.append(value)
    return found


def also_require(schema: Schema, others: list[object]) -> None:
    """Have the schema's values fit the other schemas too. An `allOf` that is no list stays, to be refused."""
    present = schema.get("allOf", [])
    if others and isinstance(present, list):
        schema["allOf"] = [*present, *others]


def compiles(schema: Schema) -> bool:
    """Say whether llguidance can enforce a small schema, and some value fits it."""
    check_time()
    return _is_valid(json.dumps({"grammars": [{"json_schema": schema}]}))


@functools.lru_cache(1024)
def _is_valid(grammar: str) -> bool:
    return not LLMatcher.validate_grammar(grammar)
