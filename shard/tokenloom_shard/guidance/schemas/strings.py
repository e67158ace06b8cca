"""Adjusts the formats and patterns of a schema.

llguidance knows ten formats, and refuses any other. In those it allows the year 0, 29 February in any year and second
60 in any minute. Its patterns are Rust's, whereas a schema's are JavaScript's or Python's.
"""

import re

from tokenloom_shard.guidance.schemas.parts import also_require, compiles
from tokenloom_shard.guidance.schemas.string_formats import FORMATS, OTHER_FORMATS
from tokenloom_text.schema_keywords import Schema

# Each of these patterns holds beside its format, so it only has to rule out what llguidance wrongly allows.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP = "(0[48]|[2468][048]|[13579][26])"  # two digits that are a multiple of 4, but for 00
_DATE = f"^({_YEAR}-(0[^2]-..|1.-..|02-([01].|2[^9]))|([0-9]{{2}}{_LEAP}|{_LEAP}00)-02-29)"
_TIME = "..:..:[0-5]"
_CORRECTIONS = {"date": _DATE, "date-time": f"{_DATE}.{_TIME}", "time": f"^{_TIME}"}

_NEAREST_FORMATS = {"iri": "uri", "multi-host-uri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
# Readers check these, and no pattern does. Any format that is listed nowhere only describes its string.
_REFUSED_FORMATS = ("regex", "jwt", "ipv4network", "ipv6network", "ipvanynetwork")

MAX_LOOK_AHEADS = 10
_PIECE = re.compile(r"\\[pPxu]\{\w+(?:=\w+)?\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\{\d+(?:,\d*)?\}|.", re.DOTALL)
_IN_RUST = {"[^]": r"[\s\S]", "{": r"\{", r"\Z": "$", r"\0": r"\x00"}
# The negative look-aheads that zod's e-mail addresses and pydantic's decimals begin with, each as a pattern.
_NEGATIONS = {r"\.": "^([^.]|$)", r".*\.\.": r"^([^.]|\.[^.])*\.?$", "^[-+.]*$": "[^-+.]"}


def adjust(schema: Schema, is_lenient: bool) -> None:
    if schema.get("contentEncoding") == "base64":  # as zod 3 spells that format
        schema.setdefault("format", "base64")
    if isinstance(schema.get("format"), str):
        _adjust_format(schema, is_lenient)
    if isinstance(schema.get("pattern"), str) and not _is_enforceable(schema["pattern"]):
        patterns = [*map(_in_rust, _without_look_ahead(schema.pop("pattern")))]
        also_require(schema, [{"pattern": one} for one in patterns if not is_lenient or _is_enforceable(one)])
    by_pattern = schema.get("patternProperties")
    if is_lenient and isinstance(by_pattern, dict) and not all(map(_is_enforceable, by_pattern)):
        del schema["patternProperties"]
        schema["additionalProperties"] = True


def _adjust_format(schema: Schema, is_lenient: bool) -> None:
    """Beside a pattern, a format that llguidance lacks only names that pattern."""
    name = schema["format"]
    is_open = not schema.keys() & {"pattern", "const", "enum"}
    if name in FORMATS:
        if is_open and name in _CORRECTIONS:
            schema["pattern"] = _CORRECTIONS[name]
    elif is_lenient or not is_open:
        del schema["format"]
    elif name in _NEAREST_FORMATS:
        schema["format"] = _NEAREST_FORMATS[name]
    elif name not in _REFUSED_FORMATS:
        del schema["format"]
        if name in OTHER_FORMATS:
            schema["pattern"] = f"^({OTHER_FORMATS[name]})$"


def _without_look_ahead(pattern: str) -> list[str]:
    """Give patterns that together say the same. A look-ahead at the very start is a pattern of its own."""
    items = _top_level_items(pattern)
    if items[:1] != ["^"] or "|" in items:
        return [pattern]
    patterns = []
    for item in items[1 : 1 + MAX_LOOK_AHEADS]:
        content = item[3:-1]
        if item.startswith("(?="):
            patterns.append(f"^(?:{content})" if "|" in content else f"^{content}")
        elif item.startswith("(?!") and content in _NEGATIONS:
            patterns.append(_NEGATIONS[content])
        else:
            break
    return [*patterns, "^" + "".join(items[1 + len(patterns) :])]


def _top_level_items(pattern: str) -> list[str]:
    """Split a pattern into whole groups, and the pieces between them."""
    items: list[list[str]] = []
    depth = 0
    for piece in _PIECE.findall(pattern):
        if depth == 0:
            items.append([])
        items[-1].append(piece)
        depth += {"(": 1, ")": -1}.get(piece, 0)
    return list(map("".join, items))


def _in_rust(pattern: str) -> str:
    """Respell what is a plain character to JavaScript and Python, and an operator to Rust."""

    def respelled(piece: str) -> str:
        if piece in _IN_RUST:
            return _IN_RUST[piece]
        if not piece.startswith("["):
            return piece
        members = re.sub(r"(\\.)|[\[&~]", lambda found: found[1] or f"\\{found[0]}", piece[1:])
        return "[" + members

    return "".join(map(respelled, _PIECE.findall(pattern)))


def _is_enforceable(pattern: str) -> bool:
    return compiles({"pattern": pattern})
