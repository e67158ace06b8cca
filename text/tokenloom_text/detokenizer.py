"""Turns tokens into text, one at a time."""

import codecs
from collections.abc import Sequence

from tokenloom_text.tokenizer import Tokenizer

MAX_PARTIAL_BYTES = 3  # of an unfinished character in UTF-8, and so the most tokens that it can span


class Detokenizer:
    """Gives the text that each token of one sequence adds, and holds back part of a character until the rest arrives.

    `context` has the tokens that come before. If it is None, the tokens begin a text, whose first space some tokenizers
    drop. `kept` names special tokens that stay in the text even though the others are skipped.
    """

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
        for id_ in (context or ())[-MAX_PARTIAL_BYTES:]:  # a prompt given as ids may end inside a character
            self.add(id_)

    def add(self, id_: int) -> str:
        if id_ in self._skipped:
            return ""
        text = self._utf8.decode(self.tokenizer.token_bytes(id_))
        if self._is_at_start:
            self._is_at_start = False
            keeps_first_space = _leading_spaces(self.tokenizer.decode([id_])) >= _leading_spaces(text)
            if not keeps_first_space:
                return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
