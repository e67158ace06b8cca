"""Splits a chat reply into reasoning, text and tool calls, as it arrives. Where it is cut makes no difference."""

import secrets
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenloom_router.prompts.custom_input import InputReader
from tokenloom_router.reply_format import END_THINK, THINK, Layout, ToolFormat
from tokenloom_text.stops import first_possible_start

Kind = Literal["reasoning", "text", "tool_call"]


@dataclass(eq=False)
class Section:
    """A stretch of a reply: its reasoning, its text, or one tool call. It grows until the next one begins."""

    kind: Kind
    index: int  # among the reply's sections
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    is_whole_tool_call: bool = False  # it is a tool call whose arguments have ended
    is_custom: bool = False  # it is a call of a custom tool

    @property
    def text(self) -> str:
        """The text of a tool call is its arguments, or a custom tool's input."""
        return "".join(self.pieces)


Piece = tuple[Section, str]  # the text is empty in the first piece of a section, and in no other
Reading = Generator[None, None, None]  # yields to wait for more text
Search = Generator[None, None, bool]  # the same, and returns whether it found what it looked for


class Parser:
    """Reads one reply, and owns its sections.

    The reading is a generator that goes through the reply from start to end, and yields whenever it needs more text.
    It passes text on as soon as that can no longer be the start of a marker.
    """

    def __init__(self, layout: Layout) -> None:
        self.sections: list[Section] = []
        self.is_reasoning = False
        self._layout = layout
        self._unread = ""
        self._is_over = False
        self._new_pieces: list[Piece] = []
        self._input_reader = InputReader()  # of the latest section, if that is a custom tool's call
        self._reader = self._read_reply()

    def add(self, text: str, is_last: bool) -> list[Piece]:
        """Takes the reply's next text, and returns what can now be passed on."""
        self._unread += text
        self._is_over = is_last
        self._new_pieces = []
        next(self._reader, None)
        return self._new_pieces

    def close(self) -> None:
        self._reader.close()

    def _read_reply(self) -> Reading:
        layout = self._layout
        tool_format = layout.tool_format
        yield from self._read_reasoning()
        if tool_format:
            if layout.text == "before_calls":
                yield from self._read_until(tool_format.marker, "text")
            has_tool_call = yield from self._take(tool_format.openings)
            if has_tool_call:
                yield from self._read_tool_calls(tool_format)
                return
            if layout.text != "or_calls":
                return
        while True:  # all the rest is text
            self._pass_on("text", self._unread, len(self._unread))
            yield

    def _read_reasoning(self) -> Reading:
        layout = self._layout
        has_reasoning = layout.reasoning == "begun"
        if layout.reasoning == "possible":
            has_reasoning = yield from self._take([THINK], ignored="\n")
        if not has_reasoning:
            return
        self.is_reasoning = True
        yield from self._skip_newlines()
        yield from self._read_until(END_THINK, None if layout.hides_reasoning else "reasoning")
        yield from self._take([END_THINK])
        self.is_reasoning = False
        yield from self._skip_newlines()

    def _read_tool_calls(self, tool_format: ToolFormat) -> Reading:
        while True:
            yield from self._read_tool_call(tool_format)
            if not tool_format.separator:
                return
            has_another = yield from self._read_until(tool_format.separator, None)
            if not has_another:
                return
            yield from self._take([tool_format.separator])

    def _read_tool_call(self, tool_format: ToolFormat) -> Reading:
        """Reads a tool's name, and then its arguments up to the brace that closes them."""
        while tool_format.middle not in self._unread:
            yield
        name, _, self._unread = self._unread.partition(tool_format.middle)
        self._begin_section("tool_call", name)
        braces = _BraceMatcher()
        while True:
            end = braces.find_end(self._unread)
            if end is not None:
                self._pass_on("tool_call", self._unread[:end], end)
                self.sections[-1].is_whole_tool_call = True
                return
            self._pass_on("tool_call", self._unread, len(self._unread))
            yield

    def _take(self, options: Sequence[str], ignored: str = "") -> Search:
        """Reads one of the options if it comes next, after any `ignored` characters, and otherwise nothing."""
        while True:
            text = self._unread.lstrip(ignored)
            if found := next(filter(text.startswith, options), None):
                self._unread = text.removeprefix(found)
                return True
            if self._is_over or not any(option.startswith(text) for option in options):
                return False
            yield

    def _read_until(self, marker: str, kind: Kind | None) -> Search:
        """Passes on what comes before the marker, less the newlines just before it. Without a `kind` it is dropped."""
        while marker not in self._unread:
            if self._is_over:
                self._pass_on(kind, self._unread, len(self._unread))
                return False
            safe = self._unread[: first_possible_start(self._unread, marker)].rstrip("\n")
            self._pass_on(kind, safe, len(safe))
            yield
        start = self._unread.index(marker)
        self._pass_on(kind, self._unread[:start].rstrip("\n"), start)
        return True

    def _skip_newlines(self) -> Reading:
        while not self._unread.lstrip("\n"):
            self._unread = ""
            yield
        self._unread = self._unread.lstrip("\n")

    def _pass_on(self, kind: Kind | None, text: str, num_read: int) -> None:
        self._unread = self._unread[num_read:]
        if not kind or not text:
            return
        if not self.sections or self.sections[-1].kind != kind:
            self._begin_section(kind)
        section = self.sections[-1]
        if section.is_custom:
            text = self._input_reader.add(text)
        if text:
            section.pieces.append(text)
            self._new_pieces.append((section, text))

    def _begin_section(self, kind: Kind, name: str = "") -> None:
        section = Section(kind, len(self.sections), name, is_custom=name in self._layout.custom_tools)
        self._input_reader = InputReader()
        self.sections.append(section)
        self._new_pieces.append((section, ""))


class _BraceMatcher:
    """Follows a JSON object that arrives in pieces, to find where it ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def find_end(self, piece: str) -> int | None:
        """Returns the position just after the closing brace, if this piece has it."""
        for position, character in enumerate(piece):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return position + 1
        return None
