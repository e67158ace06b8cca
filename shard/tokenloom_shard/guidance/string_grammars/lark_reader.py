"""Reads a Lark grammar: rules, terminals, `%ignore`, and `%import` from `common`."""

import json
import re

from tokenloom_shard.guidance.string_grammars.regex_reader import read_regex
from tokenloom_shard.guidance.string_grammars.scanner import Scanner
from tokenloom_shard.guidance.string_grammars.tree import (
    Characters,
    Choice,
    Grammar,
    Name,
    Node,
    Repeat,
    Series,
    Terminal,
    hex_escape,
    is_terminal_name,
    literal,
)

_NAME = r"_*[A-Za-z](?:\w|-(?!>))*"
_STRING = r'"((?:[^"\\\n]|\\.)*+)"'
_BLANK = r"(?:[ \t\r]|\\\n|(?:#|//).*+)*+"  # within a line
_BLANK_LINES = rf"(?:{_BLANK}\n)*+{_BLANK}"

_DECIMAL = r"\d+\.\d*|\.\d+"
_EXPONENT = r"[eE][-+]?\d+"
_FLOAT = rf"\d+{_EXPONENT}|({_DECIMAL})({_EXPONENT})?"
_COMMON_TERMINALS = {
    "DIGIT": r"\d",
    "HEXDIGIT": r"[\dA-Fa-f]",
    "INT": r"\d+",
    "SIGNED_INT": r"[-+]?\d+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": rf"[-+]?({_FLOAT})",
    "NUMBER": rf"\d+|{_FLOAT}",
    "SIGNED_NUMBER": rf"[-+]?(\d+|{_FLOAT})",
    "ESCAPED_STRING": r'"(\\.|[^"\\\n])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "WS_INLINE": r"[\t ]+",
    "WS": r"[\t\n\f\r ]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\n|\r\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": "--.*",
}


def read_lark(text: str) -> Grammar:
    """Give the grammar's tree, or raise `ValueError`."""
    return _Reader(text).grammar()


class _Reader(Scanner):
    def __init__(self, text: str) -> None:
        super().__init__(text, "grammar")
        self._definitions: dict[str, Node] = {}
        self._ignored: list[Node] = []

    def take(self, pattern: str) -> re.Match[str] | None:
        """Also pass over the blanks and comments that follow."""
        match = super().take(pattern)
        super().take(_BLANK)
        return match

    def grammar(self) -> Grammar:
        self.take(_BLANK_LINES)
        while not self.sees(r"\Z"):
            self._statement()
            self.expect(r"\n|\Z", "the end of the line")
            self.take(_BLANK_LINES)
        ignored = Repeat(Choice(self._ignored), 0, None) if self._ignored else None
        start = Series([Name("start"), Terminal(Series([]))])  # the empty terminal allows ignored text at the end
        return Grammar(start, self._definitions, ignored)

    def _statement(self) -> None:
        if self.take(r"%ignore\b"):
            self._ignored.append(self._choice(is_in_rule=False))
        elif self.take(r"%import\b"):
            self._import()
        elif not self.take(r"%llguidance *\{\s*\}"):
            name = self.expect(rf"[?!]{{0,2}}({_NAME})", "a rule, a terminal, `%import` or `%ignore`")[1]
            self.take(r"\.-?\d+")  # a priority only chooses among the parses of one text
            self.expect(":", "`:`")
            self._define(name, self._choice(is_in_rule=not is_terminal_name(name)))

    def _define(self, name: str, node: Node) -> None:
        if name in self._definitions:
            self.fail(f"`{name[:100]}` is defined twice")
        self._definitions[name] = node

    def _import(self) -> None:
        self.expect(r"common\b", "`common`, the only module that can be imported")
        if self.take(r"\."):
            name, node = self._common_terminal()
            self._define(self.expect(_NAME, "a name")[0] if self.take("->") else name, node)
            return
        self.expect(r"\(", "`.` or `(`")
        self._define(*self._common_terminal())
        while self.take(","):
            self._define(*self._common_terminal())
        self.expect(r"\)", "`)`")

    def _common_terminal(self) -> tuple[str, Node]:
        name = self.expect(rf"(?:{'|'.join(_COMMON_TERMINALS)})\b", "a terminal that `common` has")[0]
        return name, read_regex(_COMMON_TERMINALS[name])

    def _choice(self, is_in_rule: bool) -> Node:
        options = [self._series(is_in_rule)]
        while self.take(rf"{_BLANK_LINES}\|"):
            options.append(self._series(is_in_rule))
        return Choice(options)

    def _series(self, is_in_rule: bool) -> Node:
        parts = []
        while not self.sees(r"[\n|)\]]|->|\Z"):
            parts.append(self._repeated(self._atom(is_in_rule)))
        self.take(rf"-> *{_NAME}")  # an alias only names a parse
        return Series(parts)

    def _repeated(self, node: Node) -> Node:
        if counts := self.take(r"~ *(\d{1,9})(?: *\.\. *(\d{1,9}))?"):
            return self.repeat(node, counts[1], counts[2] or counts[1])
        return self.take_repetition(node) or node

    def _atom(self, is_in_rule: bool) -> Node:
        if bracket := self.take(r"[(\[]"):
            self.take(_BLANK_LINES)
            node = self._choice(is_in_rule)
            self.take(_BLANK_LINES)
            if bracket[0] == "(":
                self.expect(r"\)", "`)`")
                return node
            self.expect(r"\]", "`]`")
            return Repeat(node, 0, 1)
        name = self.take(_NAME)
        if name and not is_terminal_name(name[0]):
            return Name(name[0])
        node = Name(name[0]) if name else self._pattern()
        return Terminal(node) if is_in_rule else node

    def _pattern(self) -> Node:
        if ends := self.take(rf"{_STRING} *\.\. *{_STRING}"):
            first, last = map(_unescaped, ends.groups())
            if len(first) != 1 or len(last) != 1:
                self.fail("each end of a range must be one character")
            return Characters(f"{hex_escape(first)}-{hex_escape(last)}")
        if string := self.take(rf"{_STRING}(i\b)?"):
            return literal(_unescaped(string[1]), ignores_case=bool(string[2]))
        regex = self.expect(r"/((?:[^/\\]|\\.)++)/([imsux]*)", "a name, a string, a regex or a group")
        return read_regex(regex[1], flags=regex[2], ascii_classes="d")


def _unescaped(content: str) -> str:
    """A string has JSON's escapes and `\\xNN`. Before any other character, a backslash stands for itself."""

    def as_json(escape: re.Match[str]) -> str:
        if escape["byte"]:
            return f"\\u00{escape['byte']}"
        return escape[0] if escape["known"] else "\\\\"

    escapes = r'\\(?:x(?P<byte>[0-9a-fA-F]{2})|(?P<known>["\\/bfnrt]|u[0-9a-fA-F]{4}))?'
    text: str = json.loads(f'"{re.sub(escapes, as_json, content)}"', strict=False)
    return text
