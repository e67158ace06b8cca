"""Writes the parts of a grammar that have no recursion as terminals, which match the text that the model produces."""

import json
from collections.abc import Iterable, Sequence

from tokenloom_shard.guidance.rules import ANY_BYTES, ANYTHING, NOTHING
from tokenloom_shard.guidance.string_grammars.tree import (
    Characters,
    Choice,
    Grammar,
    Name,
    Node,
    Repeat,
    Series,
    Terminal,
    Text,
    hex_escape,
)

MAX_SETS = 1000  # each takes up to a millisecond
BACKSLASH = "\\"
_CONTROL_ESCAPES = {chr(code): json.dumps(chr(code))[2:-1] for code in range(32)}


class Lexemes:
    """Owns the terminals that have been written. Its methods give the name of one, or a literal."""

    def __init__(self, grammar: Grammar, quote: str, closing: str, banned: Sequence[str]) -> None:
        self.definitions: list[str] = []
        # Text that begins with this character may belong to the terminal being read, or to whatever follows it.
        self.ambiguous = BACKSLASH if quote else closing[:1]
        self._grammar = grammar
        self._closing = closing
        self._banned = " | ".join(map(string, banned))
        # For each character that needs an escape, what follows the backslash.
        self._escapes = _CONTROL_ESCAPES | {quote: quote, BACKSLASH: BACKSLASH} if quote else {}
        self._names: dict[str, str] = {}  # by their bodies
        self._written: dict[Node, str] = {}
        self._written_tails: dict[Node, str | None] = {}
        self._may_be_empty: dict[Node, bool] = {}
        self._sets: dict[str, list[str]] = {}  # the special members of each set of characters, by its regex

    def write(self, node: Node) -> str:
        if node not in self._written:
            self._written[node] = self._write(node)
        return self._written[node]

    def write_tail(self, node: Node) -> str | None:
        """Write what is left of the node's texts that begin with `ambiguous`, after that. None means there are none."""
        if node not in self._written_tails:
            self._written_tails[node] = self._write_tail(node)
        return self._written_tails[node]

    def followed_by(self, content: str, text: str) -> str:
        """Give a whole lexeme: the content, if it has nothing that is banned, and then the text."""
        if self._banned:
            content = self._define(f"{content} & ~({ANYTHING} ({self._banned}) {ANY_BYTES})")
        return self._define(f"{content} {string(text)}") if text else content

    def closed(self, content: str) -> str:
        return self.followed_by(content, self._closing)

    def may_be_empty(self, node: Node) -> bool:
        if node not in self._may_be_empty:
            self._may_be_empty[node] = self._find_if_empty(node)
        return self._may_be_empty[node]

    def _find_if_empty(self, node: Node) -> bool:
        match node:
            case Text():
                return not node.text
            case Characters():
                return False
            case Choice():
                return any(map(self.may_be_empty, node.parts))
            case Repeat():
                return node.least == 0 or self.may_be_empty(node.part)
        return all(map(self.may_be_empty, self._parts_in_order(node)))

    def _write(self, node: Node) -> str:
        match node:
            case Text():
                return string(self._escaped(node.text))
            case Characters():
                escapes = [string(BACKSLASH + escape) for escape in self._escapes_of(node)]
                without = "".join(map(hex_escape, self._escapes)) if escapes else ""
                return self._join(" | ", [f"/{node.regex(without)}/", *escapes])
            case Choice():
                return self._join(" | ", map(self.write, node.parts))
            case Repeat():
                return self._repeat(self.write(node.part), node.least, node.most)
        return self._join(" ", map(self.write, self._parts_in_order(node)))

    def _write_tail(self, node: Node) -> str | None:
        match node:
            case Text():
                text = self._escaped(node.text)
                return string(text[1:]) if text.startswith(self.ambiguous) else None
            case Characters() if self._escapes:
                return self._any_of(map(string, self._escapes_of(node)))
            case Characters():
                return NOTHING if self._special_members(node) else None
            case Choice():
                return self._any_of(map(self.write_tail, node.parts))
            case Repeat():
                tail = self.write_tail(node.part)
                if tail is None or node.most == 0:
                    return None
                others = self._repeat(self.write(node.part), max(node.least - 1, 0), node.most and node.most - 1)
                return self._join(" ", [tail, others])
        return self._tail_of_series(self._parts_in_order(node))

    def _tail_of_series(self, parts: Sequence[Node]) -> str | None:
        """The first character belongs to the first part, or to a later one if all before that are empty."""
        tail = None
        are_empty_so_far = True
        for part in parts:
            begun_earlier = tail and self._join(" ", [tail, self.write(part)])
            begun_here = self.write_tail(part) if are_empty_so_far else None
            tail = self._any_of([begun_earlier, begun_here])
            are_empty_so_far = are_empty_so_far and self.may_be_empty(part)
        return tail

    def _parts_in_order(self, node: Series | Name | Terminal) -> Sequence[Node]:
        if isinstance(node, Series):
            return node.parts
        if isinstance(node, Name):
            return [self._grammar.definitions[node.name]]
        return [self._grammar.ignored, node.part] if self._grammar.ignored else [node.part]

    def _escaped(self, text: str) -> str:
        return "".join(BACKSLASH + self._escapes[one] if one in self._escapes else one for one in text)

    def _escapes_of(self, node: Characters) -> list[str]:
        if not self._escapes:
            return []
        return [self._escapes[character] for character in self._special_members(node)]

    def _special_members(self, node: Characters) -> list[str]:
        """Give those in the set that need an escape, or that are `ambiguous`."""
        regex = node.regex()
        if regex not in self._sets:
            if len(self._sets) == MAX_SETS:
                raise ValueError(f"its grammar may have {MAX_SETS} different classes of characters")
            self._sets[regex] = list(filter(node.has, self._escapes or self.ambiguous))
        return self._sets[regex]

    def _repeat(self, part: str, least: int, most: int | None) -> str:
        if most == 0:
            return NOTHING
        return self._define(f"{part}{{{least},{'' if most is None else most}}}")

    def _any_of(self, options: Iterable[str | None]) -> str | None:
        present = list(filter(None, options))
        return self._join(" | ", present) if present else None

    def _join(self, operator: str, parts: Iterable[str]) -> str:
        listed = list(parts) or [NOTHING]
        return listed[0] if len(listed) == 1 else self._define(operator.join(listed))

    def _define(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = f"T{len(self._names)}"
            self.definitions.append(f"{self._names[body]}: {body}")
        return self._names[body]


def string(text: str) -> str:
    """Write a Lark literal, which may not hold a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
