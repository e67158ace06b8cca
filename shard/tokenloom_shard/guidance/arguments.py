"""Writes the grammar of a schema: JSON in the schema's order, or a tool call's arguments in any notation."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher

from tokenloom_shard.guidance import formats
from tokenloom_shard.guidance.rules import NOTHING, Rules
from tokenloom_shard.guidance.scalars import may_hold_markers
from tokenloom_shard.guidance.schemas import adjusted
from tokenloom_shard.guidance.string_grammars import KEYWORD
from tokenloom_shard.guidance.values import BARE_KEY, Pairs, Settings, Values
from tokenloom_text import notations
from tokenloom_text.shapes import Shape, Shapes

BASE_STEPS = 5000  # that any schema may take to be taken apart, beside one for each of its characters
_ANY_OBJECT = {"type": "object"}


def write_schema(rules: Rules, node: formats.JsonSchema, whitespace: str) -> str:
    """Give a Lark expression for the node, or raise `ValueError`."""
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

    is_python = isinstance(notation, notations.Keywords) or getattr(notation, "has_python_literals", False)
    delimiter = notation.delimiter if isinstance(notation, notations.Delimited) else None
    settings = Settings(is_lenient, node.any_order, options.get("whitespace_pattern", ""), is_python, delimiter)
    values = Values(rules, Shapes(schema, BASE_STEPS + len(text), is_lenient), settings)
    shapes = values.possible([schema] if isinstance(notation, notations.Json) else [schema, _ANY_OBJECT])
    if not shapes and not is_lenient:
        raise ValueError("no object fits the schema")
    shapes = shapes or values.possible([_ANY_OBJECT])

    if isinstance(notation, notations.Tagged):
        expression = _TaggedPairs(rules, values, notation).write(shapes)
    elif isinstance(notation, notations.Keywords):
        expression = _keywords(rules, values, shapes)
    else:
        expression = values.write(shapes)
    values.finish()
    return expression


def _has_string_grammar(schema: dict[str, Any]) -> bool:
    """A custom tool's argument may have a grammar, which llguidance would ignore."""
    listed = schema.get("properties")
    return isinstance(listed, dict) and any(isinstance(one, dict) and KEYWORD in one for one in listed.values())


def _keywords(rules: Rules, values: Values, shapes: list[Shape]) -> str:
    def listed_key(key: str) -> str:
        is_bare = re.fullmatch(BARE_KEY, key) and key[0] not in "'\""
        return rules.literal(key) if is_bare else values.scalars.quoted_constant(key)

    def other_key(condition: str | None, listed: Sequence[str]) -> str:
        return values.bare_key(condition, listed, r"[\w$-][\w$.-]*")

    def after_key(shapes: list[Shape]) -> str:
        return f'"=" {values.write(shapes)}'

    pairs = Pairs(listed_key, other_key, after_key, values.opening(","), values.closing(")"))
    return f"{values.opening('(')} {rules.either(values.members(shape, pairs) for shape in shapes)}"


class _TaggedPairs:
    """Writes arguments as pairs between tags. Each pair takes the whitespace that follows it."""

    def __init__(self, rules: Rules, values: Values, notation: notations.Tagged) -> None:
        self._rules = rules
        self._values = values
        self._notation = notation
        self._gap = rules.terminal(rf"/[ \t\n]{{1,{notations.MAX_GAP}}}/") + "?"
        self._before_key = rules.constant(notation.before_key)

    def write(self, shapes: list[Shape]) -> str:
        pairs = Pairs(self._listed_key, self._other_key, self._after_key, separator="", closing=NOTHING)
        return f"{self._gap} {self._rules.either(self._values.members(shape, pairs) for shape in shapes)}"

    def _listed_key(self, key: str) -> str:
        if self._notation.key_end in key:
            raise ValueError(f"this model cannot write the name of the argument {key[:100]!r}")
        return f"{self._before_key} {self._rules.literal(key)}"

    def _other_key(self, condition: str | None, listed: Sequence[str]) -> str:
        stop = f"\\x{{{ord(self._notation.key_end[0]):x}}}"
        key = self._values.bare_key(condition, listed, rf"[^<>\n{stop}]+")
        return f"{self._before_key} {key}"

    def _after_key(self, shapes: list[Shape]) -> str:
        notation = self._notation
        by_label: dict[str, list[Shape]] = {}
        for shape in shapes:
            by_label.setdefault(notation.after_key_of(shape.type), []).append(shape)
        before_value = f"{self._gap} {self._rules.constant(notation.before_value)}" if notation.before_value else ""
        options = [
            f"{self._rules.constant(after_key)} {before_value} {self._value(labelled)} {self._gap}"
            for after_key, labelled in by_label.items()
        ]
        return self._rules.either(options)

    def _value(self, shapes: list[Shape]) -> str:
        """Write a value and the tag that ends it."""
        rules, scalars = self._rules, self._values.scalars
        strings = [shape for shape in shapes if shape.type == "string"]
        others = [shape for shape in shapes if shape.type != "string"]
        if any(map(_is_any_string, strings)):  # it covers the text of every other value
            return self._string(next(filter(_is_any_string, strings)))
        # The lexer gives up a value that a string could go on from. So short ones share the string's lexeme, and a
        # string may not begin as a long one does.
        words = [word for shape in others if (word := scalars.word(shape))]
        openings = [{"array": "[", "object": "{"}[shape.type] for shape in others if shape.type in ("array", "object")]
        options = [self._string(shape, openings if shape.values is None else [], words) for shape in strings]
        if others:
            options.append(f"{self._values.write(others)} {rules.constant(self._notation.after_value)}")
        return rules.either(options)

    def _string(self, shape: Shape, openings: Sequence[str] = (), words: Sequence[str] = ()) -> str:
        rules, scalars, notation = self._rules, self._values.scalars, self._notation
        options = []
        not_first = list(openings)
        if notation.has_cdata:
            not_first.append(notations.CDATA)
            wrapped = scalars.bare_string(shape, notations.END_CDATA + notation.after_value)
            options.append(f"{rules.constant(notations.CDATA)} {wrapped}")
        if notation.empty_value:
            not_first.append(notation.empty_value)
            if _is_any_string(shape):
                options.append(rules.constant(notation.empty_value))
        return rules.either([*options, scalars.bare_string(shape, notation.after_value, not_first, words)])


def _is_any_string(shape: Shape) -> bool:
    return may_hold_markers(shape) and shape.bounds("Length")[0] == 0
