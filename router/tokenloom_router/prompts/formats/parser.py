"""Splits a chat reply into reasoning, text and tool calls, as it arrives. Where it is cut makes no difference."""

import secrets
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import regex

from tokenloom_router.arguments.readers import Reader
from tokenloom_router.prompts.tools.custom_input import InputReader
from tokenloom_router.reply_format import Layout, Span, ToolFormat
from tokenloom_router.reply_format.patterns import Pattern, Varying, compiled, either
from tokenloom_text.stops import first_possible_start

Kind = Literal["reasoning", "text", "tool_call"]


@dataclass(eq=False)
class Section:
    """A stretch of a reply: its reasoning, its text, or one tool call. It grows until the next one begins."""

    kind: Kind
    index: int  # among the reply's sections
    name: str = ""  # of the tool
    call_index: int = 0  # among the reply's tool calls
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    is_whole_tool_call: bool = False  # it is a tool call whose arguments have ended
    is_custom: bool = False  # it is a call of a custom tool

    @property
    def text(self) -> str:
        """The text of a tool call is its arguments, or a custom tool's input."""
        return "".join(self.pieces)


Piece = tuple[Section, str]  # the text is empty in the first piece of a section, and in no other
T = TypeVar("T")
Reading = Generator[None, None, T]  # yields to wait for more text

MAX_HELD_BLANKS = 32  # before a marker; a model may write them without end, and each token would look at them all
_BLANKS = Varying("", rf"[ \n]{{0,{MAX_HELD_BLANKS}}}")


