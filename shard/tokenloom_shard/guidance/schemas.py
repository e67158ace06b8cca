"""Adjusts a JSON schema where llguidance would refuse it, be slow on it, or allow what a reader rejects.

llguidance compares decimals exactly, so it allows 9.99999999999999999999 below an exclusive 10, which is read as 10.
It also allows 0 and -0 beside an exclusive 0, the year 0, 29 February in any year and second 60 in any minute.
"""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple, TypeGuard

from llguidance import LLMatcher

MAX_LISTED = 2000  # of `properties` and `oneOf`, which compile in quadratic time
MAX_BOUND = 9 * 10**18  # llguidance counts in 64 bits
MAX_EXACT = 2**53  # and reads a constant as a float
NEAREST_TO_ZERO = 1e-20  # the next float would take hundreds of digits
MAX_PLACES = 9  # llguidance takes no finer `multipleOf`
FLOAT_DIGITS = 15
_DATA = ("const", "enum", "default", "examples")  # keywords whose values are data, and not schemas
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")  # map names to schemas

# Each of these patterns holds beside its format, so it only has to rule out what llguidance wrongly allows.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP = "(0[48]|[2468][048]|[13579][26])"  # two digits that are a multiple of 4, but for 00
_DATE = f"^({_YEAR}-(0[^2]-..|1.-..|02-([01].|2[^9]))|([0-9]{{2}}{_LEAP}|{_LEAP}00)-02-29)"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": _DATE, "date-time": f"{_DATE}.{_TIME}", "time": f"^{_TIME}"}


class _Side(NamedTuple):
    """Names the keywords that bound a number from below, or those that bound it from above."""

    exclusive: str
    inclusive: str
    inwards: int  # the sign of a move from the bound towards the numbers that it allows
    tighter: Callable[[float, float], float]


_SIDES = (_Side("exclusiveMinimum", "minimum", 1, max), _Side("exclusiveMaximum", "maximum", -1, min))


def adjusted(schema: Any, is_lenient: bool) -> Any:
    """Give an adjusted copy, or raise `ValueError`. If lenient, patterns that cannot be enforced are left out."""
    if isinstance(schema, list):
        return [adjusted(part, is_lenient) for part in schema]
    if not isinstance(schema, dict):
        return schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in ("properties", "oneOf") and isinstance(value, dict | list) and len(value) > MAX_LISTED:
            raise ValueError(f"`{key}` may have {MAX_LISTED} entries, got {len(value)}")
        if key in ("const", "enum"):
            _check_exact(value, key)
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: adjusted(part, is_lenient) for name, part in value.items()}
        elif key in _DATA:
            result[key] = value
        else:
            result[key] = adjusted(value, is_lenient)
    if is_lenient:
        _drop_odd_patterns(result)
    _clamp(result)
    if result.get("type") != "integer" and not result.keys() & {"const", "enum"}:
        _tighten(result)
        if pattern := _PATTERNS.get(str(result.get("format"))):
            result.setdefault("pattern", pattern)
    return result


def _check_exact(value: object, keyword: str) -> None:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        for part in parts:
            _check_exact(part, keyword)
    elif isinstance(value, int) and abs(value) > MAX_EXACT:
        raise ValueError(f"an integer in `{keyword}` may be at most 2^53; write {value} as a string")


def _drop_odd_patterns(schema: dict[str, Any]) -> None:
    """Even a lenient llguidance refuses look-around and the like, which generated schemas often have."""

    def is_odd(pattern: object) -> bool:
        return bool(LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": {"pattern": pattern}}]})))

    if "pattern" in schema and is_odd(schema["pattern"]):
        del schema["pattern"]
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and any(map(is_odd, patterns)):
        del schema["patternProperties"]
        schema["additionalProperties"] = True


def _clamp(schema: dict[str, Any]) -> None:
    """Replace a bound that lies further out than llguidance can count with the furthest that it can."""
    for side in _SIDES:
        furthest = -side.inwards * MAX_BOUND
        for key in (side.inclusive, side.exclusive):
            bound = schema.get(key)
            if _is_number(bound) and -side.inwards * bound > MAX_BOUND:
                del schema[key]
                inclusive_bound = schema.get(side.inclusive, bound)
                if _is_number(inclusive_bound):
                    schema[side.inclusive] = side.tighter(furthest, inclusive_bound)


def _tighten(schema: dict[str, Any]) -> None:
    """Keep a number far enough from an exclusive bound that a reader of floats does not round it to the bound."""
    bounds = []
    for side in _SIDES:
        if schema.get(side.exclusive) is True and side.inclusive in schema:  # as draft 4 spells it
            schema[side.exclusive] = schema.pop(side.inclusive)
        bound = schema.get(side.exclusive)
        if not _is_number(bound):
            continue
        inclusive_bound = schema.get(side.inclusive, 0)
        if bound != 0:
            bounds.append(Decimal(str(bound)))
        elif _is_number(inclusive_bound):
            schema[side.inclusive] = side.tighter(side.inwards * NEAREST_TO_ZERO, inclusive_bound)
            del schema[side.exclusive]
    # With few places, a number cannot come too close to a bound. They may not reach between two finer bounds, though.
    if bounds and all(map(_is_coarse, bounds)):
        places = min(MAX_PLACES, FLOAT_DIGITS - 1 - max(bound.adjusted() for bound in bounds))
        schema.setdefault("multipleOf", float(f"1e-{max(places, 0)}"))


def _is_coarse(bound: Decimal) -> bool:
    """Say whether the bound has fewer than MAX_PLACES decimal places."""
    scaled = bound.scaleb(MAX_PLACES - 1)
    return scaled.is_finite() and scaled == scaled.to_integral_value()


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)
