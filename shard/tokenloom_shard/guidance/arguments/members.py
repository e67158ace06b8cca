"""Writes which members an object may have, and in what order, however each member is written.

Any order needs llguidance's parametric rules, whose one parameter has 64 bits: a bit for each key that has come.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom_shard.guidance.rules import Rules

NUM_BITS = 64
COUNTER_BITS = 12  # count the required keys that have no bit of their own
MAX_REPEATS = 10**6  # a greater bound is no bound, since no reply is that long


class Member(NamedTuple):
    expression: str
    is_required: bool


@dataclass(frozen=True)
class Members:
    """What follows the opening of an object or an array. Every text here is a Lark expression."""

    listed: list[Member]
    other: str | None  # any member that is not listed; it may come many times
    separator: str
    closing: str
    least: int = 0  # of the members that are not required
    most: float = math.inf

    @property
    def num_optional(self) -> int:
        return sum(not member.is_required for member in self.listed)

    def in_order(self, rules: Rules) -> str:
        """Write the listed members in their order, and then the others. The bounds hold if none is optional."""
        least, most = (0, math.inf) if self.num_optional else (self.least, self.most)
        # `first` is the rest of the object if no member has come yet, and `later` if one has.
        first = later = self.closing
        if self.other and most > 0:
            another = rules.rule(f"{self.separator} {self.other}")
            later = f"{repeat(another, least, most)} {self.closing}"
            first = f"{self.other} {repeat(another, least - 1, most - 1)} {self.closing}"
            if least <= 0:
                first = rules.either([first, self.closing])
        for member in reversed(self.listed):
            present = f"{member.expression} {later}"
            if member.is_required:
                first = present
                later = rules.rule(f"{self.separator} {present}")
            else:
                first = rules.either([present, first])
                later = rules.either([f"{self.separator} {present}", later])
        return first

    def in_any_order(self, rules: Rules) -> str:
        """Write the members in any order. The bounds hold if there are no others.

        Required members get the bits first. One that gets none keeps its order among those like it, and an optional
        member that gets none may come twice.
        """
        if not self.listed or (len(self.listed) == 1 and not self.other and self.least <= 0 < self.most):
            return self.in_order(rules)
        required = [member.expression for member in self.listed if member.is_required]
        optional = [member.expression for member in self.listed if not member.is_required]
        num_bits = NUM_BITS if len(required) <= NUM_BITS else NUM_BITS - COUNTER_BITS
        tracked = [*required, *optional][:num_bits]
        counted = required[num_bits:]
        repeatable = optional[max(num_bits - len(required), 0) :] + ([self.other] if self.other else [])
        if len(counted) >= 2**COUNTER_BITS:
            raise ValueError(f"an object may have {num_bits + 2**COUNTER_BITS - 1} required properties")

        counter = f"[{num_bits}:{NUM_BITS}]"
        optional_bits = f"[{len(required)}:{len(tracked)}]"
        is_whole = [f"is_ones([0:{min(len(required), num_bits)}])"] if required else []
        is_full = [f"is_ones([0:{len(tracked)}])"]
        has_room = []
        if counted:
            is_whole.append(f"eq({counter}, {len(counted)})")
            is_full = is_whole
        is_bounded = bool(optional) and not repeatable
        if is_bounded and self.least > 0:
            is_whole = [*is_whole, f"bit_count_ge({optional_bits}, {min(self.least, len(optional))})"]
        if is_bounded and self.most < len(optional):
            has_room = [f"bit_count_lt({optional_bits}, {self.most})"]
            is_full = [*is_whole, f"not({has_room[0]})"]

        # `member` is a member with a bit or a count, and all after it. `later` is what follows any member. Repeatable
        # members go in loops, since the time to follow these two rules grows with the square of their depth.
        member, later = rules.new_name(), rules.new_name()
        loop = rules.rule(f"({self.separator} {rules.either(repeatable)})*") if repeatable else ""
        options = []
        for bit, one in enumerate(tracked):
            conditions = [f"bit_clear({bit})", *(has_room if bit >= len(required) else [])]
            options.append(f"{one} {loop} {later}::set_bit({bit}) {_when(conditions)}")
        for place, one in enumerate(counted):
            options.append(f"{one} {loop} {later}::incr({counter}) %if eq({counter}, {place})")
        rules.define(f"{member}::_", " | ".join(options))
        another = f"{self.separator} {member}::_ %if not({_all_of(is_full)})"
        rules.define(f"{later}::_", f"{another} | {self.closing} {_when(is_whole)}")

        beginnings = [f"{member}::0x0"]
        if repeatable:
            beginnings.append(f"{rules.either(repeatable)} {loop} {later}::0x0")
        if not is_whole:
            beginnings.append(self.closing)
        return rules.either(beginnings)


def repeat(expression: str, least: int, most: float) -> str:
    least = max(least, 0)
    if most > MAX_REPEATS:
        return f"{expression}{{{least},}}" if least else f"{expression}*"
    return f"{expression}{{{least},{most}}}" if most > 0 else '""'


def _when(conditions: list[str]) -> str:
    return f"%if {_all_of(conditions)}" if conditions else ""


def _all_of(conditions: list[str]) -> str:
    first, *others = conditions
    return f"and({first}, {_all_of(others)})" if others else first
