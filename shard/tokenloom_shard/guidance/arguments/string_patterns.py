"""Turns what a schema says of a string into a terminal for its bare text. llguidance does so only for JSON strings."""

import functools
import re

from llguidance import LLMatcher, regex_to_lark

from tokenloom_shard.guidance.arguments.members import repeat
from tokenloom_shard.guidance.schemas.string_formats import FORMATS
from tokenloom_text.shapes import Shape

_PIECE = re.compile(r"\\[pP]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\(\?:|.", re.DOTALL)  # of a pattern
_ANY = "(?s:.*)"
_MAX_GROUPS = 8  # within each other, that are searched for anchors


def has_pattern(shape: Shape) -> bool:
    return bool(shape.keyword("pattern", str)) or any(name in FORMATS for name in shape.keyword("format", str))


def conditions(shape: Shape, is_lenient: bool) -> list[str]:
    """Give the terminals that the bare text must all match, or raise `ValueError`."""
    found = [_lexeme(FORMATS[name]) for name in shape.keyword("format", str) if name in FORMATS]
    for pattern in shape.keyword("pattern", str):
        if terminal := containing(pattern):
            found.append(terminal)
        elif not is_lenient:
            raise ValueError(f"the pattern {pattern[:100]!r} cannot be enforced on a string without quotes")
    least, most = shape.bounds("Length")
    return [*found, repeat("/(?s:.)/", least, most)]


@functools.lru_cache(1024)
def containing(pattern: str) -> str | None:
    """Give a terminal for any text in which the pattern is found, or None if llguidance cannot enforce it."""
    terminal = _lexeme(_whole(_PIECE.findall(pattern), 0))
    return None if LLMatcher.validate_grammar(f"start: {terminal}") else terminal


def _whole(pieces: list[str], depth: int) -> str:
    """Rewrite a pattern that is searched for as one that matches the whole text, and has no anchors."""
    options = []
    for branch in _branches(pieces):
        if depth < _MAX_GROUPS and _is_one_group(branch):
            options.append(_whole(branch[1:-1], depth + 1))
            continue
        before = "" if branch[:1] == ["^"] else _ANY
        after = "" if branch[-1:] == ["$"] else _ANY
        inner = branch[0 if before else 1 : None if after else -1]
        options.append(f"{before}(?:{''.join(inner)}){after}")
    return "|".join(options)


def _branches(pieces: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for piece, depth in zip(pieces, _depths(pieces), strict=True):
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches


def _is_one_group(pieces: list[str]) -> bool:
    return len(pieces) > 2 and pieces[1] != "?" and pieces[-1] == ")" and all(_depths(pieces)[:-1])


def _depths(pieces: list[str]) -> list[int]:
    """Give the number of groups that are open after each piece."""
    depths = []
    depth = 0
    for piece in pieces:
        if piece in ("(", "(?:"):
            depth += 1
        elif piece == ")":
            depth -= 1
        depths.append(depth)
    return depths


def _lexeme(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"
