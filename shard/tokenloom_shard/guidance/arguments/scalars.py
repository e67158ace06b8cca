"""Writes strings, numbers and keys, as JSON, as Python, or between a notation's delimiters."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from tokenloom_shard.guidance.arguments import string_patterns
from tokenloom_shard.guidance.arguments.members import MAX_REPEATS, repeat
from tokenloom_shard.guidance.rules import ANYTHING, Rules
from tokenloom_shard.guidance.schemas.parts import compiles
from tokenloom_shard.guidance.schemas.string_formats import HEX
from tokenloom_shard.guidance.string_grammars import KEYWORD, string_grammar
from tokenloom_text.schema_keywords import NUMBER_BOUNDS, STRING_BOUNDS
from tokenloom_text.shapes import Shape

SHORTEST_MARKER = 2  # characters
NUMBERS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
_NO_SURROGATE = f"([0-9a-ce-fA-CE-F]{HEX}{{3}}|[dD][0-7]{HEX}{{2}})"
_UNICODE_ESCAPE = rf"\\u({_NO_SURROGATE}|[dD][89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}})"
_JSON_ESCAPE = rf'\\["\\bfnrt]|{_UNICODE_ESCAPE}'
_PYTHON_ESCAPE = rf"{_JSON_ESCAPE}|\\['av]|\\x{HEX}{{2}}|\\U(0000{_NO_SURROGATE}|(000[1-9a-fA-F]|0010){HEX}{{4}})"
_UNKNOWN_ESCAPE = r"\\[^xuU]"  # Python keeps its backslash, as in '\d+'


class Scalars:
    """Writes the scalars of one schema. Each method gives a Lark expression, or None if no value fits."""

    def __init__(self, rules: Rules, is_lenient: bool, is_python: bool, delimiter: str | None) -> None:
        self._rules = rules
        self._is_lenient = is_lenient
        self._is_python = is_python  # whether Python's spellings are allowed beside JSON's
        self._delimiter = delimiter  # stands for the quotes
        self._quotes = "\"'" if is_python else '"'

    def write(self, shape: Shape) -> str | None:
        if shape.type == "string":
            return self._string(shape)
        if terminal := self.word(shape):
            return terminal
        return self._by_llguidance(shape.type, _bounds(shape))

    def word(self, shape: Shape) -> str | None:
        """Write a terminal for a null, a boolean, or a number that has no bounds. Give None for any other shape."""
        if shape.type in ("string", "array", "object") or shape.parts:
            return None
        if shape.values is None and shape.type in NUMBERS:
            return self._rules.terminal(NUMBERS[shape.type])
        spellings = []
        for value in shape.values or ((None,) if shape.type == "null" else (True, False)):
            spellings.append(json.dumps(value))
            if isinstance(value, float) and value.is_integer():  # some gateways write every number as a float
                spellings.append(str(int(value)))
            if self._is_python or self._delimiter:
                spellings.append(repr(value))
        return self._one_of(spellings)

    def bare_string(
        self,
        shape: Shape,
        end: str,
        words: Sequence[str] = (),
        excludes: Sequence[str] = (),
        excludes_first: Sequence[str] = (),
    ) -> str:
        """Write a string without quotes, or one of the terminals in `words`, and then `end`."""
        rules = self._rules
        if has_grammar(shape):
            plain, *from_marker = rules.markers.split(end)
            content = self._by_grammar(shape, "", plain, banned=[end, *excludes, *excludes_first])
            return f"{content} {rules.constant(''.join(from_marker))}"
        if shape.values is not None:
            own = self._one_of(shape.values)
        else:
            conditions = string_patterns.conditions(shape, self._is_lenient)
            for pattern in shape.keyword("pattern", str):
                rules.note_spelling(pattern)
            own = rules.terminal(" & ".join(conditions))
        within = rules.terminal(" | ".join([own, *words]))
        if may_hold_markers(shape):
            return rules.text_until([end], excludes, excludes_first, within if shape.bounds("Length")[0] else ANYTHING)
        return rules.until(rules.terminal(f"{within} & {rules.text_without([end, *excludes], excludes_first)}"), [end])

    def quoted_constant(self, text: str) -> str:
        if self._delimiter:
            delimiter = self._rules.constant(self._delimiter)
            return f"{delimiter} {self._rules.until(self._one_of([text]), [self._delimiter])}"
        return self._one_of(self._spellings(text))

    def quoted_key(self, condition: str | None, listed: Sequence[str]) -> str:
        """Write any key that is not listed, and whose bare text matches the terminal `condition`."""
        rules = self._rules
        if self._delimiter:
            text = self._unlisted(f"{rules.text_without([self._delimiter])} & {condition or ANYTHING}", listed)
            return f"{rules.constant(self._delimiter)} {rules.until(text, [self._delimiter])}"
        options = []
        for quote in self._quotes:
            if condition:
                text = f"({_unescaped(quote)} & {condition})"
            else:  # a \u escape could spell a listed key in another way
                text = rf"(/({self._character(quote)})*/ & ~/(?s:.*)\\(u00|x|U000000)[2-7](?s:.*)/)"
            options.append(f"{json.dumps(quote)} {text} {json.dumps(quote)}")
        return self._unlisted(" | ".join(options), [one for key in listed for one in self._spellings(key)])

    def bare_key(self, pattern: str, condition: str | None, listed: Sequence[str]) -> str:
        """Write any key without quotes that matches the pattern and the terminal `condition`, and is not listed."""
        return self._unlisted(f"/{regex_to_lark(pattern, '')}/ & {condition or ANYTHING}", listed)

    def _unlisted(self, terminal: str, listed: Sequence[str]) -> str:
        return self._rules.terminal(f"({terminal}) & ~{self._one_of(listed)}" if listed else terminal)

    def _string(self, shape: Shape) -> str | None:
        rules = self._rules
        if self._delimiter:
            if not self.is_possible(shape):
                return None
            return rules.rule(f"{rules.constant(self._delimiter)} {self.bare_string(shape, self._delimiter)}")
        if has_grammar(shape):
            return rules.either(f"{json.dumps(one)} {self._by_grammar(shape, one, one)}" for one in self._quotes)
        if shape.values is not None:
            return self._one_of([one for value in shape.values for one in self._spellings(value)])
        if not self.is_possible(shape):
            return None
        if not string_patterns.has_pattern(shape):
            return rules.either(self._quoted(shape, quote) for quote in self._quotes)
        as_json = self._by_llguidance("string", _bounds(shape))
        if not as_json or not self._is_python:
            return as_json
        return rules.either([as_json, self._single_quoted_pattern(shape)])

    def _single_quoted_pattern(self, shape: Shape) -> str:
        """A pattern can be enforced only on a text without escapes. If lenient, a text that has them is left free."""
        unescaped = _unescaped("'")
        texts = [" & ".join([unescaped, *string_patterns.conditions(shape, self._is_lenient)])]
        with_escape = self._schema("string", [*_bounds(shape), {"pattern": r"['\\\n\r\t]"}])
        if self._is_lenient and compiles(with_escape):
            character = self._character("'")
            texts.append(f"/({character})*/ & ~{unescaped}")
        return self._rules.terminal(f'"\'" ({" | ".join(texts)}) "\'"')

    def is_possible(self, shape: Shape) -> bool:
        """Say whether any string has the shape."""
        least, most = shape.bounds("Length")
        if not string_patterns.has_pattern(shape):
            return least <= most
        return compiles(self._schema("string", _bounds(shape)))

    def _quoted(self, shape: Shape, quote: str) -> str:
        rules = self._rules
        least, most = shape.bounds("Length")
        character = self._character(quote)
        if self._is_python and most > MAX_REPEATS:
            character += f"|{_UNKNOWN_ESCAPE}"
        mark = json.dumps(quote)
        whole = rules.terminal(f"{mark} {repeat(f'/{character}/', least, most)} {mark}")
        marker = rules.markers.textual([quote, "\\", "\n", "\t"])
        if marker is None or not may_hold_markers(shape):
            return whole
        text = rules.terminal(f"/({character})*/")
        beginning = rules.terminal(f"{mark} {text}")
        ending = rules.terminal(f"{text} {mark}")
        return rules.either([whole, f"{beginning} {marker} ({text} {marker})* {ending}"])

    def _character(self, quote: str) -> str:
        if self._is_python:  # some templates leave line breaks as they are
            return rf"[^{quote}\\]|{_PYTHON_ESCAPE}"
        return rf'[^"\\\x00-\x1f]|{_JSON_ESCAPE}'

    def _spellings(self, text: str) -> list[str]:
        spellings = [json.dumps(text, ensure_ascii=False), json.dumps(text)]
        if self._is_python:
            spellings += [repr(text), "'" + re.sub(r"['\\]", r"\\\g<0>", text).replace("\n", r"\n") + "'"]
        return spellings

    def _one_of(self, texts: Sequence[str]) -> str:
        return self._rules.terminal(" | ".join(map(self._rules.literal, dict.fromkeys(texts))))

    def _by_grammar(self, shape: Shape, quote: str, closing: str, banned: Sequence[str] = ()) -> str:
        """Write the content of a custom tool's input, and then `closing`."""
        given = shape.keyword(KEYWORD, dict)[0]
        self._rules.note_spelling(str(given))
        return self._rules.other(lark_grammar=string_grammar(given, quote, closing, banned))

    def _by_llguidance(self, type_name: str, parts: list[dict[str, Any]]) -> str | None:
        schema = self._schema(type_name, parts)
        self._rules.note_spelling(json.dumps(schema))
        return self._rules.other(json_schema=schema) if compiles(schema) else None

    def _schema(self, type_name: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        options = {"lenient": self._is_lenient, "whitespace_flexible": False}
        return {"type": type_name, "allOf": parts, "x-guidance": options}


def has_grammar(shape: Shape) -> bool:
    return bool(shape.keyword(KEYWORD, dict))


def may_hold_markers(shape: Shape) -> bool:
    """A marker parts a string into several lexemes, so nothing can then be asked of the string as a whole."""
    least, most = shape.bounds("Length")
    is_free = shape.values is None and not string_patterns.has_pattern(shape) and not has_grammar(shape)
    return is_free and least <= SHORTEST_MARKER and most > MAX_REPEATS


def _bounds(shape: Shape) -> list[dict[str, Any]]:
    """Give what each part of a string's or a number's shape asks of it."""
    keywords = STRING_BOUNDS if shape.type == "string" else NUMBER_BOUNDS
    return [{key: part[key] for key in keywords if key in part} for part in shape.parts]


def _unescaped(quote: str) -> str:
    return rf"/[^{quote}\\\x00-\x1f]*/"
