"""Writes a grammar in llguidance's own language, a dialect of Lark.

Its lexer is greedy, and never matches a marker (a token such as `<tool_call>`) as text. So free text is written
together with whatever ends it, and markers are written by their ids.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import GrammarParser, resolve

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance import formats
from tokenloom_shard.guidance.schemas import adjusted

WHITESPACE = r" |\n[ \t]{0,32}"  # without a bound, a model can go on writing it for ever
ANYTHING = "/(?s:.*)/"
MAX_GBNF_RULES, MAX_GBNF_CHARACTERS = 1000, 100_000  # it is converted in Python, in quadratic time


class Markers:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Text and markers in turn, with text at both ends."""
        return self._pattern.split(text)


def translate(grammar: pb.Grammar, markers: Markers) -> str:
    """Raises `ValueError`."""
    writer = _Writer(markers, grammar.whitespace_pattern if grammar.HasField("whitespace_pattern") else WHITESPACE)
    start = writer.write(formats.read_format(grammar), [""])
    # llguidance tokenizes the text that a grammar forces, and would find a marker in it that the grammar then refuses.
    options = f"%llguidance {json.dumps({'no_forcing': writer.spells_marker})}"
    lark = "\n".join([options, f"start: {start}", *writer.rules])
    return json.dumps({"grammars": [{"lark_grammar": lark}, *writer.others]})


