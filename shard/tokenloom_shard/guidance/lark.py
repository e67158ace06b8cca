"""Writes a grammar in llguidance's own language, a dialect of Lark.

Its lexer is greedy, and never matches a marker (a token such as `<tool_call>`) as text. So free text is written
together with whatever ends it, and markers are written by their ids.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import GrammarParser, resolve

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance import formats
from tokenloom_shard.guidance.schemas import adjusted

WHITESPACE = r" |\n[ \t]{0,32}"  # without a bound, a model can go on writing it for ever
ANYTHING = "/(?s:.*)/"
NOTHING = '""'
MAX_GBNF_RULES = 1000  # GBNF is converted in Python, in quadratic time
MAX_GBNF_CHARACTERS = 100_000


class Markers:
    """Finds the special tokens in a text. `ids` has each one's id by its spelling."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        longest_first = sorted(ids, key=len, reverse=True)
        any_marker = "|".join(map(re.escape, longest_first)) or "(?!)"  # without markers, it never matches
        self._pattern = re.compile(f"({any_marker})")

    def split(self, text: str) -> list[str]:
        """Give plain texts and markers alternately. The first and the last are plain, and may be empty."""
        return self._pattern.split(text)


def translate(grammar: pb.Grammar, markers: Markers) -> str:
    """Give the JSON that llguidance compiles, or raise `ValueError`."""
    writer = _Writer(markers, grammar.whitespace_pattern if grammar.HasField("whitespace_pattern") else WHITESPACE)
    start = writer.write(formats.read_format(grammar), [""])
    # llguidance tokenizes the text that a grammar forces, and would find a marker in it that the grammar then refuses.
    options = f"%llguidance {json.dumps({'no_forcing': writer.spells_marker})}"
    lark = "\n".join([options, f"start: {start}", *writer.rules])
    return json.dumps({"grammars": [{"lark_grammar": lark}, *writer.others]})


