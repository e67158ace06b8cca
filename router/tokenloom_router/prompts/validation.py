"""Turns a call's requests into sequences, and bounds what they cost, each alone and all together."""

import contextlib
import contextvars
import secrets
from array import array
from collections.abc import Iterator, Sequence

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, TooCostly, TooLong
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.capabilities import require
from tokenloom_router.prompts.pooling_input import tokenize
from tokenloom_router.request import Pooling, Request, Shared, ValidRequest, check_count, joined, max_input_tokens
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import give_way, giving_way
from tokenloom_text.stop_patterns import PatternPool, StopPatterns
from tokenloom_text.stops import check_strings
from tokenloom_text.tokenizer import Tokenizer

MAX_BAD_WORDS = 2048

# These are sums over the sequences of one call. Each sequence carries a copy of its grammar, lists and embeddings.
MAX_PROMPT_LOGPROBS = 4_000_000  # alternatives included
MAX_ALTERNATIVES = 500_000_000  # of the tokens that may be generated
MAX_HIDDEN_VALUES = 2**24
MAX_GRAMMARS_BYTES = 2**26
MAX_LISTED_TOKENS = 2**23
MAX_EMBEDDINGS_BYTES = 2**30

_common_budget: contextvars.ContextVar["_Budget | None"] = contextvars.ContextVar("budget", default=None)


@contextlib.contextmanager
def one_budget() -> Iterator[None]:
    """The calls of the tasks that are started within this count as one, in what their sequences carry and compile."""
    token = _common_budget.set(_Budget())
    try:
        yield
    finally:
        _common_budget.reset(token)


def validate(
    requests: Sequence[Request], tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings
) -> list[ValidRequest]:
    """Tokenizes, so run it off the event loop."""
    check_count(sum(request.n for request in requests if not request.pooling), settings)
    validator = _Validator(tokenizer, info, settings)
    valid = []
    for request in giving_way(requests):
        try:
            valid.append(validator.validate(request))
        except InvalidRequest as error:
            raise error.renamed(request.names) from None
    _check_outputs(valid, info)
    return valid


def _check_outputs(valid: list[ValidRequest], info: pb.InfoResponse) -> None:
    """Bounds what a call's sequences return together."""
    rows = sum(
        (len(one.sequence.prompt_ids) + rules.max_new_tokens(one.sequence, info.limits)) * one.request.n
        for one in valid
        if one.request.hidden_states or one.sequence.pooling.task == pb.TASK_TOKEN_EMBED
    )
    if rows * info.hidden_size > MAX_HIDDEN_VALUES:
        most = MAX_HIDDEN_VALUES // info.hidden_size
        if valid[0].request.pooling:
            raise TooLong(f"The inputs have {rows} tokens; a vector for each can be had for {most} at a time")
        raise InvalidRequest(f"may cover {most} prompt and new tokens, got {rows}", "return_hidden_states")
    rows = sum(len(one.sequence.prompt_ids) for one in valid if one.sequence.pooling.task == pb.TASK_TOKEN_CLASSIFY)
    if rows * len(info.labels) > MAX_HIDDEN_VALUES:
        most = MAX_HIDDEN_VALUES // len(info.labels)
        raise TooLong(f"The inputs have {rows} tokens; scores for each can be had for {most} at a time")
    count = sum(_count_prompt_logprobs(one.sequence) * one.request.n for one in valid)
    if count > MAX_PROMPT_LOGPROBS:
        raise InvalidRequest(f"The request asks for {count} prompt logprobs; the limit is {MAX_PROMPT_LOGPROBS}")
    count = sum(
        rules.max_new_tokens(one.sequence, info.limits) * _count_alternatives(one.sequence) * one.request.n
        for one in valid
    )
    if count > MAX_ALTERNATIVES:
        raise InvalidRequest(
            f"The request may return {count} alternatives of new tokens; the limit is {MAX_ALTERNATIVES}. "
            "Ask for fewer sequences, new tokens or alternatives"
        )


def _count_alternatives(sequence: pb.Sequence) -> int:
    return sequence.logprobs.top + len(sequence.logprobs.token_ids)


