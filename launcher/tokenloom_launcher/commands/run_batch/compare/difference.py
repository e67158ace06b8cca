"""Finds where two answers first part, and words it: by the token where there is one, or else by the field."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tokenloom_launcher.commands.run_batch.input_file import shown
from tokenloom_text.tokenizer import Tokenizer

Path = tuple[str | int, ...]
FindTokenizer = Callable[[], Tokenizer | None]  # it is loaded only once it is needed

# The fields that hold generated text, by the order in which a model writes them.
TEXT_FIELDS = (
    ("reasoning", "reasoning_content", "thinking"),
    ("text", "content", "response", "generated_text"),
    ("name", "arguments", "input"),
)
RANKS = {name: rank for rank, names in enumerate(TEXT_FIELDS) for name in names}
CONTEXT_TOKENS = 5  # that are shown before the one that differs
CONTEXT_CHARACTERS = 20
THE_END = "the end"
TOKENIZED_AGAIN = " (by tokenizing the text again)"


class _Change(NamedTuple):
    path: Path
    before: Any
    after: Any


def differences(before: Any, after: Any, find_tokenizer: FindTokenizer) -> list[str]:
    """Give the first difference in each choice, or if those agree, the first in the rest. Equal answers have none."""
    found = [_first_difference(*choice, find_tokenizer) for choice in _choices(before, after)]
    if not any(found):
        found = [_first_difference((), before, after, find_tokenizer)]
    return [text for text in found if text]


def _choices(before: Any, after: Any) -> Iterator[_Change]:
    """Pair up the parts that were generated apart from each other."""
    match before, after:
        case {"choices": list(earlier)}, {"choices": list(later)}:
            yield from (_Change(("choices", i), *pair) for i, pair in enumerate(zip(earlier, later, strict=False)))
        case [{"output_ids": _}, *_], list():  # SGLang's reply to several prompts
            yield from (_Change((i,), *pair) for i, pair in enumerate(zip(before, after, strict=False)))


def _first_difference(path: Path, before: Any, after: Any, find_tokenizer: FindTokenizer) -> str | None:
    changes = _changes(path, before, after)
    first = next(changes, None)
    if not first:
        return None
    earlier_tokens = _listed_tokens(before)
    later_tokens = _listed_tokens(after)
    has_tokens = earlier_tokens is not None and later_tokens is not None
    if has_tokens and earlier_tokens != later_tokens:
        return _token_difference(path, earlier_tokens or [], later_tokens or [], find_tokenizer())
    texts = filter(_is_of_text, itertools.chain([first], changes))
    if text := min(texts, key=lambda change: RANKS[str(change.path[-1])], default=None):
        return _text_difference(text.path, text.before or "", text.after or "", find_tokenizer())
    return ("the tokens are the same, but " if has_tokens else "") + _field_difference(first)


def _changes(path: Path, before: Any, after: Any) -> Iterator[_Change]:
    """Give each value that differs. A list of numbers is one value, and a field that is missing counts as null."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _changes((*path, key), before.get(key), after.get(key))
    elif isinstance(before, list) and isinstance(after, list) and not _are_vectors(before, after):
        for index, pair in enumerate(itertools.zip_longest(before, after)):
            yield from _changes((*path, index), *pair)
    else:
        yield _Change(path, before, after)


def _are_vectors(before: Any, after: Any) -> bool:
    if not (isinstance(before, list) and isinstance(after, list) and len(before) == len(after) > 1):
        return False
    numbers = before + after
    return all(isinstance(each, int | float) for each in numbers) and any(isinstance(each, float) for each in numbers)


def _is_of_text(change: _Change) -> bool:
    are_texts = all(isinstance(value, str | None) for value in (change.before, change.after))
    is_text_field = bool(change.path) and change.path[-1] in RANKS and "top_logprobs" not in change.path
    return are_texts and is_text_field and bool(change.before or change.after)


def _listed_tokens(choice: Any) -> list[Any] | None:
    """Give the ids or else the texts of the generated tokens, if the request has asked for them."""
    match choice:
        case {"token_ids": list(tokens)} | {"output_ids": list(tokens)} | {"logprobs": {"tokens": list(tokens)}}:
            return tokens
        case {"logprobs": {"content": list(entries)}} | {"logprobs": list(entries)}:
            return [entry["token"] for entry in entries]
        case {"details": {"tokens": list(entries)}}:
            return [entry["id"] if isinstance(entry, dict) else entry[0] for entry in entries]
    return None


def _text_difference(path: Path, before: str, after: str, tokenizer: Tokenizer | None) -> str:
    """A reply that lists no tokens is split into them again, as the model would read it, not as it wrote it."""
    if tokenizer:
        earlier_ids, later_ids = (tokenizer.encode(_whole(text), add_special_tokens=False) for text in (before, after))
        if earlier_ids != later_ids:
            return _token_difference(path, earlier_ids, later_ids, tokenizer) + TOKENIZED_AGAIN
    index = _common_length(before, after)
    earlier, later = (text[index : index + CONTEXT_CHARACTERS] for text in (before, after))
    context = before[max(index - CONTEXT_CHARACTERS, 0) : index]
    return _parting(f"character {index + 1}", path, context, *(shown(t) if t else THE_END for t in (earlier, later)))


def _whole(text: str) -> str:
    """A tokenizer takes no halves of surrogate pairs."""
    return text.encode(errors="replace").decode()


def _token_difference(path: Path, before: list[Any], after: list[Any], tokenizer: Tokenizer | None) -> str:
    index = _common_length(before, after)

    def text_of(token: int | str) -> str:
        if isinstance(token, str):
            return token
        return tokenizer.token_text(token) if tokenizer else ""

    def named(tokens: list[Any]) -> str:
        if index == len(tokens):
            return THE_END
        token = tokens[index]
        if isinstance(token, str):
            return shown(token)
        return f"{shown(text_of(token))} (id {token})" if tokenizer else f"id {token}"

    context = "".join(map(text_of, before[max(index - CONTEXT_TOKENS, 0) : index]))
    return _parting(f"token {index + 1}", path, context, named(before), named(after))


def _parting(position: str, path: Path, context: str, before: str, after: str) -> str:
    place = f"{position} of {_spelled(path)}"
    if context:
        place += f", after {shown(context)},"
    return f"{place} was {before} and is now {after}"


def _field_difference(change: _Change) -> str:
    path, before, after = change
    if not _are_vectors(before, after):
        return f"{_spelled(path)} was {shown(before)} and is now {shown(after)}"
    index = _common_length(before, after)
    gaps = [math.fabs(earlier - later) for earlier, later in zip(before, after, strict=True) if earlier != later]
    first = _field_difference(_Change((*path, index), before[index], after[index]))
    return f"{first} ({len(gaps):,} of {len(before):,} numbers differ, by at most {max(gaps):.2g})"


def _common_length(before: Sequence[Any], after: Sequence[Any]) -> int:
    unequal = (index for index, (one, other) in enumerate(zip(before, after, strict=False)) if one != other)
    return next(unequal, min(len(before), len(after)))


def _spelled(path: Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".") or "the reply"
