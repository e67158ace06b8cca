"""Tokens to text, one at a time."""

import codecs
from collections.abc import Sequence

from tokenloom_text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back part of a character until the rest arrives. With no context at all, the tokens begin a text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int] | None = (),
        skip_special_tokens: bool = True,
        kept: Sequence[str] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if kept:
            self._skipped -= {tokenizer.token_id(token) for token in kept}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_at_start = context is None
        for id_ in (context or ())[-3:]:  # a prompt given as ids may end inside a character
            self.add(id_)

    def add(self, id_: int) -> str:
        if id_ in self._skipped:
            return ""
        text = self._utf8.decode(self.tokenizer.token_bytes(id_))
        is_first, self._is_at_start = self._is_at_start, False
        return text.removeprefix(" ") if is_first and not self.tokenizer.decode([id_]).startswith(" ") else text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
