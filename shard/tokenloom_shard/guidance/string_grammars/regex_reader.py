"""Reads a regex in Rust's syntax. As in any other regex of a request, `\\d`, `\\w` and `\\s` are ASCII by default."""

from llguidance import regex_to_lark

from tokenloom_shard.guidance.string_grammars.scanner import Scanner
from tokenloom_shard.guidance.string_grammars.tree import Characters, Choice, Node, Series, hex_escape, literal

_ESCAPE = r"(?s)\\(?:[pPxuU]\{[^}]{1,100}\}|[pP].|x..|u.{4}|U.{8}|.)"


def read_regex(pattern: str, flags: str = "", ascii_classes: str = "dws") -> Node:
    """Give the tree of a regex that matches a whole text, or raise `ValueError`."""
    reader = _Reader(pattern, ascii_classes)
    node = reader.choice(set(flags))
    reader.expect(r"\Z", "no `)`")
    return node


class _Reader(Scanner):
    def __init__(self, pattern: str, ascii_classes: str) -> None:
        super().__init__(pattern, "regex")
        self._ascii_classes = ascii_classes

    def choice(self, flags: set[str]) -> Node:
        """Read the content of a group. `flags` is the group's own set, which `(?i)` and the like change."""
        options = [self._series(flags)]
        while self.take(r"\|"):
            options.append(self._series(flags))
        return Choice(options)

    def _series(self, flags: set[str]) -> Node:
        parts: list[Node] = []
        has_ended = False
        while True:
            if "x" in flags:
                self.take(r"(?:\s|#.*)*")
            if self.sees(r"[|)]|\Z"):
                return Series(parts)
            if change := self.take(r"\(\?([imsuxU]*)-?([imsuxU]*)\)"):
                flags.update(change[1])
                flags.difference_update(change[2])
            elif self.take(r"\$|\\[zZ]"):
                has_ended = True
            elif has_ended:
                self.fail("`$` may only come last")
            elif parts or not self.take(r"\^|\\A"):
                parts.append(self._repeated(self._atom(flags)))

    def _repeated(self, node: Node) -> Node:
        while repeat := self.take_repetition(node):
            node = repeat
            self.take(r"\?")  # a lazy repetition matches the same whole texts
        return node

    def _atom(self, flags: set[str]) -> Node:
        if self.sees(r"\(\?<?[=!]|\\[1-9bB<>A]|\^"):
            self.fail("look-around, back-references and boundaries are not supported")
        if opening := self.take(r"\((?:\?P?<\w+>|\?([imsuxU]*)-?([imsuxU]*):)?"):
            node = self.choice(flags.union(opening[1] or "").difference(opening[2] or ""))
            self.expect(r"\)", "`)`")
            return node
        if self.take(r"\."):
            return Characters(r"\x00-\x{10ffff}" if "s" in flags else r"^\n")
        members = self._class() if self.sees(r"\[") else self._escape()
        if members:
            return Characters(members, ignores_case="i" in flags)
        return literal(self.expect(r"[^?*+\\]", "a character")[0], ignores_case="i" in flags)

    def _escape(self) -> str:
        escape = self.take(_ESCAPE)
        if not escape:
            return ""
        if not escape[0][1].isalnum():
            return hex_escape(escape[0][1])
        return regex_to_lark(escape[0], self._ascii_classes)

    def _class(self) -> str:
        """Give a class of characters with its brackets, spelled so that it can stand in a Lark grammar."""
        pieces = [self.expect(r"\[\^?\]?", "`[`")[0]]
        while not self.take(r"\]"):
            if self.sees(r"\["):
                pieces.append(self._class())
            else:
                pieces.append(self._escape() or regex_to_lark(self.expect(r"[^\\]", "`]`")[0]))
        return "".join(pieces) + "]"
