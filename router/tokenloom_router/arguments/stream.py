"""The text of a call's arguments, as it arrives. Its readers are generators, which yield to wait for more of it."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from tokenloom_text.stops import first_possible_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_WHITESPACE = re.compile(r"\s*")


class Stream:
    """Owns the text that has arrived and is not yet read. A reading that needs more than there will be never ends."""

    def __init__(self, text: str = "", is_over: bool = False) -> None:
        self._text = text
        self._position = 0
        self._is_over = is_over

    @property
    def unread(self) -> str:
        return self._text[self._position :]

    def add(self, text: str, is_last: bool) -> None:
        self._text = self.unread + text
        self._position = 0
        self._is_over = is_last

    def peek(self, length: int = 1) -> Reading[str]:
        while len(self._text) - self._position < length:
            yield
        return self._text[self._position : self._position + length]

    def read(self, length: int = 1) -> Reading[str]:
        text = yield from self.peek(length)
        self._position += length
        return text

    def is_next(self, text: str) -> Reading[bool]:
        while not self._text.startswith(text, self._position):
            if not text.startswith(self._text[self._position : self._position + len(text)]):
                return False
            yield
        return True

    def take(self, text: str) -> Reading[bool]:
        """Reads the text if it comes next, and otherwise nothing."""
        is_next = yield from self.is_next(text)
        if is_next:
            self._position += len(text)
        return is_next

    def pass_on_run(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Reads the longest run of characters of one class, which may be empty."""
        while True:
            found = run.match(self._text, self._position)
            assert found
            self._position = found.end()
            sink(found.group())
            if self._position < len(self._text):
                return
            yield

    def read_run(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_on_run(run, pieces.append)
        return "".join(pieces)

    def skip_whitespace(self) -> Reading[str]:
        return self.read_run(_WHITESPACE)

    def pass_on_until(self, end: str, sink: Sink) -> Reading[None]:
        """Reads up to the end and past it. What comes before is passed on once it cannot be the start of the end."""
        while (found := self._text.find(end, self._position)) < 0:
            unread = self.unread
            length = len(unread) if self._is_over else first_possible_start(unread, end)
            self._position += length
            sink(unread[:length])
            yield
        sink(self._text[self._position : found])
        self._position = found + len(end)

    def read_until(self, end: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_on_until(end, pieces.append)
        return "".join(pieces)
