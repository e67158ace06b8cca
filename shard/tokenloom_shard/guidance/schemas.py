"""Adjusts a JSON schema where llguidance would refuse it, be slow on it, or allow what a reader rejects.

llguidance compares decimals exactly, so it allows 9.99999999999999999999 below an exclusive 10, which is read as 10.
It also allows 0 and -0 beside an exclusive 0, the year 0, 29 February in any year and second 60 in any minute.
"""

import json
from decimal import Decimal
from typing import Any, TypeGuard

from llguidance import LLMatcher

MAX_LISTED = 2000  # of `properties` and `oneOf`, which compile in quadratic time
MAX_BOUND = 9 * 10**18  # llguidance counts in 64 bits
MAX_EXACT = 2**53  # and reads a constant as a float
NEAREST_TO_ZERO = 1e-20  # the next float would take hundreds of digits
MAX_PLACES = 9  # llguidance takes no finer `multipleOf`
FLOAT_DIGITS = 15
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_SIDES = (("exclusiveMinimum", "minimum", 1, max), ("exclusiveMaximum", "maximum", -1, min))
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"^({_YEAR}-(0[^2]-..|1.-..|02-([01].|2[^9]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": _DATE, "date-time": f"{_DATE}.{_TIME}", "time": f"^{_TIME}"}  # each holds beside its format


def adjusted(schema: Any, is_lenient: bool) -> Any:
    """If lenient, patterns that cannot be enforced are left out. Raises `ValueError`."""
    if not isinstance(schema, dict):
        return [adjusted(part, is_lenient) for part in schema] if isinstance(schema, list) else schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in ("properties", "oneOf") and isinstance(value, dict | list) and len(value) > MAX_LISTED:
            raise ValueError(f"`{key}` may have {MAX_LISTED} entries, got {len(value)}")
        if key in ("const", "enum"):
            _check_exact(value, key)
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: adjusted(part, is_lenient) for name, part in value.items()}
        else:
            result[key] = value if key in _DATA else adjusted(value, is_lenient)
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
        for part in value.values() if isinstance(value, dict) else value:
            _check_exact(part, keyword)
    elif isinstance(value, int) and abs(value) > MAX_EXACT:
        raise ValueError(f"an integer in `{keyword}` may be at most 2^53; write {value} as a string")


def _drop_odd_patterns(schema: dict[str, Any]) -> None:
    """Even a lenient llguidance refuses look-around and the like, which generated schemas often have."""

    def is_odd(pattern: object) -> bool:
        return bool(LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": {"pattern": pattern}}]})))

    if "pattern" in schema and is_odd(schema["pattern"]):
        del schema["pattern"]
    if isinstance(patterns := schema.get("patternProperties"), dict) and any(map(is_odd, patterns)):
        del schema["patternProperties"]
        schema["additionalProperties"] = True


def _clamp(schema: dict[str, Any]) -> None:
    for exclusive, inclusive, sign, tighter in _SIDES:
        for key in (inclusive, exclusive):
            if _is_number(bound := schema.get(key)) and -sign * bound > MAX_BOUND:
                del schema[key]
                if _is_number(other := schema.get(inclusive, bound)):
                    schema[inclusive] = tighter(-sign * MAX_BOUND, other)


def _tighten(schema: dict[str, Any]) -> None:
    bounds = []
    for exclusive, inclusive, sign, tighter in _SIDES:
        if schema.get(exclusive) is True and inclusive in schema:  # as draft 4 spells it
            schema[exclusive] = schema.pop(inclusive)
        if not _is_number(bound := schema.get(exclusive)):
            continue
        if bound:
            bounds.append(Decimal(str(bound)))
        elif _is_number(other := schema.get(inclusive, 0)):
            schema[inclusive] = tighter(sign * NEAREST_TO_ZERO, other)
            del schema[exclusive]
    # With few places, a number cannot come too close to a bound. They may not reach between two finer bounds, though.
    if bounds and all(map(_is_coarse, bounds)):
        places = min(MAX_PLACES, FLOAT_DIGITS - 1 - max(bound.adjusted() for bound in bounds))
        schema.setdefault("multipleOf", float(f"1e-{max(places, 0)}"))


def _is_coarse(bound: Decimal) -> bool:
    scaled = bound.scaleb(MAX_PLACES - 1)
    return scaled.is_finite() and scaled == scaled.to_integral_value()


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)
