"""Writes arguments that stand between tags, where a string has no quotes."""

from collections.abc import Sequence

from tokenloom_shard.guidance.arguments.scalars import Scalars, may_hold_markers
from tokenloom_shard.guidance.arguments.values import Pairs, Settings, Values, WritePair
from tokenloom_shard.guidance.rules import NOTHING, Rules
from tokenloom_text import notations
from tokenloom_text.shapes import Shape, Shapes

_GAP = rf"/[ \t\n]{{1,{notations.MAX_GAP}}}/?"


class TaggedValues(Values):
    """Writes arguments as pairs between tags. Each pair takes the whitespace that follows it."""

    def __init__(self, rules: Rules, shapes: Shapes, settings: Settings, notation: notations.Tagged) -> None:
        super().__init__(rules, shapes, settings)
        self._notation = notation

    def _arguments(self, shapes: list[Shape]) -> str:
        pairs = _tag_pairs(self._rules, self._scalars, self._notation.key_end, self._pair, closing=NOTHING)
        return f"{_GAP} {self._rules.either(self._members(shape, pairs) for shape in shapes)}"

    def _pair(self, key: str, shapes: list[Shape]) -> str:
        rules, notation = self._rules, self._notation
        by_label: dict[str, list[Shape]] = {}
        for shape in shapes:
            by_label.setdefault(notation.after_key_of(shape.type), []).append(shape)
        before_value = f"{_GAP} {rules.constant(notation.before_value)}" if notation.before_value else ""
        options = [
            f"{rules.constant(after_key)} {before_value} {self._tagged_value(labelled)} {_GAP}"
            for after_key, labelled in by_label.items()
        ]
        return f"{rules.constant(notation.before_key)} {key} {rules.either(options)}"

    def _tagged_value(self, shapes: list[Shape]) -> str:
        """Write a value and the tag that ends it."""
        strings = [shape for shape in shapes if shape.type == "string"]
        others = [shape for shape in shapes if shape.type != "string"]
        if any(map(_is_any_string, strings)):  # it covers the text of every other value
            return self._string(next(filter(_is_any_string, strings)))
        # The lexer gives up a value that a string could go on from. So short ones share the string's lexeme, and a
        # string may not begin as a long one does.
        words = [word for shape in others if (word := self._scalars.word(shape))]
        openings = [notations.BRACKETS[shape.type] for shape in others if shape.type in notations.BRACKETS]
        options = [self._string(shape, openings if shape.values is None else [], words) for shape in strings]
        if others:
            options.append(f"{self._value(others)} {self._rules.constant(self._notation.after_value)}")
        return self._rules.either(options)

    def _string(self, shape: Shape, openings: Sequence[str] = (), words: Sequence[str] = ()) -> str:
        rules, notation = self._rules, self._notation
        options = []
        not_first = list(openings)
        if notation.has_cdata:
            not_first.append(notations.CDATA)
            wrapped = self._scalars.bare_string(shape, notations.END_CDATA + notation.after_value)
            options.append(f"{rules.constant(notations.CDATA)} {wrapped}")
        if notation.empty_value:
            not_first.append(notation.empty_value)
            if _is_any_string(shape):
                options.append(rules.constant(notation.empty_value))
        return rules.either(
            [*options, self._scalars.bare_string(shape, notation.after_value, words, excludes_first=not_first)]
        )


class ElementValues(Values):
    """Writes arguments as elements within elements. A value takes the beginning of its closing tag."""

    def __init__(self, rules: Rules, shapes: Shapes, settings: Settings, notation: notations.Elements) -> None:
        super().__init__(rules, shapes, settings)
        self._notation = notation
        self._closing_tag = rules.constant(notation.closing)

    def _arguments(self, shapes: list[Shape]) -> str:
        def pair(key: str, shapes: list[Shape]) -> str:
            return f"{self._element(key, shapes)} {_GAP}"

        pairs = _tag_pairs(self._rules, self._scalars, ">", pair, closing=NOTHING)
        return f"{_GAP} {self._rules.either(self._members(shape, pairs) for shape in shapes)}"

    def _object(self, shape: Shape) -> str:
        return self._members(shape, _tag_pairs(self._rules, self._scalars, ">", self._element, self._closing_tag))

    def _array(self, shape: Shape) -> str:
        name = self._rules.literal(self._notation.item)
        return self._items(shape, lambda shapes: self._element(name, shapes), separator="", closing=self._closing_tag)

    def _element(self, name: str, shapes: list[Shape]) -> str:
        notation = self._notation
        words = [word for shape in shapes if (word := self._scalars.word(shape))]
        options = []
        for shape in shapes:
            if shape.type == "string":
                options.append(self._scalars.bare_string(shape, notation.closing, words, excludes=[notation.prefix]))
            elif shape.type in notations.BRACKETS:
                options.append(self._value([shape]))
            else:
                options.append(f"{self._value([shape])} {self._closing_tag}")
            if shape.type == "null":
                options.append(self._closing_tag)
        return f'{self._rules.constant(notation.opening)} {name} ">" {self._rules.either(options)} {name} ">"'


def _tag_pairs(rules: Rules, scalars: Scalars, key_end: str, pair: WritePair, closing: str) -> Pairs:
    """Describe members whose keys stand bare within a tag, up to `key_end`."""

    def listed_key(key: str) -> str | None:
        return None if key_end in key or key.startswith("/") else rules.literal(key)

    def other_key(condition: str | None, listed: Sequence[str]) -> str:
        stop = f"\\x{{{ord(key_end[0]):x}}}"
        return scalars.bare_key(rf"[^<>\n{stop}/][^<>\n{stop}]*", condition, listed)

    return Pairs(listed_key, other_key, pair, separator="", closing=closing)


def _is_any_string(shape: Shape) -> bool:
    return may_hold_markers(shape) and shape.bounds("Length")[0] == 0
