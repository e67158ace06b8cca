"""Writes the grammar of a schema: JSON in the schema's order, or a tool call's arguments in any notation.

llguidance compiles the first itself. For the second, `values.py` walks the schema, `members.py` says which keys may
come, and `scalars.py` and `string_patterns.py` write the leaves. `tags.py` has the notations whose strings lack quotes.
"""

import json
from typing import Any

from llguidance import LLMatcher

from tokenloom_shard.guidance import formats
from tokenloom_shard.guidance.arguments.tags import ElementValues, TaggedValues
from tokenloom_shard.guidance.arguments.values import ANY_OBJECT, KeywordValues, Settings, Values
from tokenloom_shard.guidance.rules import Rules
from tokenloom_shard.guidance.schemas import adjusted
from tokenloom_shard.guidance.string_grammars import KEYWORD
from tokenloom_shard.guidance.time_limit import check_time
from tokenloom_text import notations
from tokenloom_text.shapes import Shapes

BASE_STEPS = 5000  # that any schema may take to be taken apart, beside one for each of its characters


def write_schema(rules: Rules, node: formats.JsonSchema, whitespace: str) -> str:
    """Give a Lark expression for the node, or raise `ValueError`."""
    check_time()
    spacing = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    options: dict[str, Any] = spacing | dict(node.json_schema.get("x-guidance") or {})
    is_lenient = bool(options.get("lenient"))
    schema = adjusted(node.json_schema, is_lenient) | {"x-guidance": options}
    text = json.dumps(schema, ensure_ascii=False)
    notation = node.style
    if isinstance(notation, notations.Json) and not node.any_order and not _has_string_grammar(schema):
        rules.note_spelling(text)
        return rules.other(json_schema=schema)
    # llguidance knows best which keywords are beyond it, and the same ones are beyond the rules here.
    if not is_lenient and (problem := LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))):
        raise ValueError(problem)

    settings = Settings(is_lenient, node.any_order, options.get("whitespace_pattern", ""))
    values = _values(notation, rules, Shapes(schema, BASE_STEPS + len(text), is_lenient), settings)
    return values.write([schema] if isinstance(notation, notations.Json) else [schema, ANY_OBJECT])


def _has_string_grammar(schema: dict[str, Any]) -> bool:
    """A custom tool's argument may have a grammar, which llguidance would ignore."""
    listed = schema.get("properties")
    return isinstance(listed, dict) and any(isinstance(one, dict) and KEYWORD in one for one in listed.values())


def _values(notation: notations.Notation, rules: Rules, shapes: Shapes, settings: Settings) -> Values:
    match notation:
        case notations.Tagged():
            return TaggedValues(rules, shapes, settings._replace(is_python=notation.has_python_literals), notation)
        case notations.Elements():
            return ElementValues(rules, shapes, settings, notation)
        case notations.Delimited():
            return Values(rules, shapes, settings._replace(delimiter=notation.delimiter))
        case notations.Keywords():
            return KeywordValues(rules, shapes, settings._replace(is_python=True))
    return Values(rules, shapes, settings)
