"""Reads one value that is written as JSON, as Python or with a notation's delimiters, and passes it on as JSON."""

import json
import re
import sys

from tokenloom_router.arguments.stream import Reading, Sink, Stream

WORD = re.compile(r"[\w.+-]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BARE_KEY = re.compile("[^:=]*")
_UNTIL_QUOTE = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}
_UNTIL_BRACE = re.compile(r'[^{}"]*')
_OPENINGS = {"{": "{", "(": "{", "[": "["}  # keyword arguments become an object
_CLOSINGS = {"{": "}", "[": "]"}
_ESCAPES = dict(zip("\"'\\abfnrtv", "\"'\\\a\b\f\n\r\t\v", strict=True))
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """Returns the text as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_json_object(stream: Stream, sink: Sink) -> Reading[None]:
    """Passes a JSON object on just as it is written."""
    yield from stream.skip_whitespace()
    depth = 0
    while True:
        yield from stream.pass_on_run(_UNTIL_BRACE, sink)
        character = yield from stream.read()
        sink(character)
        if character == '"':
            yield from _copy_json_string(stream, sink)
            continue
        depth += 1 if character == "{" else -1
        if depth <= 0:
            return


def _copy_json_string(stream: Stream, sink: Sink) -> Reading[None]:
    while True:
        yield from stream.pass_on_run(_UNTIL_QUOTE['"'], sink)
        character = yield from stream.read()
        sink(character)
        if character == '"':
            return
        sink((yield from stream.read()))


def read_literal(stream: Stream, sink: Sink, delimiter: str | None = None) -> Reading[None]:
    """Reads one value. With a delimiter, that stands for the quotes of strings."""
    open_brackets: list[str] = []  # a list, since a model may nest deeper than Python can recurse
    separator = ""  # is written only once an item follows, since Python allows a comma after the last
    while True:
        yield from stream.skip_whitespace()
        character = yield from stream.peek()
        if open_brackets and character == ",":
            yield from stream.read()
            continue
        if open_brackets and character in ")]}":
            yield from stream.read()
            sink(_CLOSINGS[open_brackets.pop()])
        else:
            sink(separator)
            if open_brackets[-1:] == ["{"]:
                yield from _read_key(stream, sink, delimiter)
                character = yield from stream.peek()
            if character in _OPENINGS:
                yield from stream.read()
                open_brackets.append(_OPENINGS[character])
                sink(open_brackets[-1])
                separator = ""
                continue
            yield from _read_scalar(stream, sink, delimiter)
        if not open_brackets:
            return
        separator = ", "


def _read_key(stream: Stream, sink: Sink, delimiter: str | None) -> Reading[None]:
    """Reads a key, and all that stands between it and its value."""
    is_quoted = yield from _read_string(stream, sink, delimiter)
    bare = yield from stream.read_run(_BARE_KEY)
    if not is_quoted:
        sink(f'"{escaped(bare)}"')
    sink(": ")
    yield from stream.read()
    yield from stream.skip_whitespace()


def _read_scalar(stream: Stream, sink: Sink, delimiter: str | None) -> Reading[None]:
    is_string = yield from _read_string(stream, sink, delimiter)
    if is_string:
        return
    word = yield from stream.read_run(WORD)
    if not word:  # no grammar allows this, but reading must go on
        word = yield from stream.read()
    sink(_PYTHON_WORDS.get(word, word))


def _read_string(stream: Stream, sink: Sink, delimiter: str | None) -> Reading[bool]:
    """Reads a string if one comes next, and otherwise nothing."""

    def add(text: str) -> None:
        sink(escaped(text))

    if delimiter:
        if not (yield from stream.take(delimiter)):
            return False
        sink('"')
        yield from stream.pass_on_until(delimiter, add)
    else:
        quote = yield from stream.peek()
        if quote not in _UNTIL_QUOTE:
            return False
        yield from stream.read()
        sink('"')
        yield from stream.pass_on_run(_UNTIL_QUOTE[quote], add)
        while (yield from stream.read()) != quote:
            sink((yield from _read_escape(stream)))
            yield from stream.pass_on_run(_UNTIL_QUOTE[quote], add)
    sink('"')
    return True


def _read_escape(stream: Stream) -> Reading[str]:
    """Reads what follows a backslash, and returns it as JSON. As in Python, an unknown escape keeps its backslash."""
    letter = yield from stream.read()
    if letter not in _NUM_HEX_DIGITS:
        return escaped(_ESCAPES.get(letter, "\\" + letter))
    digits = yield from stream.read(_NUM_HEX_DIGITS[letter])
    if not re.fullmatch("[0-9a-fA-F]+", digits) or int(digits, 16) > sys.maxunicode:
        return escaped(f"\\{letter}{digits}")
    return json.dumps(chr(int(digits, 16)))[1:-1]  # it stays an escape, since it may be half of a surrogate pair