class Parser:
    """Reads one reply, and owns its sections.

    The reading is a generator that goes through the reply from start to end, and yields whenever it needs more text.
    It passes text on as soon as that can no longer be the start of a marker.
    """

    def __init__(self, layout: Layout) -> None:
        self.sections: list[Section] = []
        self.is_reasoning = False
        self._layout = layout
        self._framing = layout.framing
        self._tool_format = layout.tool_format if layout.schemas else None  # None once no call can follow
        self._unread = ""
        self._is_over = False
        self._may_be_cut_marker = False  # the reply has ended, and what is unread begins a marker
        self._is_new_message = False  # a message has begun, and none of it has been passed on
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

    def _read_reply(self) -> Reading[None]:
        if self._layout.reasoning == "begun":
            yield from self._read_reasoning()
        may_reason = self._layout.reasoning == "possible"
        while (yield from self._read_next(may_reason)):
            may_reason = False

    def _read_next(self, may_reason: bool) -> Reading[bool]:
        """Reads reasoning, one span of text, or the tool calls. Returns whether anything can follow."""
        framing = self._framing
        self._may_be_cut_marker = False
        self._is_new_message = bool(framing.header)
        yield from self._take_marker(framing.header)
        if may_reason or framing.header or framing.has_stray_reasoning:  # any message may be more reasoning
            for span in framing.reasonings[:1]:
                if (yield from self._take_marker(span.start)):
                    yield from self._read_reasoning()
                    return True
        for span in framing.texts:
            if (yield from self._take_marker(span.start)):
                yield from self._skip_newlines()
                return (yield from self._read_text(span))
        if self._tool_format and (yield from self._has_tool_calls_next(self._tool_format)):
            return (yield from self._read_tool_calls(self._tool_format))
        if (yield from self._take_marker(framing.ending)):
            return False
        for span in (*framing.reasonings[:1], *framing.texts):
            if span.odd_start and (yield from self._take(span.odd_start)):
                if span in framing.texts:
                    return (yield from self._read_text(span))
                yield from self._read_reasoning()
                return True
        if self._may_be_cut_marker and not framing.bare_text:
            return False
        return (yield from self._read_text(framing.bare_text or Span(end=framing.answers[0].end)))

    def _read_reasoning(self) -> Reading[None]:
        self.is_reasoning = True
        yield from self._skip_newlines()
        end = self._layout.reasoning_markers.end
        yield from self._read_until(self._layout.reasoning_ends, None if self._layout.hides_reasoning else "reasoning")
        self._unread = self._unread.removeprefix(end)
        self.is_reasoning = False
        yield from self._skip_newlines()

    def _read_text(self, span: Span) -> Reading[bool]:
        """Reads text, and the end of its span if that comes. Returns whether anything can follow."""
        place = self._layout.text
        stops = [span.end, self._framing.ending]
        closings = [span.end, *(reasoning.end for reasoning in self._framing.reasonings)]  # which are dropped
        tool_format = self._tool_format
        if place != "or_calls":  # an answer that fits a grammar may quote a marker, except at its start
            stops += self._framing.stray_markers
            stops += self._layout.call_markers if tool_format else ()
        elif tool_format and tool_format.marker and (yield from self._has_tool_calls_next(tool_format)):
            return True
        stop = yield from self._read_until(stops, None if place == "none" else "text")
        if stop and stop in closings:
            self._unread = self._unread.removeprefix(stop)
            yield from self._skip_newlines()
        return stop is not None

    def _has_tool_calls_next(self, tool_format: ToolFormat) -> Reading[bool]:
        """Looks ahead, and reads nothing."""
        if tool_format.framing:
            return (yield from self._match((_BLANKS, *tool_format.head))) is not None
        starts = tuple(self._layout.call_markers or tool_format.bare_starts(self._layout.schemas))
        while True:
            text = self._unread[:MAX_HELD_BLANKS].lstrip(" \n") + self._unread[MAX_HELD_BLANKS:]
            if text.startswith(starts):
                return True
            if not any(start.startswith(text) for start in starts):
                return False
            if self._is_over:
                self._may_be_cut_marker = True
                return False
            yield

    def _read_tool_calls(self, tool_format: ToolFormat) -> Reading[bool]:
        """Reads all the calls, from their marker on. Returns whether text can follow."""
        self._tool_format = None
        if tool_format.no_calls and (yield from self._take((_BLANKS, tool_format.marker, *tool_format.no_calls))):
            yield from self._skip_newlines()
            return True
        beginning = tool_format.beginning
        if tool_format.short_marker:
            beginning = (either(beginning, tool_format.short_marker),)
        name = yield from self._take_name((_BLANKS, *beginning, *tool_format.head))
        while name:
            if not (yield from self._read_arguments(tool_format, name)):
                return False
            if tool_format.separator is None:
                break
            name = yield from self._take_name((*tool_format.tail, *tool_format.separator, *tool_format.head))
        may_have_text = tool_format.has_text_after and self._layout.text == "before_calls"
        if not may_have_text or not (yield from self._take((*tool_format.tail, *tool_format.closing))):
            return False
        yield from self._skip_newlines()
        yield from self._read_until([self._framing.ending, tool_format.marker], "text")
        return False

    def _read_arguments(self, tool_format: ToolFormat, name: str) -> Reading[bool]:
        """Passes one call's arguments on as JSON. Returns whether they came to their end."""
        self._begin_section("tool_call", name)
        reader = Reader(tool_format.notation, self._layout.schemas.get(name, {}))
        while True:
            self._pass_on("tool_call", reader.add(self._unread, self._is_over), len(self._unread))
            if reader.rest is not None:
                self._unread = reader.rest
                self.sections[-1].is_whole_tool_call = True
                return True
            if self._is_over:
                return False
            yield

    def _take_marker(self, marker: str) -> Reading[bool]:
        """Reads the marker if there is one and it comes next, after any whitespace."""
        return bool(marker) and (yield from self._take((_BLANKS, marker)))

    def _take(self, pattern: Pattern) -> Reading[bool]:
        """Reads the pattern if it comes next, and otherwise nothing. It must not end with a part that can grow."""
        found = yield from self._match(pattern)
        if found:
            self._unread = self._unread[found.end() :]
        return found is not None

    def _take_name(self, pattern: Pattern) -> Reading[str | None]:
        """Reads a pattern that ends with a call's head, if it comes next, and returns the tool's name."""
        while found := (yield from self._match(pattern)):
            if found.end() < len(self._unread):  # until then, the name or the whitespace at its end may grow
                self._unread = self._unread[found.end() :]
                return str(found["name"])
            if self._is_over:
                break
            yield
        return None

    def _match(self, pattern: Pattern) -> Reading["regex.Match[str] | None"]:
        """Waits until it is known whether the pattern comes next."""
        while True:
            found = compiled(pattern).match(self._unread, partial=True)
            if not found or not found.partial:
                return found
            if self._is_over:
                self._may_be_cut_marker = True
                return None
            yield

    def _read_until(self, markers: Sequence[str], kind: Kind | None) -> Reading[str | None]:
        """Passes on what comes before the first of the markers, less the newlines just before it, and returns that one.

        Without a `kind` the text is dropped. Empty markers are passed over.
        """
        markers = [marker for marker in markers if marker]
        first_characters = {"\n", *(marker[0] for marker in markers)}
        while True:
            while first_characters.isdisjoint(self._unread) and not self._is_over:  # as with most tokens
                self._pass_on(kind, self._unread, len(self._unread))
                yield
            text = self._unread
            if found := [(text.index(marker) + len(marker), marker) for marker in markers if marker in text]:
                end, marker = min(found)
                start = end - len(marker)
                self._pass_on(kind, _without_last_newlines(text[:start]), start)
                return marker
            if markers and not self._is_over:
                text = _without_last_newlines(text[: min(first_possible_start(text, marker) for marker in markers)])
            self._pass_on(kind, text, len(text))
            if self._is_over:
                return None
            yield

    def _skip_newlines(self) -> Reading[None]:
        while not self._unread.lstrip("\n"):
            self._unread = ""
            yield
        self._unread = self._unread.lstrip("\n")

    def _pass_on(self, kind: Kind | None, text: str, num_read: int) -> None:
        self._unread = self._unread[num_read:]
        if not kind or not text:
            return
        if self._is_new_message:
            self._is_new_message = False
            if kind != "tool_call" and any(section.kind == kind for section in self.sections):
                text = "\n" + text  # clients join the messages of one kind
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
        if self.sections and self.sections[-1].kind == kind == "tool_call":  # nothing comes between calls
            section.call_index = self.sections[-1].call_index + 1
        self._input_reader = InputReader()
        self.sections.append(section)
        self._new_pieces.append((section, ""))


def _without_last_newlines(text: str) -> str:
    return text[:-MAX_HELD_BLANKS] + text[-MAX_HELD_BLANKS:].rstrip("\n")
