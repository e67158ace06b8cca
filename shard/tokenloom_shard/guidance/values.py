"""Writes the values that fit a schema, where llguidance cannot: with keys in any order, or not as JSON."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from llguidance import regex_to_lark

from tokenloom_shard.guidance import string_patterns
from tokenloom_shard.guidance.members import Member, Members
from tokenloom_shard.guidance.rules import ANYTHING, NOTHING, Rules
from tokenloom_shard.guidance.scalars import Scalars
from tokenloom_text.shapes import Schemas, Shape, Shapes

LOOKAHEAD = 3  # the levels of required properties in which an object is seen to be impossible
BARE_KEY = r"[^\s:=,(){}\[\]<][^\n:=,(){}\[\]<]*"


class Settings(NamedTuple):
    is_lenient: bool
    any_order: bool
    whitespace: str  # a pattern for what may stand after an opening, a comma or a colon, and before a closing
    is_python: bool = False  # whether Python's spellings are allowed beside JSON's
    delimiter: str | None = None  # stands for the quotes of strings; keys then need none


class Pairs(NamedTuple):
    """How the members of an object are written. Every text here is a Lark expression."""

    listed_key: Callable[[str], str]
    other_key: Callable[[str | None, Sequence[str]], str]  # given a terminal to match, and the keys not to be
    after_key: Callable[[list[Shape]], str]
    separator: str
    closing: str


class Values:
    """Writes the values within one schema. A value's rule is named at once, and defined by `finish`."""

    def __init__(self, rules: Rules, shapes: Shapes, settings: Settings) -> None:
        self.scalars = Scalars(rules, settings.is_lenient, settings.is_python, settings.delimiter)
        self._rules = rules
        self._shapes = shapes
        self._settings = settings
        self._space = f"/{regex_to_lark(settings.whitespace, 'dws')}/?" if settings.whitespace else ""
        self._names: dict[Shape, str] = {}  # of the rules of arrays and objects
        self._undefined: list[Shape] = []
        self._scalars: dict[Shape, str | None] = {}
        self._possible: dict[tuple[Shape, int], bool] = {}

    def finish(self) -> None:
        while self._undefined:
            shape = self._undefined.pop()
            self._rules.define(self._names[shape], self._array(shape) if shape.type == "array" else self._object(shape))

    def possible(self, schemas: Schemas, lookahead: int = LOOKAHEAD) -> list[Shape]:
        """Give the schemas' shapes, less those that no value can have."""
        return [shape for shape in self._shapes.of(schemas) if self._is_possible(shape, lookahead)]

    def write(self, shapes: list[Shape]) -> str:
        return self._rules.either(map(self._shape, shapes))

    def opening(self, text: str) -> str:
        return self._rules.terminal(f'"{text}" {self._space}')

    def closing(self, text: str) -> str:
        last_comma = '","?' if self._settings.is_python else ""
        return self._rules.terminal(f'{last_comma} {self._space} "{text}"')

    def members(self, shape: Shape, pairs: Pairs) -> str:
        """Write what follows the opening of an object."""
        listed = []
        for key in shape.keys:
            shapes = self.possible(self._shapes.property(shape, key))
            is_required = key in shape.required
            if shapes or is_required:
                after_key = pairs.after_key(shapes or self.possible([]))
                listed.append(Member(f"{pairs.listed_key(key)} {after_key}", is_required))
        least, most = shape.bounds("Properties")
        num_required = len(shape.required)
        other = self._other_member(shape, pairs) if most > num_required else None
        if most <= num_required:
            listed = [member for member in listed if member.is_required]
        members = Members(listed, other, pairs.separator, pairs.closing, least - num_required, most - num_required)

        is_bounded = least > num_required or num_required < most < (math.inf if other else len(listed))
        can_count = not other if self._settings.any_order else not members.num_optional
        if is_bounded and listed and not can_count and not self._settings.is_lenient:
            raise ValueError("`minProperties` and `maxProperties` cannot be enforced beside these `properties`")
        return members.in_any_order(self._rules) if self._settings.any_order else members.in_order(self._rules)

    def bare_key(self, condition: str | None, listed: Sequence[str], pattern: str = BARE_KEY) -> str:
        return self.scalars.unlisted(f"/{regex_to_lark(pattern, '')}/ & {condition or ANYTHING}", listed)

    def _other_member(self, shape: Shape, pairs: Pairs) -> str | None:
        """Write any member whose key the schema does not name."""
        conditions: dict[str | None, str | None] = {}
        for pattern in shape.key_patterns:
            if terminal := string_patterns.containing(pattern):
                conditions[pattern] = terminal
        patterns = " | ".join(filter(None, conditions.values()))
        conditions[None] = f"~({patterns})" if patterns else None
        options = []
        for matched, condition in conditions.items():
            if shapes := self.possible(shape.unlisted(matched)):
                options.append(f"{pairs.other_key(condition, list(shape.keys))} {pairs.after_key(shapes)}")
        return self._rules.either(options) if options else None

    def _is_possible(self, shape: Shape, lookahead: int) -> bool:
        if shape.type == "string":
            return self.scalars.is_possible(shape)
        if shape.type not in ("array", "object"):
            return self._scalar(shape) is not None
        if (shape, lookahead) not in self._possible:
            if shape.type == "array":
                least, most = shape.bounds("Items")
                needed = [shape.item(index) for index in range(min(least, shape.num_prefix_items + 1))]
            else:
                least, most = shape.bounds("Properties")
                least = max(least, len(shape.required))
                needed = [self._shapes.property(shape, key) for key in shape.required]
            has_parts = lookahead == 0 or all(self.possible(schemas, lookahead - 1) for schemas in needed)
            self._possible[shape, lookahead] = least <= most and has_parts
        return self._possible[shape, lookahead]

    def _scalar(self, shape: Shape) -> str | None:
        if shape not in self._scalars:
            self._scalars[shape] = self.scalars.write(shape)
        return self._scalars[shape]

    def _shape(self, shape: Shape) -> str:
        if shape.type not in ("array", "object"):
            return self._scalar(shape) or NOTHING
        if shape not in self._names:
            self._names[shape] = self._rules.new_name()
            self._undefined.append(shape)
        return self._names[shape]

    def _array(self, shape: Shape) -> str:
        least, most = shape.bounds("Items")
        first_items = []
        for index in range(int(min(shape.num_prefix_items, most))):
            shapes = self.possible(shape.item(index))
            if not shapes:
                most = index
                break
            first_items.append(self.write(shapes))
        num_first = len(first_items)
        shapes = self.possible(shape.item(num_first)) if most > num_first else []
        comma, closing = self.opening(","), self.closing("]")
        other = self.write(shapes) if shapes else None
        rest = Members([], other, comma, closing, least - num_first, most - num_first)
        if not first_items:
            return f"{self.opening('[')} {rest.in_order(self._rules)}"
        # The last of the first items leads the others, as a required member would.
        items = replace(rest, listed=[Member(first_items[-1], is_required=True)]).in_order(self._rules)
        for index in reversed(range(1, num_first)):
            after = [f"{comma} {items}", closing] if index >= least else [f"{comma} {items}"]
            items = f"{first_items[index - 1]} {self._rules.either(after)}"
        return f"{self.opening('[')} {self._rules.either([items] if least else [items, closing])}"

    def _object(self, shape: Shape) -> str:
        def after_key(shapes: list[Shape]) -> str:
            return f"{self.opening(':')} {self.write(shapes)}"

        pairs = Pairs(self._listed_key, self._other_key, after_key, self.opening(","), self.closing("}"))
        return f"{self.opening('{')} {self.members(shape, pairs)}"

    def _listed_key(self, key: str) -> str:
        if self._settings.delimiter and re.fullmatch(BARE_KEY, key):
            return self._rules.literal(key)
        return self.scalars.quoted_constant(key)

    def _other_key(self, condition: str | None, listed: Sequence[str]) -> str:
        quoted = self.scalars.quoted_key(condition, listed)
        return self._rules.either([quoted, self.bare_key(condition, listed)]) if self._settings.delimiter else quoted
