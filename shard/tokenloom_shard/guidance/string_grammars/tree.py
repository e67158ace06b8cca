"""The tree that a Lark grammar or a regex is read into. Nodes compare by identity, so they are cheap to look up."""

import graphlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pydantic_core import SchemaError, SchemaValidator, core_schema


@dataclass(eq=False)
class Text:
    text: str


@dataclass(eq=False)
class Characters:
    """Matches one character of a set."""

    members: str  # as between the brackets of a class in Rust's syntax
    ignores_case: bool = False

    def regex(self, without: str = "") -> str:
        members = f"[{self.members}]--[{without}]" if without else self.members
        return f"(?i:[{members}])" if self.ignores_case else f"[{members}]"

    def has(self, character: str) -> bool:
        return self._validator.isinstance_python(character)

    @cached_property
    def _validator(self) -> SchemaValidator:
        """Pydantic has the same regex library as llguidance, and Python's own reads classes differently."""
        try:
            return SchemaValidator(core_schema.str_schema(pattern=self.regex(), regex_engine="rust-regex"))
        except SchemaError:
            raise ValueError(f"its grammar has an invalid class of characters: {self.members[:100]}") from None


@dataclass(eq=False)
class Series:
    parts: list["Node"]


@dataclass(eq=False)
class Choice:
    parts: list["Node"]


@dataclass(eq=False)
class Repeat:
    part: "Node"
    least: int
    most: int | None


@dataclass(eq=False)
class Name:
    """Refers to a rule or a terminal."""

    name: str


@dataclass(eq=False)
class Terminal:
    """Marks a terminal where a rule uses it. What the grammar ignores may come before it, and not within it."""

    part: "Node"


Node = Text | Characters | Series | Choice | Repeat | Name | Terminal


@dataclass
class Grammar:
    start: Node
    definitions: dict[str, Node]
    ignored: Node | None = None  # matches a whole run of what `%ignore` lists

    def is_recursive(self) -> bool:
        """Raise `ValueError` if a name is undefined, or if a terminal refers to a rule or to itself."""
        uses = {name: set(_names_in(node)) for name, node in self.definitions.items()}
        ignored_names = set(_names_in(self.ignored)) if self.ignored else set()
        if undefined := set(_names_in(self.start)).union(ignored_names, *uses.values()) - uses.keys():
            raise ValueError(f"its grammar does not define `{min(undefined)[:100]}`")
        terminal_uses = {name: used for name, used in uses.items() if is_terminal_name(name)}
        if not all(map(is_terminal_name, ignored_names.union(*terminal_uses.values()))) or _has_cycle(terminal_uses):
            raise ValueError("a terminal in its grammar refers to a rule, or to itself")
        return _has_cycle(uses)


def is_terminal_name(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def hex_escape(character: str) -> str:
    """Spell a character so that it means itself anywhere in a regex."""
    return f"\\x{{{ord(character):x}}}"


def literal(text: str, ignores_case: bool) -> Node:
    if ignores_case:
        return Series([Characters(hex_escape(character), ignores_case=True) for character in text])
    return Text(text)


def _names_in(node: Node) -> Iterator[str]:
    match node:
        case Name():
            yield node.name
        case Series() | Choice():
            for part in node.parts:
                yield from _names_in(part)
        case Repeat() | Terminal():
            yield from _names_in(node.part)


def _has_cycle(uses: dict[str, set[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False
