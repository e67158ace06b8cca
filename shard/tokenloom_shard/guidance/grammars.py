"""Compiles grammars, and follows a sequence through one."""

import functools
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.lark import translate
from tokenloom_shard.guidance.markers import Markers
from tokenloom_shard.guidance.time_limit import time_limit
from tokenloom_shard.guidance.tool_failures import compile_with_tools
from tokenloom_text.tokenizer import Tokenizer

CACHED_GRAMMARS = 128
LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=50_000)  # a choice is an item
# An ambiguous grammar makes each mask slower than the last. So a sequence has a reserve of CPU time, which each token
# tops up by the allowance and each mask draws on. When it runs out, the sequence ends.
MASK_ALLOWANCE = 0.025  # seconds
MASK_RESERVE = 1.0  # seconds


class Mask(NamedTuple):
    """Says which tokens may come at one place in a grammar."""

    bits: NDArray[np.uint8]  # one for each token
    is_complete: bool  # whether it allows nothing but the end

    def allows(self, token: int) -> bool:
        byte, bit = divmod(token, 8)
        return byte < len(self.bits) and bool(self.bits[byte] >> bit & 1)

    @property
    def forced_token(self) -> int | None:
        """The one token that can come, if there is only one and it is not the end."""
        if self.is_complete or np.count_nonzero(self.bits) != 1:
            return None
        byte = int(self.bits.argmax())
        bits = int(self.bits[byte])
        return 8 * byte + bits.bit_length() - 1 if bits.bit_count() == 1 else None


class Constraint:
    """Owns one sequence's place in its grammar, and the mask of the tokens that may come next.

    It has a mask once it has been advanced, if only by no tokens. One thread at a time may advance it.
    """

    def __init__(self, matcher: LLMatcher) -> None:
        self.num_read = 0  # of the reply's tokens
        self.bits: NDArray[np.uint8] = np.zeros(0, np.uint8)  # the mask: a bit for each token that may follow those
        self.is_complete = False  # whether the mask allows nothing but the end
        self.problem = ""  # why it cannot go on
        self.last_cost_s = 0.0
        self.advancing: Future[None] | None = None  # while a worker has it
        self._matcher = matcher
        self._reserve = MASK_RESERVE

    @property
    def next_mask(self) -> Mask:
        return Mask(self.bits, self.is_complete)

    def branch(self) -> "Constraint":
        """Give a copy that can be advanced by tokens which may never come. Nothing that befalls it harms this one."""
        return Constraint(self._matcher.deep_copy())

    def mask(self, tokens: Sequence[int], first: int) -> NDArray[np.uint8]:
        """Give the mask that follows the reply, which is `tokens` from `first` on, or raise `ValueError`."""
        self.advance(tokens[first + self.num_read :])
        if self.problem:
            raise ValueError(self.problem)
        return self.bits

    def advance(self, tokens: Sequence[int]) -> None:
        """Read the reply's next tokens, and compute the mask that follows them, or set `problem`."""
        self.num_read += len(tokens)
        if self._reserve < 0:
            self.problem = "it takes too long to follow; make it less ambiguous"
            return
        start = time.thread_time()
        try:
            self._matcher.consume_tokens(list(tokens))
            self.bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        except Exception as error:  # the library does not say what it may raise
            self.problem = _cause(str(error))
            return
        self.is_complete = self._matcher.is_stopped()
        if self._matcher.is_error():
            self.problem = _cause(self._matcher.get_error())
        if tokens:  # the first mask is the slowest, and says little about the others
            self.last_cost_s = time.thread_time() - start
            self._reserve = min(MASK_RESERVE, self._reserve + MASK_ALLOWANCE) - self.last_cost_s


class Grammars:
    """Owns the compiled grammars that were used last, and llguidance's index of the vocabulary.

    Any thread may use it. It costs nothing until the first grammar.
    """

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._lock = threading.Lock()
        self.compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def start(self, grammar: pb.Grammar, generated: Sequence[int]) -> Constraint:
        """Give a constraint that has read the tokens generated so far, or raise `InvalidRequest`."""
        constraint = self._new_constraint(grammar, generated)
        # The copies of a matcher share its lexer, which stays broken once any sequence has run it out of fuel.
        if constraint.problem.startswith("lexer error"):
            self.compiled.cache_clear()
            constraint = self._new_constraint(grammar, generated)
        if constraint.problem:
            raise InvalidRequest(f"do not fit the grammar: {constraint.problem}", "generated_ids")
        return constraint

    def _new_constraint(self, grammar: pb.Grammar, generated: Sequence[int]) -> Constraint:
        matcher = self.compiled(grammar.SerializeToString())
        with self._lock:  # the library lends a matcher to one thread at a time
            constraint = Constraint(matcher.deep_copy())
        constraint.advance(generated)
        return constraint

    @functools.cached_property
    def _vocabulary(self) -> tuple[LLTokenizer, Markers]:
        """Indexing the vocabulary holds the GIL throughout, so it pauses the steps, once."""
        ours = Tokenizer(self._folder)
        added = ours.added_tokens()
        size = max(self._vocab_size, max(added.values(), default=0) + 1)
        indexed = LLTokenizer(ours.to_json(), size, self._eos_token_ids)
        ids = {text: id_ for text, id_ in added.items() if indexed.is_special_token(id_)}
        return indexed, Markers(ids, set(ids.values()) - ours.special_ids - set(self._eos_token_ids))

    def _compile(self, grammar: bytes) -> LLMatcher:
        try:
            with time_limit():
                return compile_with_tools(pb.Grammar.FromString(grammar), self._matcher)
        except ValueError as error:
            raise InvalidRequest(f"cannot be enforced: {error}", "grammar") from None

    def _matcher(self, grammar: pb.Grammar) -> LLMatcher:
        """Compile the grammar as it is, or raise `ValueError`."""
        try:
            with self._lock:
                tokenizer, markers = self._vocabulary
            matcher = LLMatcher(tokenizer, translate(grammar, markers), log_level=0, limits=LIMITS)
            Constraint(matcher).mask([], 0)  # the first is the slowest, and shows a grammar that allows nothing
        except InvalidRequest:
            raise
        except Exception as error:  # the GBNF parser raises nothing narrower
            cause = "it nests too deeply" if isinstance(error, RecursionError) else _cause(str(error))
            raise ValueError(cause) from None
        return matcher


def _cause(message: str) -> str:
    """Shorten an error of llguidance's to one line for the user."""
    if "<backtrace>" in message:  # llguidance panics when it runs out of numbers for rules
        return f"it is too large for the grammar engine, or breaks it ({message.splitlines()[0][:100]})"
    summary, _, _ = message[:2000].partition("<non-verbose/>")
    return " ".join(summary.split())[:500]
