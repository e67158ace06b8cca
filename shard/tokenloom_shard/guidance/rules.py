"""Collects the rules of a grammar in llguidance's own language, a dialect of Lark.

Its lexer is greedy, and never matches a marker (a token such as `<tool_call>`) as text. So free text is written
together with whatever ends it, and markers are written by their ids.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from tokenloom_shard.guidance.markers import Markers

ANYTHING = "/(?s:.*)/"
NOTHING = '""'
# Follows a banned text, so that llguidance sees at once that the lexeme has failed. With ANYTHING, which is only valid
# UTF-8, it would first try every length that a bound on the lexeme allows, and give up from about 200.
ANY_BYTES = r"(~/[^\s\S]/)"


class Rules:
    """Owns one grammar's rules. Each method gives a Lark expression, and adds the rules that it refers to.

    `ends` lists the texts of which one follows a text. The empty text stands for the end of the grammar.
    """

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._lines: list[str] = []
        self._num_names = 0
        self._names: dict[tuple[str, str], str] = {}  # by kind and body, so that nothing is defined twice
        self._others: list[dict[str, Any]] = []  # whole grammars that the rules refer to
        self._spells_marker = False

    def finish(self, start: str) -> str:
        """Give the JSON that llguidance compiles."""
        # llguidance tokenizes the text that a grammar forces, and would find a marker in it that the grammar refuses.
        options = f"%llguidance {json.dumps({'no_forcing': self._spells_marker})}"
        lark = "\n".join([options, f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._others]})

    def note_spelling(self, source: str) -> None:
        """Note a pattern or a literal that is matched as plain text, even where it spells a marker."""
        if len(self.markers.split(source.replace("\\", ""))) > 1:
            self._spells_marker = True

    def literal(self, text: str) -> str:
        """Write a text that is plain throughout."""
        self.note_spelling(text)
        return json.dumps(text)

    def constant(self, text: str) -> str:
        """Write a text whose markers are tokens."""
        written = []
        for index, part in enumerate(self.markers.split(text)):
            is_marker = index % 2 == 1
            if part:
                written.append(f"<[{self.markers.ids[part]}]>" if is_marker else json.dumps(part))
        return " ".join(written) or NOTHING

    def text_until(
        self,
        ends: Sequence[str],
        excludes: Sequence[str] = (),
        excludes_first: Sequence[str] = (),
        within: str = ANYTHING,
    ) -> str:
        """Write free text that has none of `excludes` or `ends` within it, and then one of `ends`.

        Unless it holds a marker, it must also match the terminal `within`.
        """
        text = self.text_without([*excludes, *ends])
        first_text = self.text_without([*excludes, *ends], excludes_first)
        plain = self.until(first_text if within == ANYTHING else self.terminal(f"{first_text} & {within}"), ends)
        excluded = tuple(excludes)
        open_ends = [end for end in ends if not end.startswith(excluded)]  # the others cannot come about in any case
        marker = self.markers.textual([*excludes, *open_ends, *excludes_first])
        if marker is None:
            return plain
        return self.either([plain, f"{first_text} {marker} ({text} {marker})* {self.until(text, ends)}"])

    def text_without(self, excludes: Sequence[str], excludes_first: Sequence[str] = ()) -> str:
        """Write a terminal for any text that holds none of `excludes`, and begins with none of `excludes_first`."""
        banned = "|".join(json.dumps(text) for text in dict.fromkeys(excludes) if text)
        text = self.terminal(f"{ANYTHING} & ~({ANYTHING} ({banned}) {ANY_BYTES})" if banned else ANYTHING)
        if not excludes_first:
            return text
        banned_starts = "|".join(map(json.dumps, excludes_first))
        return self.terminal(f"{text} & ~(({banned_starts}) {ANY_BYTES})")

    def until(self, text: str, ends: Sequence[str]) -> str:
        """Write the terminal `text` and then one of `ends`, whose plain beginning goes into the same lexeme."""
        options = []
        for end in ends:
            plain, *from_marker = self.markers.split(end)
            lexeme = self.terminal(f"{text} {json.dumps(plain)}") if plain else text
            if from_marker or not end:  # a marker, or the end of the grammar, stops the lexeme by itself
                options.append(f"{lexeme} {self.constant(''.join(from_marker))}")
            else:
                options.append(self._named("r", lexeme, "[lazy]"))
        return self.either(options)

    def either(self, options: Iterable[str]) -> str:
        listed = list(dict.fromkeys(options))
        return NOTHING if listed == [NOTHING] else self.rule(" | ".join(listed))

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def other(self, **grammar: object) -> str:
        """Add a grammar of its own, and give a reference to it."""
        key = ("@", json.dumps(grammar))
        if key not in self._names:
            self._names[key] = self.new_name("g")
            self._others.append({"name": self._names[key], **grammar})
        return f"@{self._names[key]}"

    def new_name(self, prefix: str = "r") -> str:
        """Give a name for a rule that is referred to before `define` is called for it."""
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def _named(self, prefix: str, body: str, attributes: str = "") -> str:
        key = (prefix + attributes, body)
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + attributes, body)
        return self._names[key]
