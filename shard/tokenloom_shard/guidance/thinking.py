"""Follows a reply's reasoning, and says which token must come once it has spent its thinking budget.

Markers are looked for in the reply's bytes, since a model can spell a plain-text marker with many different tokens.
The answer depends on the reply's tokens alone, so nothing needs undoing when drafts are rejected or a sequence resumes.
"""

import functools
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_proto.rules import check_token_ids
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_text.tokenizer import Tokenizer

CHARACTER_TOKENS = 8  # the most that reasoning may overrun to finish a character, since a model may never finish one
_CHARACTER_BYTES = 4
_UNFINISHED_CHARACTER = re.compile(rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")


class _Place(NamedTuple):
    """Where a reply stands after some of its tokens."""

    stage: Literal["opening", "reasoning", "answer"]
    tail: bytes = b""  # the last of the stage's text, in which a marker may have begun
    num_reasoned: int = 0  # tokens


class ThinkingBudget:
    """Owns one sequence's place in its reasoning. It reads each token once, and none after the reasoning."""

    def __init__(self, asked: pb.ThinkingBudget, end_ids: list[int], token_bytes: Callable[[int], bytes]) -> None:
        """`end_ids` spell the first of the ends."""
        self._max_tokens = asked.max_tokens
        self._starts = [start.encode().lstrip() for start in asked.starts]
        self._ends = [end.encode() for end in asked.ends]
        self._token_bytes = token_bytes

        self._end_ids = end_ids
        # The text that precedes each of those tokens, and last the text of them all.
        *self._before_end_ids, whole = itertools.accumulate(map(self._token_bytes, self._end_ids), initial=b"")
        if not self._has_end(whole):
            raise InvalidRequest("begins with a text that the model's tokens cannot spell", "thinking_budget.ends")
        self._tail_bytes = max(_CHARACTER_BYTES, len(whole), *map(len, self._ends))

        self._place = _Place("opening" if self._starts else "reasoning")
        self._num_read = 0  # of the reply's tokens

    def read(self, tokens: Sequence[int], first: int) -> None:
        """Catch up with the reply, which is `tokens` from `first` on."""
        if self._place.stage != "answer":
            self._place = functools.reduce(self._after, tokens[first + self._num_read :], self._place)
            self._num_read = len(tokens) - first

    def due_token(self, drafts: Sequence[int]) -> int | None:
        """Give the token that must follow what has been read and these drafts, or None if the model may choose."""
        if self._place.stage == "answer" or self._place.num_reasoned + len(drafts) < self._max_tokens:
            return None
        place = functools.reduce(self._after, drafts, self._place)
        overrun = place.num_reasoned - self._max_tokens
        if place.stage != "reasoning" or overrun < 0:
            return None
        # Whether the model began the end by itself or was made to, it goes on from there.
        num_written = max(count for count, text in enumerate(self._before_end_ids) if place.tail.endswith(text))
        if not num_written and overrun < CHARACTER_TOKENS and _UNFINISHED_CHARACTER.search(place.tail):
            return None
        return self._end_ids[num_written]

    def _after(self, place: _Place, token: int) -> _Place:
        if place.stage == "answer":
            return place
        text = place.tail + self._token_bytes(token)
        if place.stage == "opening":
            return self._after_opening(text.lstrip())
        return self._within_reasoning(text, place.num_reasoned + 1)

    def _after_opening(self, text: bytes) -> _Place:
        for start in self._starts:
            if text.startswith(start):
                return self._within_reasoning(text.removeprefix(start), num_reasoned=0)
        may_yet_open = any(start.startswith(text) for start in self._starts)
        return _Place("opening", text) if may_yet_open else _Place("answer")

    def _within_reasoning(self, text: bytes, num_reasoned: int) -> _Place:
        if self._has_end(text):
            return _Place("answer")
        return _Place("reasoning", text[-self._tail_bytes :], num_reasoned)

    def _has_end(self, text: bytes) -> bool:
        return any(map(text.__contains__, self._ends))


class ThinkingBudgets:
    """Owns the tokenizer that budgets read with. Any thread may use it. It costs nothing until the first budget."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._lock = threading.Lock()

    def start(self, asked: pb.ThinkingBudget, generated: Sequence[int]) -> ThinkingBudget:
        """Give a budget that has read the tokens generated so far, or raise `InvalidRequest`."""
        with self._lock:
            tokenizer = self._tokenizer
        end_ids = tokenizer.encode(asked.ends[0], add_special_tokens=False)
        check_token_ids("thinking_budget.ends", end_ids, self._vocab_size)
        budget = ThinkingBudget(asked, end_ids, tokenizer.token_bytes)
        budget.read(generated, 0)
        return budget

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer(self._folder)
        except StartupError as error:
            raise InvalidRequest(f"needs the model's tokenizer: {error}", "thinking_budget") from None