class _Writer:
    """Collects the rules of one grammar. Each method gives a Lark expression, and adds the rules that it refers to.

    `ends` lists the texts of which one follows a node, and which its expression must include. The empty text stands
    for the end of the grammar. Only what comes last in a tag or in the grammar knows its ends; the rest gets None.
    """

    def __init__(self, markers: Markers, whitespace: str) -> None:
        self.rules: list[str] = []
        self.others: list[dict[str, Any]] = []  # whole grammars that the rules refer to
        self.spells_marker = False
        self._markers = markers
        self._whitespace = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}

    def write(self, node: formats.Format, ends: Sequence[str] | None = None) -> str:
        """Write the node, and then one of `ends`."""
        if isinstance(node, formats.Regex | formats.JsonSchema | formats.Ebnf):
            unescaped = node.model_dump_json().replace("\\", "")
            if len(self._markers.split(unescaped)) > 1:
                self.spells_marker = True
        match node:
            case formats.AnyText():
                return self._text_until(ends, node.excludes, node.excludes_first)
            case formats.Triggered():
                return self._triggered(node, ends)
            case formats.Combination(type="or"):
                return self._either(self.write(element, ends) for element in node.elements)
            case formats.Combination():
                return self._sequence(node.elements, ends)
            case formats.Regex() if node.pattern and ends and all(ends):
                return self._until(self._terminal(_as_lexeme(node)), ends)
            case formats.Repeat(type="optional"):
                return self._either([self.write(node.content, ends), self._end(ends)])
        return f"{self._closed(node)} {self._end(ends)}"

    def _closed(self, node: formats.Format) -> str:
        """Write a node that does not need to know what follows it."""
        match node:
            case formats.Constant():
                return self._constant(node.value)
            case formats.Regex():
                return self._rule(_as_lexeme(node)) if node.pattern else NOTHING
            case formats.JsonSchema():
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
        parts = []
        rest = deque(nodes)
        while rest:
            node = rest.popleft()
            following = rest[0] if rest else None
            if isinstance(node, formats.Regex) and isinstance(following, formats.Constant):
                parts.append(self.write(node, [following.value]))  # or the regex would swallow the constant
                rest.popleft()
                if not rest:
                    parts.append(self._end(ends))
            else:
                parts.append(self.write(node, None if rest else ends))
        return " ".join(parts)

    def _triggered(self, node: formats.Triggered, ends: Sequence[str] | None) -> str:
        bodies = self._bodies_by_trigger(node)
        excludes = [*node.triggers, *node.excludes, *(ends or ())]
        text_and_tag = self._either(
            f"{self._text_until([trigger], excludes)} {body}" for trigger, body in bodies.items()
        )
        tag = self._either(f"{self._constant(trigger)} {body}" for trigger, body in bodies.items())
        if node.stop_after_first and node.at_least_one:
            return f"{tag} {self._end(ends)}"
        last_text = self._text_until(ends, excludes)
        if node.stop_after_first:
            return self._either([f"{text_and_tag} {self._end(ends)}", last_text])
        opening = tag if node.at_least_one else ""
        return f"{opening} {text_and_tag}* {last_text}"

    def _bodies_by_trigger(self, node: formats.Triggered) -> dict[str, str]:
        """Write, for each trigger, the remainder of any of the tags that begin with it."""
        remainders: dict[str, list[str]] = {}
        for tag in node.tags:
            trigger = next(filter(tag.begin.startswith, node.triggers), None)
            if trigger is None:
                raise ValueError(f"the tag that begins with {tag.begin[:100]!r} does not begin with a trigger")
            parts = self._markers.split(tag.begin)
            if not parts[0]:  # a trigger cannot end within the marker that begins its tag
                trigger = max(trigger, "".join(parts[:2]), key=len)
            remainder = tag.model_copy(update={"begin": tag.begin[len(trigger) :]})
            remainders.setdefault(trigger, []).append(self.write(remainder))
        return {trigger: self._either(options) for trigger, options in remainders.items()}

    def _text_until(
        self, ends: Sequence[str] | None, excludes: Sequence[str], excludes_first: Sequence[str] = ()
    ) -> str:
        """Write free text that has none of `excludes` or `ends` within it, and then one of `ends`."""
        if ends is None:
            raise ValueError("free text must come last, in a tag or in the whole")
        banned = "|".join(json.dumps(text) for text in dict.fromkeys([*excludes, *ends]) if text)
        text = self._terminal(f"{ANYTHING} & ~({ANYTHING} ({banned}) {ANYTHING})" if banned else ANYTHING)
        if excludes_first:
            banned_starts = "|".join(map(json.dumps, excludes_first))
            text = self._terminal(f"{text} & ~(({banned_starts}) {ANYTHING})")
        return self._until(text, ends)

    def _until(self, text: str, ends: Sequence[str]) -> str:
        """Write the terminal `text` and then one of `ends`, whose plain beginning goes into the same lexeme."""
        options = []
        for end in ends:
            plain, *from_marker = self._markers.split(end)
            lexeme = self._terminal(f"{text} {json.dumps(plain)}") if plain else text
            if from_marker or not end:  # a marker, or the end of the grammar, stops the lexeme by itself
                options.append(f"{lexeme} {self._constant(''.join(from_marker))}")
            else:
                options.append(self._rule(lexeme, "[lazy]"))
        return self._either(options)

    def _constant(self, text: str) -> str:
        written = []
        for index, part in enumerate(self._markers.split(text)):
            is_marker = index % 2 == 1
            if part:
                written.append(f"<[{self._markers.ids[part]}]>" if is_marker else json.dumps(part))
        return " ".join(written) or NOTHING

    def _end(self, ends: Sequence[str] | None) -> str:
        return self._either(map(self._constant, ends or [""]))

    def _either(self, options: Iterable[str]) -> str:
        listed = list(options)
        return NOTHING if listed == [NOTHING] else self._rule(" | ".join(listed))

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"r{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"T{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def _other(self, **grammar: object) -> str:
        """Add a grammar of its own, and give a reference to it."""
        name = f"g{len(self.others)}"
        self.others.append({"name": name, **grammar})
        return f"@{name}"


def _as_lexeme(node: formats.Regex) -> str:
    return f"/{regex_to_lark(node.pattern, 'dws')}/"


def _as_lark(text: str) -> str:
    """Convert GBNF. Any other text is taken to be Lark already."""
    is_gbnf = re.search(r"^[ \t]*[\w-]+\s*::=", text, re.MULTILINE)
    if not is_gbnf:
        return text
    if text.count("::=") > MAX_GBNF_RULES or len(text) > MAX_GBNF_CHARACTERS:
        raise ValueError(f"GBNF may have {MAX_GBNF_RULES} rules and {MAX_GBNF_CHARACTERS} characters")
    rules = GrammarParser().parse(text)
    resolve(rules)
    # Rules without recursion become lexemes, and a greedy one can swallow what should follow it. One for all cannot.
    whole = rules["start"].alternatives
    start = f"start: _WHOLE\n_WHOLE: {whole}" if whole.is_terminal() else f"start: {whole}"
    others = [str(rule) for name, rule in rules.items() if name != "start"]
    return "\n".join([start, *others])
