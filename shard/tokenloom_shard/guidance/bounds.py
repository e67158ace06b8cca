"""Makes a schema's bounds on numbers and dates hold for whoever parses the reply.

llguidance compares decimals exactly, so it allows 9.99999999999999999999 below an exclusive 10, which a reader parses as
10. It also allows 0 and -0 beside an exclusive 0, and the year 0, 29 February in any year and second 60 in any minute.
"""

from decimal import Decimal
from typing import Any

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


def with_safe_bounds(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return list(map(with_safe_bounds, schema)) if isinstance(schema, list) else schema
    result = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: with_safe_bounds(part) for name, part in value.items()}
        else:
            result[key] = value if key in _DATA else with_safe_bounds(value)
    if result.get("type") != "integer" and not result.keys() & {"const", "enum"}:
        _tighten(result)
        if pattern := _PATTERNS.get(str(result.get("format"))):
            result.setdefault("pattern", pattern)
    return result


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


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
