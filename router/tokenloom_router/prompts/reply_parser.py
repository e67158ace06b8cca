"""Splits a chat reply into reasoning, text and tool calls, as it arrives. Where it is cut makes no difference."""

import secrets
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenloom_router.reply_format import END_THINK, THINK, CallFormat, Layout
from tokenloom_text.stops import first_possible_start

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Section:
    kind: Kind
    index: int  # in the reply
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    is_whole_call: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


Piece = tuple[Section, str]  # the text is empty in the first piece of a section, and in no other
Reading = Generator[None, None, bool]  # yields to wait for more text; returns whether it found what it looked for


class Parser:
    def __init__(self, layout: Layout) -> None:
        self.sections: list[Section] = []
        self.is_reasoning = False
        self._layout = layout
        self._unread, self._is_over = "", False
        self._pieces: list[Piece] = []
        self._reader = self._read()

    def add(self, text: str, is_last: bool) -> list[Piece]:
        self._unread, self._is_over, self._pieces = self._unread + text, is_last, []
        next(self._reader, None)
        return self._pieces

    def close(self) -> None:
        self._reader.close()

    def _read(self) -> Generator[None, None, None]:
        layout, calls = self._layout, self._layout.calls
        if layout.reasoning == "begun" or (layout.reasoning == "possible" and (yield from self._take([THINK], "\n"))):
            self.is_reasoning = True
            yield from self._skip_newlines()
            yield from self._until(END_THINK, None if layout.hides_reasoning else "reasoning")
            yield from self._take([END_THINK])
            self.is_reasoning = False
            yield from self._skip_newlines()
        if calls and layout.text == "before_calls":
            yield from self._until(calls.marker, "text")
        if calls and (yield from self._take(calls.openings)):
            while (yield from self._call(calls)) and calls.separator and (yield from self._until(calls.separator)):
                yield from self._take([calls.separator])
        elif not calls or layout.text == "or_calls":
            while True:
                self._pass_on("text", self._unread, len(self._unread))
                yield

    def _call(self, calls: CallFormat) -> Reading:
        while calls.middle not in self._unread:
            yield
        name, _, self._unread = self._unread.partition(calls.middle)
        self._begin("call", name)
        depth, is_in_string, is_escaped = 0, False, False
        while True:
            for position, character in enumerate(self._unread):
                if is_escaped:
                    is_escaped = False
                elif character == '"':
                    is_in_string = not is_in_string
                elif is_in_string:
                    is_escaped = character == "\\"
                elif character in "{}" and not (depth := depth + (1 if character == "{" else -1)):
                    self._pass_on("call", self._unread[: position + 1], position + 1)
                    self.sections[-1].is_whole_call = True
                    return True
            self._pass_on("call", self._unread, len(self._unread))
            yield

    def _take(self, options: Sequence[str], ignored: str = "") -> Reading:
        """Reads one of the options if it comes next, and otherwise nothing."""
        while True:
            text = self._unread.lstrip(ignored)
            if found := next(filter(text.startswith, options), None):
                self._unread = text.removeprefix(found)
                return True
            if self._is_over or not any(option.startswith(text) for option in options):
                return False
            yield

    def _until(self, end: str, kind: Kind | None = None) -> Reading:
        """Passes on what comes before `end`, less the newlines just before it."""
        while (start := self._unread.find(end)) < 0:
            if self._is_over:
                self._pass_on(kind, self._unread, len(self._unread))
                return False
            safe = self._unread[: first_possible_start(self._unread, end)].rstrip("\n")
            self._pass_on(kind, safe, len(safe))
            yield
        self._pass_on(kind, self._unread[:start].rstrip("\n"), start)
        return True

    def _skip_newlines(self) -> Generator[None, None, None]:
        while not self._unread.lstrip("\n"):
            self._unread = ""
            yield
        self._unread = self._unread.lstrip("\n")

    def _pass_on(self, kind: Kind | None, text: str, num_read: int) -> None:
        self._unread = self._unread[num_read:]
        if kind and text:
            if not self.sections or self.sections[-1].kind != kind:
                self._begin(kind)
            self.sections[-1].pieces.append(text)
            self._pieces.append((self.sections[-1], text))

    def _begin(self, kind: Kind, name: str = "") -> None:
        self.sections.append(Section(kind, len(self.sections), name))
        self._pieces.append((self.sections[-1], ""))