def _count_prompt_logprobs(sequence: pb.Sequence) -> int:
    start = sequence.logprobs.prompt_from
    num_scored = len(sequence.prompt_ids) - start if start else 0
    return num_scored * (1 + _count_alternatives(sequence))


class _Budget:
    """What is spent on a request without showing in its body or its reply."""

    def __init__(self) -> None:
        self.patterns = PatternPool()
        self._num_listed_tokens = 0
        self._num_grammar_bytes = 0
        self._num_embeddings_bytes = 0

    def count_copies(self, request: Request, shared: Shared) -> None:
        """Bounds what the sequences carry to the shard together."""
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


class _Validator:
    """Validates the requests of one call. They share what a dialect gave them as the very same objects."""

    def __init__(self, tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._settings = settings
        self._shared: dict[tuple[int, ...], Shared] = {}
        self._budget = _common_budget.get() or _Budget()

    def validate(self, request: Request) -> ValidRequest:
        info = self._info
        if unknown := request.tag.labels.keys() - self._settings.custom_labels:
            raise InvalidRequest(f"has {min(unknown)[:100]!r}, which --custom-labels does not declare", "custom_labels")
        if request.pooling:
            return ValidRequest(
                request, _pooled_sequence(request, request.pooling, self._tokenizer, info, self._settings)
            )
        require(info, "generate")
        lists = (request.bad_words, request.stop, request.stop_regex)
        parts = (request.sampling, request.stopping, request.grammar, request.processor, *lists)
        key = (*map(id, parts), request.scores_only)
        is_first = key not in self._shared
        if is_first:
            self._shared[key] = self._prepare_shared(request)
        shared = self._shared[key]
        sequence = self._own_sequence(request)
        rules.check_sequence(joined(shared.fields, sequence) if is_first else sequence, info)
        self._budget.count_copies(request, shared)
        # A seed that we pick is reported back, and must survive JavaScript's numbers.
        seed = secrets.randbits(52) if request.seed is None else request.seed
        return ValidRequest(request, sequence, shared, seed, info.encoder_decoder)

    def _prepare_shared(self, request: Request) -> Shared:
        check_strings(request.stop, self._settings.max_stop_sequences, "stop")
        check_strings(request.stop_regex, self._settings.max_stop_sequences, "stop_regex")
        check_strings(request.bad_words, MAX_BAD_WORDS, "bad_words")
        rules.check_num_tokens("stop_token_ids", request.stopping.stop_token_ids)  # before they are copied
        rules.check_num_tokens("allowed_token_ids", request.sampling.allowed_token_ids)
        fields = pb.Sequence(sampling=request.sampling, grammar=request.grammar, processor=request.processor)
        if not request.scores_only:
            fields.stopping.stop_token_ids.extend(request.stopping.stop_token_ids)
        sampling = fields.sampling
        sampling.bad_words.extend(self._spell(request.bad_words))
        for pattern in request.stop_regex:
            give_way()
            self._budget.patterns.add(pattern)
        lists = [sampling.logit_bias, sampling.allowed_token_ids, fields.stopping.stop_token_ids]
        num_listed = sum(map(len, lists)) + sum(len(word.ids) for word in sampling.bad_words)
        patterns = StopPatterns(request.stop_regex, self._budget.patterns)
        return Shared(fields, patterns, num_listed, fields.grammar.ByteSize())

    def _spell(self, words: Sequence[str]) -> list[pb.TokenIds]:
        """Each word as it is spelled alone, and after a space."""
        spelled = []
        num_tokens = 0
        for word in words:
            texts = (word.lstrip() or word, " " + word.lstrip())
            spellings = {tuple(self._tokenizer.encode(text, False)) for text in texts}
            spelled += [pb.TokenIds(ids=ids) for ids in sorted(spellings)]
            num_tokens += sum(map(len, spellings))
            if num_tokens > rules.MAX_LISTED_TOKENS:
                problem = f"may have {rules.MAX_LISTED_TOKENS} tokens, with each word counted alone and after a space"
                raise InvalidRequest(problem, "bad_words")
        return spelled

    def _own_sequence(self, request: Request) -> pb.Sequence:
        limits = self._info.limits
        sequence = pb.Sequence(
            prompt_ids=_prompt_ids(request, self._tokenizer, self._info, self._settings),
            logprobs=request.logprobs,
            priority=request.priority,
            cache_salt=request.cache_salt.encode(),
            embeddings=[pb.Embeddings(values=request.embeddings)] if request.embeddings else [],
            hidden_states=request.hidden_states,
            adapter=request.adapter,
        )
        sequence.stopping.min_new_tokens = request.stopping.min_new_tokens
        sequence.stopping.ignore_eos = request.stopping.ignore_eos
        if request.stopping.HasField("max_new_tokens"):
            sequence.stopping.max_new_tokens = request.stopping.max_new_tokens
        if sequence.logprobs.prompt_from > len(sequence.prompt_ids):
            if rules.max_new_tokens(sequence, limits):
                problem = f"must be below the prompt's {len(sequence.prompt_ids)} tokens"
                raise InvalidRequest(problem, "logprobs.prompt_from")
            sequence.logprobs.ClearField("prompt_from")
        if request.scores_only:
            sequence.stopping.CopyFrom(pb.Stopping(max_new_tokens=1, ignore_eos=True))
        room = limits.max_total_tokens - len(sequence.prompt_ids)
        if request.default_max_new_tokens and not sequence.stopping.HasField("max_new_tokens"):
            wanted = max(request.default_max_new_tokens, request.stopping.min_new_tokens)
            sequence.stopping.max_new_tokens = min(wanted, max(room, request.min_room))
        return sequence


def _pooled_sequence(
    request: Request, how: Pooling, tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings
) -> pb.Sequence:
    limit, keep = max_input_tokens(info, settings), request.truncate
    if keep and keep > limit:
        raise InvalidRequest(f"must be at most {limit}, the most that an input may have", "truncate")
    limit, side = keep if keep and keep > 0 else limit, request.truncate_side if keep else None
    ids, asked = tokenize(request.prompt, how, tokenizer, request.add_special_tokens, limit, side)
    if not ids:
        raise InvalidRequest("must not be empty", "prompt")
    rules.check_token_ids("prompt", ids, info.vocab_size)
    sequence = pb.Sequence(
        prompt_ids=ids, pooling=asked, priority=request.priority, cache_salt=request.cache_salt.encode()
    )
    rules.check_sequence(sequence, info)
    return sequence


def _prompt_ids(request: Request, tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings) -> list[int]:
    prompt, keep, context = request.prompt, request.truncate, info.limits.max_total_tokens
    limit = max_input_tokens(info, settings)
    if keep == -1:
        wanted = request.stopping.max_new_tokens or request.default_max_new_tokens or 1
        if wanted >= context:  # it can never be met, so it is no reason to cut the prompt
            wanted = 1
        keep = max(1, min(limit, context - wanted))
    if keep and keep > limit:
        raise InvalidRequest(f"must be at most {limit}, the most that a prompt may have", "truncate")
    if not prompt and not request.history:
        raise InvalidRequest("must not be empty", "prompt")

    def cut(length: int) -> slice:
        return slice(-length, None) if request.truncate_side == "left" else slice(length)

    given: Sequence[int]
    if isinstance(prompt, str):
        most = context * tokenizer.longest_token  # more characters cannot fit, and would be slow to tokenize
        if len(prompt) > most and not keep:
            raise InvalidRequest(
                f"This model's maximum context length is {context} tokens, but the prompt has {len(prompt)} characters"
            )
        given = array("I", tokenizer.each_id(prompt[cut(most)], request.add_special_tokens))
    else:
        given = prompt
    kept = given[cut(keep)] if keep else given
    length = len(request.history) + len(kept)
    if limit < context and length > limit:
        raise InvalidRequest(f"must have at most {limit} tokens, got {length}", "prompt")
    if length > context:  # before anything goes through millions of ids
        raise InvalidRequest(
            f"This model's maximum context length is {context} tokens, but the request has {length} prompt tokens"
        )
    ids = [*request.history, *kept]
    rules.check_token_ids("prompt", ids, info.vocab_size)
    return ids
