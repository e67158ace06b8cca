"""Adjusts the numbers in a schema.

llguidance compares decimals exactly, so it allows 9.99999999999999999999 below an exclusive 10, which is read as 10.
It also allows 0 and -0 beside an exclusive 0.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple, TypeGuard

MAX_BOUND = 9 * 10**18  # llguidance counts in 64 bits
MAX_EXACT = 2**53  # and reads a constant as a float
NEAREST_TO_ZERO = 1e-20  # the next float would take hundreds of digits
MAX_PLACES = 9  # llguidance takes no finer `multipleOf`
FLOAT_DIGITS = 15


class _Side(NamedTuple):
    """Names the keywords that bound a number from below, or those that bound it from above."""

    exclusive: str
    inclusive: str
    inwards: int  # the sign of a move from the bound towards the numbers that it allows
    tighter: Callable[[float, float], float]


_SIDES = (_Side("exclusiveMinimum", "minimum", 1, max), _Side("exclusiveMaximum", "maximum", -1, min))


def adjust(schema: dict[str, Any], is_lenient: bool) -> None:
    for keyword in ("const", "enum"):
        inexact = _inexact_integer(schema.get(keyword))
        if inexact is not None and not is_lenient:
            raise ValueError(f"an integer in `{keyword}` may be at most 2^53; write {inexact} as a string")
    _clamp(schema)
    if schema.get("type") != "integer" and not schema.keys() & {"const", "enum"}:
        _tighten(schema)


def _inexact_integer(value: object) -> int | None:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(_inexact_integer, parts)), None)
    return value if isinstance(value, int) and abs(value) > MAX_EXACT else None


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
