"""The text that surrounds a tool call's arguments. A pattern can be written out, matched, and made into a grammar.

A pattern is a tuple of parts, which follow one another. A string stands for itself, and may hold special tokens.

The grammar engine's lexer is greedy and never goes back. So whitespace that may vary is a part of its own, and of two
alternatives neither should end in the middle of the other's string.
"""

import enum
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import regex

# A tool's name has none of the characters that end one in some format.
NAME_CHARACTER = r"""[^\s\x00-\x1f\x7f"'`\\<>()\[\]{},=]"""


class Slot(enum.Enum):
    NAME = "name"  # of the tool that is called


@dataclass(frozen=True)
class Varying:
    """Plain text that has many spellings. Its regex is bounded, and means the same to Python and to Rust."""

    usual: str
    regex: str


@dataclass(frozen=True)
class Either:
    """Any one of several patterns. The first is the usual one."""

    options: tuple["Pattern", ...]


Part = str | Slot | Varying | Either
Pattern = tuple[Part, ...]

_GAP = r"(?: |\n{1,3})?"
_JSON_GAP = r"(?: |\n[ \t]{0,16})?"
_JSON_WORD = re.compile(r'"\w+"|\S')

NAME = Slot.NAME
GAP = Varying("", _GAP)  # whitespace between markers
NEWLINE = Varying("\n", _GAP)  # the same, where the template has a newline
INDEX = Varying("0", "[0-9]{1,6}")  # the model's own count of its calls
ID = Varying("call00001", "[A-Za-z0-9_-]{1,48}")  # the model's own id for a call; clients get one of ours


def either(*options: Part | Pattern) -> Either:
    return Either(tuple(option if isinstance(option, tuple) else (option,) for option in options))


def optional(*parts: Part) -> Either:
    """Returns a part that is usually left out."""
    return Either(((), parts))


def spaced(text: str) -> Varying:
    """Returns a piece of JSON whose words and punctuation may be spaced in any way, or not at all.

    Whitespace may also stand at either end if `text` has it there. That of the start is not written.
    """
    words = [re.escape(word) for word in _JSON_WORD.findall(text)]
    before = [""] if text[0].isspace() else []
    after = [""] if text[-1].isspace() else []
    return Varying(text.lstrip(), _JSON_GAP.join([*before, *words, *after]))


def write(pattern: Pattern, name: str = "", index: int = 0) -> str:
    """Returns the usual spelling."""
    texts = []
    for part in pattern:
        match part:
            case str():
                texts.append(part)
            case Slot():
                texts.append(name)
            case Varying():
                texts.append(str(index) if part == INDEX else part.usual)
            case Either():
                texts.append(write(part.options[0], name, index))
    return "".join(texts)


def strings(pattern: Pattern) -> Iterator[str]:
    """Yields the parts that may hold special tokens."""
    for part in pattern:
        if isinstance(part, str):
            yield part
        elif isinstance(part, Either):
            for option in part.options:
                yield from strings(option)


def has_name(part: Part) -> bool:
    if isinstance(part, Either):
        return any(has_name(inner) for option in part.options for inner in option)
    return part is NAME


@functools.cache
def compiled(pattern: Pattern) -> "regex.Pattern[str]":
    """Returns a regex, in which the tool is the group `name`. Unlike `re`, this library can match a beginning."""
    return regex.compile(_as_regex(pattern))


def _as_regex(pattern: Pattern) -> str:
    pieces = []
    for part in pattern:
        match part:
            case str():
                pieces.append(re.escape(part))
            case Slot():
                pieces.append(f"(?P<name>{NAME_CHARACTER}+)")
            case Varying():
                pieces.append(f"(?:{part.regex})")
            case Either():
                pieces.append(f"(?:{'|'.join(map(_as_regex, part.options))})")
    return "".join(pieces)
