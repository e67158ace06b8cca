"""Bounds what the sequences of one submission cost together, where a small body can ask for a great deal."""

import contextlib
import contextvars
from collections.abc import Iterator

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, TooCostly, TooLong
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.request import Request, Shared, ValidRequest
from tokenloom_text.stop_patterns import PatternPool

# What the sequences carry to the shard. Each has its own copy of its grammar, token lists and embeddings.
MAX_GRAMMARS_BYTES = 2**26
MAX_LISTED_TOKENS = 2**23
MAX_EMBEDDINGS_BYTES = 2**30

# What they bring back.
MAX_PROMPT_LOGPROBS = 4_000_000  # alternatives included
MAX_ALTERNATIVES = 500_000_000  # of the tokens that may be generated
MAX_HIDDEN_VALUES = 2**24


class Budget:
    """Counts what is spent on requests without showing in their body or reply: copies, and compiled stop patterns."""

    def __init__(self) -> None:
        self.patterns = PatternPool()
        self._num_listed_tokens = 0
        self._num_grammar_bytes = 0
        self._num_embeddings_bytes = 0

    def count_copies(self, request: Request, shared: Shared) -> None:
        """Adds what the request's sequences carry to the shard, and raises if a sum is then over its limit."""
        self._num_grammar_bytes += shared.num_grammar_bytes * request.n
        if self._num_grammar_bytes > MAX_GRAMMARS_BYTES:
            raise TooCostly(f"The grammar's size times the number of sequences is over {MAX_GRAMMARS_BYTES} bytes")
        self._num_listed_tokens += shared.num_listed_tokens * request.n
        if self._num_listed_tokens > MAX_LISTED_TOKENS:
            raise TooCostly(
                "The tokens in `logit_bias`, `bad_words`, `allowed_token_ids` and `stop_token_ids`, "
                f"times the number of sequences, are over {MAX_LISTED_TOKENS}"
            )
        self._num_embeddings_bytes += len(request.embeddings) * request.n
        if self._num_embeddings_bytes > MAX_EMBEDDINGS_BYTES:
            problem = f"as float32, times the number of sequences, is over {MAX_EMBEDDINGS_BYTES} bytes"
            raise TooCostly(problem, "prompt")


_common_budget: contextvars.ContextVar[Budget | None] = contextvars.ContextVar("budget", default=None)


@contextlib.contextmanager
def one_budget() -> Iterator[None]:
    """Makes all the submissions of the tasks that are started within this draw on a single budget."""
    token = _common_budget.set(Budget())
    try:
        yield
    finally:
        _common_budget.reset(token)


def budget_for_submission() -> Budget:
    """Returns a fresh budget, unless this task was started within `one_budget`."""
    return _common_budget.get() or Budget()


def check_outputs(requests: list[ValidRequest], info: pb.InfoResponse) -> None:
    """Bounds what a submission's sequences may return together."""
    _check_hidden_states(requests, info)
    _check_token_scores(requests, info)
    _check_prompt_logprobs(requests)
    _check_alternatives(requests, info)


def _check_hidden_states(requests: list[ValidRequest], info: pb.InfoResponse) -> None:
    num_rows = 0
    for valid in requests:
        sequence = valid.sequence
        if valid.request.hidden_states or sequence.pooling.task == pb.TASK_TOKEN_EMBED:
            length = len(sequence.prompt_ids) + rules.max_new_tokens(sequence, info.limits)
            num_rows += length * valid.request.n
    if num_rows * info.hidden_size <= MAX_HIDDEN_VALUES:
        return
    max_rows = MAX_HIDDEN_VALUES // info.hidden_size
    if requests[0].request.pooling:
        raise TooLong(f"The inputs have {num_rows} tokens; a vector for each can be had for {max_rows} at a time")
    raise InvalidRequest(f"may cover {max_rows} prompt and new tokens, got {num_rows}", "return_hidden_states")


def _check_token_scores(requests: list[ValidRequest], info: pb.InfoResponse) -> None:
    sequences = (valid.sequence for valid in requests)
    num_rows = sum(len(one.prompt_ids) for one in sequences if one.pooling.task == pb.TASK_TOKEN_CLASSIFY)
    if num_rows * len(info.labels) > MAX_HIDDEN_VALUES:
        max_rows = MAX_HIDDEN_VALUES // len(info.labels)
        raise TooLong(f"The inputs have {num_rows} tokens; scores for each can be had for {max_rows} at a time")


def _check_prompt_logprobs(requests: list[ValidRequest]) -> None:
    count = 0
    for valid in requests:
        sequence = valid.sequence
        if sequence.logprobs.prompt_from:
            num_scored = len(sequence.prompt_ids) - sequence.logprobs.prompt_from
            count += num_scored * (1 + _alternatives_per_token(sequence)) * valid.request.n
    if count > MAX_PROMPT_LOGPROBS:
        raise InvalidRequest(f"The request asks for {count} prompt logprobs; the limit is {MAX_PROMPT_LOGPROBS}")


def _check_alternatives(requests: list[ValidRequest], info: pb.InfoResponse) -> None:
    count = 0
    for valid in requests:
        max_new_tokens = rules.max_new_tokens(valid.sequence, info.limits)
        count += max_new_tokens * _alternatives_per_token(valid.sequence) * valid.request.n
    if count > MAX_ALTERNATIVES:
        raise InvalidRequest(
            f"The request may return {count} alternatives of new tokens; the limit is {MAX_ALTERNATIVES}. "
            "Ask for fewer sequences, new tokens or alternatives"
        )


def _alternatives_per_token(sequence: pb.Sequence) -> int:
    return sequence.logprobs.top + len(sequence.logprobs.token_ids)
