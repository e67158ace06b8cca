"""Keeps the control tokens that a user writes as plain text, for models that set `sanitize_control_tokens`.

A prompt travels as one string, so three of Unicode's noncharacters say which parts of it are not tokens. Before the
chat template runs, each control token in its input is put between _START and _END, where the template can still find
it. Afterwards a _GAP goes inside each of those, so that the tokenizer does not. The tokenizer then drops all three.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

_START = "\ufdd0"
_END = "\ufdd1"
_GAP = "\ufdd2"
_MARKS = re.compile(f"[{_START}{_END}{_GAP}]")
_NEVER_MATCHES = "(?!)"


class ControlTokens:
    """Finds a tokenizer's control tokens in the input of a chat template, and disarms them in its output."""

    def __init__(self, added: Iterable[tokenizers.AddedToken], listed: list[str] | None, template: str) -> None:
        """They are the special tokens, and the `listed` ones or, without a list, those that the template writes."""
        self._disarmed: dict[str, str] = {}
        for token in added:
            text = token.content
            is_in_template = listed is None and text in template and not text.isspace()
            is_listed = listed is not None and text in listed
            if token.special or is_in_template or is_listed:
                gap = _END if token.normalized else _GAP  # such a token is looked for after _GAP has been dropped
                self._disarmed[text] = gap.join(text)
        self._token = re.compile(_any_of(sorted(self._disarmed)) or _NEVER_MATCHES)
        self._marked_token = re.compile(f"(?<={_START}){self._token.pattern}(?={_END})")

    def mark(self, value: Any) -> Any:
        """Give a copy of messages, tools or other JSON, with the control tokens in all its strings marked."""
        if isinstance(value, str):
            return self._token.sub(rf"{_START}\g<0>{_END}", _MARKS.sub("", value))
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mark(item) for item in value]
        return value

    def disarm(self, prompt: str) -> str:
        """Break up each marked token in a rendered prompt, so that it is tokenized as text."""
        return self._marked_token.sub(lambda match: self._disarmed[match[0]], prompt)


class Sanitizer:
    """Makes a tokenizer ignore _GAP, and end a word at _START and _END."""

    def __init__(self, backend: tokenizers.Tokenizer, listed: list[str] | None) -> None:
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_GAP, ""), *_steps(backend.normalizer)])
        split = pre_tokenizers.Split(tokenizers.Regex(f"[{_START}{_END}]"), "removed")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, *_steps(backend.pre_tokenizer)])
        self._added = list(backend.get_added_tokens_decoder().values())
        self._listed = listed
        self._by_template: dict[str, ControlTokens] = {}

    def control_tokens(self, template: str) -> ControlTokens:
        if template not in self._by_template:
            self._by_template[template] = ControlTokens(self._added, self._listed, template)
        return self._by_template[template]


def _steps(stage: Any) -> list[Any]:
    """List the steps of a tokenizer's normalizer or pre-tokenizer, which may be one, a sequence or None."""
    if isinstance(stage, normalizers.Sequence | pre_tokenizers.Sequence):
        return list(iter(stage))
    return [] if stage is None else [stage]


def _any_of(texts: list[str]) -> str:
    """Give a pattern for the longest of these sorted texts. It is a tree, since there may be thousands to try."""
    branches = []
    for first, group in itertools.groupby(filter(None, texts), lambda text: text[0]):
        branches.append(re.escape(first) + _any_of([text[1:] for text in group]))
    if not branches:
        return ""
    optional = "?" if "" in texts else ""
    return f"(?:{'|'.join(branches)}){optional}"
