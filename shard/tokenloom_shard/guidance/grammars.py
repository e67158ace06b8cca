"""Compiles grammars, and follows a sequence through one."""

import functools
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.lark import Markers, translate
from tokenloom_text.tokenizer import Tokenizer

CACHED_GRAMMARS = 128
LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=50_000)  # a choice is an item
# Masks are computed within a step, and an ambiguous grammar makes each slower than the last. In seconds of CPU time:
MASK_ALLOWANCE, MASK_RESERVE = 0.025, 1.0


class Constraint:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._num_read = 0
        self._reserve = MASK_RESERVE

    @property
    def is_complete(self) -> bool:
        """Whether the last mask allowed nothing but the end."""
        return self._matcher.is_stopped()

    def mask(self, tokens: Sequence[int], first: int) -> NDArray[np.uint8]:
        """A bit for each token that may follow the reply, which is `tokens` from `first` on. Raises `ValueError`."""
        if self._reserve < 0:
            raise ValueError("it takes too long to follow; make it less ambiguous")
        start = time.thread_time()
        self._matcher.consume_tokens(list(tokens[first + self._num_read :]))
        self._num_read = len(tokens) - first
        mask = self._matcher.compute_bitmask()
        if self._num_read:  # the first mask is computed off the step loop
            self._reserve = min(MASK_RESERVE, self._reserve + MASK_ALLOWANCE) - (time.thread_time() - start)
        if self._matcher.is_error():
            raise ValueError(_cause(self._matcher.get_error()))
        return np.frombuffer(mask, np.uint8)


class Grammars:
    """Any thread may use it. It costs nothing until the first grammar."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._folder, self._vocab_size, self._eos_token_ids = folder, vocab_size, list(eos_token_ids)
        self._lock = threading.Lock()
        self.compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def start(self, grammar: pb.Grammar, generated: Sequence[int]) -> Constraint:
        matcher = self.compiled(grammar.SerializeToString())
        with self._lock:  # the library lends a matcher to one thread at a time
            constraint = Constraint(matcher.deep_copy())
        try:
            constraint.mask(generated, 0)
        except ValueError as error:
            raise InvalidRequest(f"do not fit the grammar: {error}", "generated_ids") from None
        return constraint

    @functools.cached_property
    def _vocabulary(self) -> tuple[LLTokenizer, Markers]:
        ours = Tokenizer(self._folder)
        added = ours.added_tokens()
        size = max(self._vocab_size, max(added.values(), default=0) + 1)
        theirs = LLTokenizer(ours.to_json(), size, self._eos_token_ids)
        return theirs, Markers({text: id_ for text, id_ in added.items() if theirs.is_special_token(id_)})

    def _compile(self, grammar: bytes) -> LLMatcher:
        try:
            with self._lock:
                tokenizer, markers = self._vocabulary
            text = translate(pb.Grammar.FromString(grammar), markers)
            matcher = LLMatcher(tokenizer, text, log_level=0, limits=LIMITS)
            Constraint(matcher).mask([], 0)  # the first is the slowest, and shows a grammar that allows nothing
        except Exception as error:  # the GBNF parser raises nothing narrower
            cause = "it nests too deeply" if isinstance(error, RecursionError) else _cause(str(error))
            raise InvalidRequest(f"cannot be enforced: {cause}", "grammar") from None
        return matcher


def _cause(message: str) -> str:
    if "<backtrace>" in message:  # llguidance panics when it runs out of numbers for rules
        return f"it is too large for the grammar engine, or breaks it ({message.splitlines()[0][:100]})"
    return " ".join(message[:2000].partition("<non-verbose/>")[0].split())[:500]
