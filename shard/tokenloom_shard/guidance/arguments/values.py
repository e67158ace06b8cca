"""Writes the values that fit a schema, where llguidance cannot: with keys in any order, or not as JSON."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llguidance import regex_to_lark

from tokenloom_shard.guidance.arguments import string_patterns
from tokenloom_shard.guidance.arguments.members import Member, Members
from tokenloom_shard.guidance.arguments.scalars import Scalars
from tokenloom_shard.guidance.rules import NOTHING, Rules
from tokenloom_text.shapes import Schemas, Shape, Shapes

ANY_OBJECT = {"type": "object"}
LOOKAHEAD = 3  # the levels of required properties in which an object is seen to be impossible
BARE_KEY = r"[^\s:=,(){}\[\]<][^\n:=,(){}\[\]<]*"


class Settings(NamedTuple):
    is_lenient: bool
    any_order: bool
    whitespace: str  # a pattern for what may stand after an opening, a comma or a colon, and before a closing
    is_python: bool = False  # whether Python's spellings are allowed beside JSON's
    delimiter: str | None = None  # stands for the quotes of strings; keys then need none


WritePair = Callable[[str, list[Shape]], str]  # given the expression for a key, and the shapes of its value


class Pairs(NamedTuple):
    """How the members of an object are written. Every text here is a Lark expression."""

    listed_key: Callable[[str], str | None]  # gives None for a key that the notation cannot write
    other_key: Callable[[str | None, Sequence[str]], str]  # given a terminal to match, and the keys not to be
    pair: WritePair
    separator: str
    closing: str


class Values:
    """Writes the values within one schema, with braces and brackets. Other notations replace parts of that.

    The rule of an array or an object is named at once and defined later, since a schema may refer to itself.
    """

    def __init__(self, rules: Rules, shapes: Shapes, settings: Settings) -> None:
        self._scalars = Scalars(rules, settings.is_lenient, settings.is_python, settings.delimiter)
        self._rules = rules
        self._shapes = shapes
        self._settings = settings
        self._space = f"/{regex_to_lark(settings.whitespace, 'dws')}/?" if settings.whitespace else ""
        self._names: dict[Shape, str] = {}  # of the rules of arrays and objects
        self._undefined: list[Shape] = []
        self._scalar_expressions: dict[Shape, str | None] = {}
        self._known_possible: dict[tuple[Shape, int], bool] = {}

    def write(self, schemas: Schemas) -> str:
        """Write a call's arguments, with every value within them, or raise `ValueError`."""
        shapes = self._possible(schemas)
        if not shapes and not self._settings.is_lenient:
            raise ValueError("no arguments fit the schema")
        expression = self._arguments(shapes or self._possible([ANY_OBJECT]))
        while self._undefined:
            shape = self._undefined.pop()
            self._rules.define(self._names[shape], self._array(shape) if shape.type == "array" else self._object(shape))
        return expression

    def _arguments(self, shapes: list[Shape]) -> str:
        return self._value(shapes)

    def _possible(self, schemas: Schemas, lookahead: int = LOOKAHEAD) -> list[Shape]:
        """Give the schemas' shapes, less those that no value can have."""
        return [shape for shape in self._shapes.of(schemas) if self._is_possible(shape, lookahead)]

    def _value(self, shapes: list[Shape]) -> str:
        return self._rules.either(map(self._shape, shapes))

    def _opening(self, text: str) -> str:
        return self._rules.terminal(f'"{text}" {self._space}')

    def _closing(self, text: str) -> str:
        last_comma = '","?' if self._settings.is_python else ""
        return self._rules.terminal(f'{last_comma} {self._space} "{text}"')

    def _members(self, shape: Shape, pairs: Pairs) -> str:
        """Write what follows the opening of an object."""
        listed = []
        for key in shape.keys:
            shapes = self._possible(self._shapes.property(shape, key))
            is_required = key in shape.required
            written_key = pairs.listed_key(key)
            if written_key is None and not self._settings.is_lenient:
                raise ValueError(f"this model cannot write the name of the argument {key[:100]!r}")
            if written_key and (shapes or is_required):
                listed.append(Member(pairs.pair(written_key, shapes or self._possible([])), is_required))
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
            if shapes := self._possible(shape.unlisted(matched)):
                options.append(pairs.pair(pairs.other_key(condition, list(shape.keys)), shapes))
        return self._rules.either(options) if options else None

    def _is_possible(self, shape: Shape, lookahead: int) -> bool:
        if shape.type == "string":
            return self._scalars.is_possible(shape)
        if shape.type not in ("array", "object"):
            return self._scalar(shape) is not None
        if (shape, lookahead) not in self._known_possible:
            if shape.type == "array":
                least, most = shape.bounds("Items")
                needed = [shape.item(index) for index in range(min(least, shape.num_prefix_items + 1))]
            else:
                least, most = shape.bounds("Properties")
                least = max(least, len(shape.required))
                needed = [self._shapes.property(shape, key) for key in shape.required]
            has_parts = lookahead == 0 or all(self._possible(schemas, lookahead - 1) for schemas in needed)
            self._known_possible[shape, lookahead] = least <= most and has_parts
        return self._known_possible[shape, lookahead]

    def _scalar(self, shape: Shape) -> str | None:
        if shape not in self._scalar_expressions:
            self._scalar_expressions[shape] = self._scalars.write(shape)
        return self._scalar_expressions[shape]

    def _shape(self, shape: Shape) -> str:
        if shape.type not in ("array", "object"):
            return self._scalar(shape) or NOTHING
        if shape not in self._names:
            self._names[shape] = self._rules.new_name()
            self._undefined.append(shape)
        return self._names[shape]

    def _array(self, shape: Shape) -> str:
        return f"{self._opening('[')} {self._items(shape, self._value, self._opening(','), self._closing(']'))}"

    def _items(self, shape: Shape, write_item: Callable[[list[Shape]], str], separator: str, closing: str) -> str:
        """Write what follows the opening of an array."""
        rules = self._rules
        least, most = shape.bounds("Items")
        first_items = []
        for index in range(int(min(shape.num_prefix_items, most))):
            shapes = self._possible(shape.item(index))
            if not shapes:
                most = index
                break
            first_items.append(write_item(shapes))
        num_first = len(first_items)
        shapes = self._possible(shape.item(num_first)) if most > num_first else []
        other = write_item(shapes) if shapes else None
        # The last of the first items leads the others, as a required member would.
        leading = [Member(item, is_required=True) for item in first_items[-1:]]
        items = Members(leading, other, separator, closing, least - num_first, most - num_first).in_order(rules)
        for index in reversed(range(1, num_first)):
            after = [f"{separator} {items}", closing] if index >= least else [f"{separator} {items}"]
            items = f"{first_items[index - 1]} {rules.either(after)}"
        return rules.either([items, closing]) if first_items and not least else items

    def _object(self, shape: Shape) -> str:
        def pair(key: str, shapes: list[Shape]) -> str:
            return f"{key} {self._opening(':')} {self._value(shapes)}"

        pairs = Pairs(self._listed_key, self._other_key, pair, self._opening(","), self._closing("}"))
        return f"{self._opening('{')} {self._members(shape, pairs)}"

    def _listed_key(self, key: str) -> str:
        if self._settings.delimiter and re.fullmatch(BARE_KEY, key):
            return self._rules.literal(key)
        return self._scalars.quoted_constant(key)

    def _other_key(self, condition: str | None, listed: Sequence[str]) -> str:
        quoted = self._scalars.quoted_key(condition, listed)
        if not self._settings.delimiter:
            return quoted
        return self._rules.either([quoted, self._scalars.bare_key(BARE_KEY, condition, listed)])


class KeywordValues(Values):
    """Writes arguments as Python's keyword arguments."""

    def _arguments(self, shapes: list[Shape]) -> str:
        def listed_key(key: str) -> str:
            is_bare = re.fullmatch(BARE_KEY, key) and key[0] not in "'\""
            return self._rules.literal(key) if is_bare else self._scalars.quoted_constant(key)

        def other_key(condition: str | None, listed: Sequence[str]) -> str:
            return self._scalars.bare_key(r"[\w$-][\w$.-]*", condition, listed)

        def pair(key: str, shapes: list[Shape]) -> str:
            return f'{key} "=" {self._value(shapes)}'

        pairs = Pairs(listed_key, other_key, pair, self._opening(","), self._closing(")"))
        return f"{self._opening('(')} {self._rules.either(self._members(shape, pairs) for shape in shapes)}"
