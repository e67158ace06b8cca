"""Translates the tree of a grammar into llguidance's own language."""

import re
from collections import deque
from collections.abc import Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import GrammarParser, resolve

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance import formats
from tokenloom_shard.guidance.arguments import write_schema
from tokenloom_shard.guidance.markers import Markers
from tokenloom_shard.guidance.rules import NOTHING, Rules

WHITESPACE = r" |\n[ \t]{0,32}"  # without a bound, a model can go on writing it for ever
MAX_GBNF_RULES = 1000  # GBNF is converted in Python, in quadratic time
MAX_GBNF_CHARACTERS = 100_000


def translate(grammar: pb.Grammar, markers: Markers) -> str:
    """Give the JSON that llguidance compiles, or raise `ValueError`."""
    rules = Rules(markers)
    writer = _Writer(rules, grammar.whitespace_pattern if grammar.HasField("whitespace_pattern") else WHITESPACE)
    return rules.finish(writer.write(formats.read_format(grammar), [""]))


class _Writer:
    """Writes the nodes of one grammar. Each method gives a Lark expression.

    `ends` lists the texts of which one follows a node, and which its expression must include. The empty text stands
    for the end of the grammar. Only what comes last in a tag or in the grammar knows its ends; the rest gets None.
    """

    def __init__(self, rules: Rules, whitespace: str) -> None:
        self._rules = rules
        self._whitespace = whitespace

    def write(self, node: formats.Format, ends: Sequence[str] | None = None) -> str:
        """Write the node, and then one of `ends`."""
        if isinstance(node, formats.Regex | formats.Ebnf):
            self._rules.note_spelling(node.model_dump_json())
        match node:
            case formats.AnyText():
                return self._text_until(ends, node.excludes, node.excludes_first)
            case formats.Triggered():
                return self._triggered(node, ends)
            case formats.Combination(type="or"):
                return self._rules.either(self.write(element, ends) for element in node.elements)
            case formats.Combination():
                return self._sequence(node.elements, ends)
            case formats.Regex() if node.pattern and ends and all(ends):
                return self._rules.until(self._rules.terminal(_as_lexeme(node)), ends)
            case formats.Repeat(type="optional"):
                return self._rules.either([self.write(node.content, ends), self._end(ends)])
        return f"{self._closed(node)} {self._end(ends)}"

    def _closed(self, node: formats.Format) -> str:
        """Write a node that does not need to know what follows it."""
        match node:
            case formats.Constant():
                return self._rules.constant(node.value)
            case formats.Regex():
                return self._rules.rule(_as_lexeme(node)) if node.pattern else NOTHING
            case formats.JsonSchema():
                return write_schema(self._rules, node, self._whitespace)
            case formats.Ebnf():
                return self._rules.other(lark_grammar=_as_lark(node.grammar))
            case formats.Repeat():
                return self._repeated(node)
            case formats.Tag():
                return f"{self._rules.constant(node.begin)} {self.write(node.content, node.end)}"
        assert isinstance(node, formats.Separated)
        tag = self._rules.either(map(self.write, node.tags))
        tags = tag if node.stop_after_first else f"{tag} ({self._rules.constant(node.separator)} {tag})*"
        return tags if node.at_least_one else f"({tags})?"

    def _repeated(self, node: formats.Repeat) -> str:
        content = self._rules.rule(self.write(node.content))
        if node.separator is None:
            return content + ("*" if node.type == "star" else "+")
        some = f"{content} ({self.write(node.separator)} {content})*"
        return f"({some})?" if node.type == "star" else some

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
        text_and_tag = self._rules.either(
            f"{self._text_until([trigger], excludes)} {body}" for trigger, body in bodies.items()
        )
        tag = self._rules.either(f"{self._rules.constant(trigger)} {body}" for trigger, body in bodies.items())
        if node.stop_after_first and node.at_least_one:
            return f"{tag} {self._end(ends)}"
        last_text = self._text_until(ends, excludes)
        if node.stop_after_first:
            return self._rules.either([f"{text_and_tag} {self._end(ends)}", last_text])
        opening = tag if node.at_least_one else ""
        return f"{opening} {text_and_tag}* {last_text}"

    def _bodies_by_trigger(self, node: formats.Triggered) -> dict[str, str]:
        """Write, for each trigger, the remainder of any of the tags that begin with it."""
        remainders: dict[str, list[str]] = {}
        for tag in node.tags:
            trigger = next(filter(tag.begin.startswith, node.triggers), None)
            if trigger is None:
                raise ValueError(f"the tag that begins with {tag.begin[:100]!r} does not begin with a trigger")
            parts = self._rules.markers.split(tag.begin)
            if not parts[0]:  # a trigger cannot end within the marker that begins its tag
                trigger = max(trigger, "".join(parts[:2]), key=len)
            remainder = tag.model_copy(update={"begin": tag.begin[len(trigger) :]})
            remainders.setdefault(trigger, []).append(self.write(remainder))
        return {trigger: self._rules.either(options) for trigger, options in remainders.items()}

    def _text_until(
        self, ends: Sequence[str] | None, excludes: Sequence[str], excludes_first: Sequence[str] = ()
    ) -> str:
        """Write free text that has none of `excludes` or `ends` within it, and then one of `ends`."""
        if ends is None:
            raise ValueError("free text must come last, in a tag or in the whole")
        return self._rules.text_until(ends, excludes, excludes_first)

    def _end(self, ends: Sequence[str] | None) -> str:
        return self._rules.either(map(self._rules.constant, ends or [""]))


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