class _Writer:
    def __init__(self, markers: Markers, whitespace: str) -> None:
        self.rules: list[str] = []
        self.others: list[dict[str, Any]] = []  # whole grammars that the rules refer to
        self.spells_marker = False
        self._markers = markers
        self._whitespace = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}

    def write(self, node: formats.Format, ends: Sequence[str] | None = None) -> str:
        """The node, and then one of `ends`. Those are known only to what comes last in a tag or in the grammar."""
        if isinstance(node, formats.Regex | formats.Json | formats.Ebnf):
            self.spells_marker |= len(self._markers.split(node.model_dump_json().replace("\\", ""))) > 1
        match node:
            case formats.AnyText():
                return self._text_until(ends, node.excludes, node.excludes_first)
            case formats.Triggered():
                return self._triggered(node, ends)
            case formats.Group(type="or"):
                return self._either(self.write(element, ends) for element in node.elements)
            case formats.Group():
                return self._sequence(node.elements, ends)
            case formats.Regex() if node.pattern and ends and all(ends):
                return self._until(self._terminal(_as_lexeme(node)), ends)
            case formats.Repeat(type="optional"):
                return self._either([self.write(node.content, ends), self._end(ends)])
        return f"{self._closed(node)} {self._end(ends)}"

    def _closed(self, node: formats.Format) -> str:
        match node:
            case formats.Constant():
                return self._constant(node.value)
            case formats.Regex():
                return self._rule(_as_lexeme(node)) if node.pattern else '""'
            case formats.Json():
                options = self._whitespace | dict(node.json_schema.get("x-guidance") or {})
                schema = adjusted(node.json_schema, bool(options.get("lenient")))
                return self._other(json_schema=schema | {"x-guidance": options})
            case formats.Ebnf():
                return self._other(lark_grammar=_as_lark(node.grammar))
            case formats.Repeat():
                return self._rule(self.write(node.content)) + ("*" if node.type == "star" else "+")
            case formats.Tag():
                return f"{self._constant(node.begin)} {self.write(node.content, node.end)}"
        assert isinstance(node, formats.Separated)
        tag = self._either(map(self.write, node.tags))
        tags = tag if node.stop_after_first else f"{tag} ({self._constant(node.separator)} {tag})*"
        return tags if node.at_least_one else f"({tags})?"

    def _sequence(self, nodes: Sequence[formats.Format], ends: Sequence[str] | None) -> str:
        parts, rest = [], list(reversed(nodes))
        while rest:
            node = rest.pop()
            if isinstance(node, formats.Regex) and rest and isinstance(after := rest[-1], formats.Constant):
                parts.append(self.write(node, [after.value]))
                rest.pop()
                parts += [] if rest else [self._end(ends)]
            else:
                parts.append(self.write(node, None if rest else ends))
        return " ".join(parts)

    def _triggered(self, node: formats.Triggered, ends: Sequence[str] | None) -> str:
        rests: dict[str, list[str]] = {}
        for tag in node.tags:
            trigger = next(filter(tag.begin.startswith, node.triggers), None)
            if trigger is None:
                raise ValueError(f"the tag that begins with {tag.begin[:100]!r} does not begin with a trigger")
            parts = self._markers.split(tag.begin)
            if not parts[0]:  # a trigger cannot end within the marker that begins its tag
                trigger = max(trigger, "".join(parts[:2]), key=len)
            rest = tag.model_copy(update={"begin": tag.begin[len(trigger) :]})
            rests.setdefault(trigger, []).append(self.write(rest))
        bodies = {trigger: self._either(options) for trigger, options in rests.items()}
        excludes = [*node.triggers, *node.excludes, *(ends or ())]
        later = self._either(f"{self._text_until([trigger], excludes)} {body}" for trigger, body in bodies.items())
        first = self._either(f"{self._constant(trigger)} {body}" for trigger, body in bodies.items())
        if node.stop_after_first and node.at_least_one:
            return f"{first} {self._end(ends)}"
        last_text = self._text_until(ends, excludes)
        if node.stop_after_first:
            return self._either([f"{later} {self._end(ends)}", last_text])
        return f"{first if node.at_least_one else ''} {later}* {last_text}"

    def _text_until(
        self, ends: Sequence[str] | None, excludes: Sequence[str], excludes_first: Sequence[str] = ()
    ) -> str:
        if ends is None:
            raise ValueError("free text must come last, in a tag or in the whole")
        banned = "|".join(json.dumps(text) for text in dict.fromkeys([*excludes, *ends]) if text)
        text = self._terminal(f"{ANYTHING} & ~({ANYTHING} ({banned}) {ANYTHING})" if banned else ANYTHING)
        if excludes_first:
            text = self._terminal(f"{text} & ~(({'|'.join(map(json.dumps, excludes_first))}) {ANYTHING})")
        return self._until(text, ends)

    def _until(self, text: str, ends: Sequence[str]) -> str:
        options = []
        for end in ends:
            first, *rest = self._markers.split(end)
            lexeme = self._terminal(f"{text} {json.dumps(first)}") if first else text
            options.append(
                f"{lexeme} {self._constant(''.join(rest))}" if rest or not end else self._rule(lexeme, "[lazy]")
            )
        return self._either(options)

    def _constant(self, text: str) -> str:
        parts = enumerate(self._markers.split(text))
        return " ".join(f"<[{self._markers.ids[p]}]>" if i % 2 else json.dumps(p) for i, p in parts if p) or '""'

    def _end(self, ends: Sequence[str] | None) -> str:
        return self._either(map(self._constant, ends or [""]))

    def _either(self, options: Iterable[str]) -> str:
        listed = list(options)
        return listed[0] if listed == ['""'] else self._rule(" | ".join(listed))

    def _rule(self, body: str, attributes: str = "") -> str:
        self.rules.append(f"r{len(self.rules)}{attributes}: {body}")
        return f"r{len(self.rules) - 1}"

    def _terminal(self, body: str) -> str:
        self.rules.append(f"T{len(self.rules)}: {body}")
        return f"T{len(self.rules) - 1}"

    def _other(self, **grammar: object) -> str:
        self.others.append({"name": f"g{len(self.others)}", **grammar})
        return f"@g{len(self.others) - 1}"


def _as_lexeme(node: formats.Regex) -> str:
    return f"/{regex_to_lark(node.pattern, 'dws')}/"


def _as_lark(text: str) -> str:
    if not re.search(r"^[ \t]*[\w-]+\s*::=", text, re.MULTILINE):
        return text
    if text.count("::=") > MAX_GBNF_RULES or len(text) > MAX_GBNF_CHARACTERS:
        raise ValueError(f"GBNF may have {MAX_GBNF_RULES} rules and {MAX_GBNF_CHARACTERS} characters")
    rules = GrammarParser().parse(text)
    resolve(rules)
    # Rules without recursion become lexemes, and a greedy one can swallow what should follow it. One for all cannot.
    whole = rules["start"].alternatives
    lines = [str(rule) for name, rule in rules.items() if name != "start"]
    return "\n".join([f"start: _WHOLE\n_WHOLE: {whole}" if whole.is_terminal() else f"start: {whole}", *lines])
