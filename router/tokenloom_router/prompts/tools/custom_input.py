"""Reads a custom tool's input out of a call's arguments. The model sees such a tool as a function of one string."""

import json
import re

ARGUMENT = "input"

_OPENING = re.compile(r':\s*"')  # ends the key, and opens the string
# Whole characters only: the first half of a surrogate pair waits until it is known whether the second follows.
_CHARACTERS = re.compile(
    r"""(?:
        [^"\\]+
        | \\[^u]
        | \\u(?![dD][89abAB])\w{4}
        | \\u\w{4}(?:\\u[dD][c-fC-F]\w{2} | (?=[^\\] | \\[^u] | \\u(?![dD][c-fC-F])\w{2}))
    )*+""",
    re.VERBOSE,
)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class InputReader:
    """Takes the JSON text `{"input": "..."}` in pieces, cut anywhere, and gives the string's value as it comes."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_opened = False
        self._has_closed = False

    def add(self, piece: str) -> str:
        if self._has_closed:
            return ""
        self._unread += piece
        if not self._has_opened:
            opening = _OPENING.search(self._unread)
            if not opening:
                return ""
            self._has_opened = True
            self._unread = self._unread[opening.end() :]
        characters = _CHARACTERS.match(self._unread)
        assert characters  # it matches the empty text too
        self._unread = self._unread[characters.end() :]
        self._has_closed = self._unread.startswith('"')
        text = json.loads(f'"{characters[0]}"', strict=False)
        return _LONE_SURROGATE.sub("\ufffd", text)
