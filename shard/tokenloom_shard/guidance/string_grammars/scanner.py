"""What the readers of Lark and of regexes share."""

import re
from typing import NoReturn

from tokenloom_shard.guidance.string_grammars.tree import Node, Repeat

_COUNTS_BY_OPERATOR = {"?": (0, 1), "*": (0, None), "+": (1, None)}
MAX_COUNT = 100_000


class Scanner:
    """Owns a reader's place in its text."""

    def __init__(self, text: str, language: str) -> None:
        self._text = text
        self._language = language
        self._position = 0

    def sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._position)

    def take(self, pattern: str) -> re.Match[str] | None:
        match = self.sees(pattern)
        if match:
            self._position = match.end()
        return match

    def expect(self, pattern: str, description: str) -> re.Match[str]:
        return self.take(pattern) or self.fail(f"expected {description}")

    def take_repetition(self, node: Node) -> Repeat | None:
        """Read one of `?`, `*`, `+` and `{m,n}`, if that comes next."""
        if operator := self.take(r"[?*+]"):
            return Repeat(node, *_COUNTS_BY_OPERATOR[operator[0]])
        counts = self.take(r"\{ *+(?=[\d,])(\d{0,9}) *+(,?) *+(\d{0,9}) *\}")
        if not counts:
            return None
        least, comma, most = counts.groups()
        return self.repeat(node, least or "0", most if comma else least)

    def repeat(self, node: Node, least: str, most: str) -> Repeat:
        if not int(least) <= int(most or least) <= MAX_COUNT:
            self.fail(f"a repetition's counts must rise, and be at most {MAX_COUNT}")
        return Repeat(node, int(least), int(most) if most else None)

    def fail(self, problem: str) -> NoReturn:
        line = self._text.count("\n", 0, self._position) + 1
        following = self._text[self._position : self._position + 30].partition("\n")[0]
        place = f"before `{following}`" if following else "at the end"
        raise ValueError(f"in line {line} of its {self._language}, {place}: {problem}")
