"""Turns a submission's requests into the sequences that a shard takes, or refuses them.

What makes one sequence valid is in `tokenloom_proto.rules`, since the shard checks its direct callers by it too.
"""

import secrets
from collections.abc import Sequence

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts import generation_input, pooling_input
from tokenloom_router.prompts.capabilities import require
from tokenloom_router.prompts.cost_limits import budget_for_submission, check_outputs
from tokenloom_router.prompts.request_limits import check_count, max_input_tokens
from tokenloom_router.request import Pooling, Request, Shared, ValidRequest, merge_sequences
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import give_way, giving_way
from tokenloom_text.stop_patterns import StopPatterns
from tokenloom_text.stops import check_strings
from tokenloom_text.tokenizer import Tokenizer

MAX_BAD_WORDS = 2048
SEED_BITS = 52  # a seed that we pick is reported back, and must survive JavaScript's numbers


def validate(
    requests: Sequence[Request], tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings
) -> list[ValidRequest]:
    """Checks the requests, each alone and all together. It tokenizes, so run it off the event loop."""
    check_count(sum(request.n for request in requests if not request.pooling), settings)
    validator = _Validator(tokenizer, info, settings)
    valid = []
    for request in giving_way(requests):
        try:
            valid.append(validator.validate(request))
        except InvalidRequest as error:
            raise error.renamed(request.names) from None
    check_outputs(valid, info)
    return valid


class _Validator:
    """Validates the requests of one submission.

    A batch may have thousands of prompts with one large grammar or list of biases. Where a dialect gave requests the
    very same objects, those are prepared and checked only once, as a `Shared`.
    """

    def __init__(self, tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._settings = settings
        self._max_input_tokens = max_input_tokens(info, settings)
        self._shared: dict[tuple[int, ...], Shared] = {}
        self._budget = budget_for_submission()

    def validate(self, request: Request) -> ValidRequest:
        if unknown := request.tag.labels.keys() - self._settings.custom_labels:
            raise InvalidRequest(f"has {min(unknown)[:100]!r}, which --custom-labels does not declare", "custom_labels")
        if request.pooling:
            return ValidRequest(request, self._pooled_sequence(request, request.pooling))

        require(self._info, "generate")
        key = _sharing_key(request)
        is_first = key not in self._shared
        if is_first:
            self._shared[key] = self._prepare_shared(request)
        shared = self._shared[key]
        sequence = self._own_sequence(request)
        is_capped = self._cap_reply(sequence)
        rules.check_sequence(merge_sequences(shared.fields, sequence) if is_first else sequence, self._info)
        self._budget.count_copies(request, shared)
        seed = secrets.randbits(SEED_BITS) if request.seed is None else request.seed
        is_new_text = self._info.encoder_decoder
        return ValidRequest(request, sequence, shared, seed=seed, is_new_text=is_new_text, is_capped=is_capped)

    def _prepare_shared(self, request: Request) -> Shared:
        check_strings(request.stop, self._settings.max_stop_sequences, "stop")
        check_strings(request.stop_regex, self._settings.max_stop_sequences, "stop_regex")
        check_strings(request.bad_words, MAX_BAD_WORDS, "bad_words")
        rules.check_num_tokens("stop_token_ids", request.stopping.stop_token_ids)  # before they are copied
        rules.check_num_tokens("allowed_token_ids", request.sampling.allowed_token_ids)

        fields = pb.Sequence(sampling=request.sampling, grammar=request.grammar, processor=request.processor)
        if not request.scores_only:
            fields.stopping.stop_token_ids.extend(request.stopping.stop_token_ids)
        fields.sampling.bad_words.extend(self._tokenize_bad_words(request.bad_words))
        for pattern in request.stop_regex:
            give_way()
            self._budget.patterns.add(pattern)
        return Shared(
            fields=fields,
            stop_patterns=StopPatterns(request.stop_regex, self._budget.patterns),
            num_listed_tokens=_count_listed_tokens(fields),
            num_grammar_bytes=fields.grammar.ByteSize(),
        )

    def _tokenize_bad_words(self, words: Sequence[str]) -> list[pb.TokenIds]:
        """Returns each word's tokens as it is spelled alone, and as it is after a space."""
        tokenized = []
        num_tokens = 0
        for word in words:
            bare = word.lstrip()
            spellings = {tuple(self._tokenizer.encode(text, False)) for text in (bare or word, " " + bare)}
            tokenized += [pb.TokenIds(ids=ids) for ids in sorted(spellings)]
            num_tokens += sum(map(len, spellings))
            if num_tokens > rules.MAX_LISTED_TOKENS:
                problem = f"may have {rules.MAX_LISTED_TOKENS} tokens, with each word counted alone and after a space"
                raise InvalidRequest(problem, "bad_words")
        return tokenized

    def _own_sequence(self, request: Request) -> pb.Sequence:
        """Returns the part of a generating sequence that is not shared."""
        sequence = pb.Sequence(
            prompt_ids=generation_input.prompt_ids(request, self._tokenizer, self._info, self._max_input_tokens),
            logprobs=request.logprobs,
            priority=request.priority,
            cache_salt=request.cache_salt.encode(),
            embeddings=[pb.Embeddings(values=request.embeddings)] if request.embeddings else [],
            hidden_states=request.hidden_states,
            adapter=request.adapter,
            thinking_budget=request.thinking_budget,
        )
        stopping = sequence.stopping
        stopping.min_new_tokens = request.stopping.min_new_tokens
        stopping.ignore_eos = request.stopping.ignore_eos
        if request.stopping.HasField("max_new_tokens"):
            stopping.max_new_tokens = request.stopping.max_new_tokens
        self._check_scoring_start(sequence)
        if request.scores_only:
            stopping.CopyFrom(pb.Stopping(max_new_tokens=1, ignore_eos=True))
        if request.default_max_new_tokens and not stopping.HasField("max_new_tokens"):
            wanted = max(request.default_max_new_tokens, request.stopping.min_new_tokens)
            room = self._info.limits.max_total_tokens - len(sequence.prompt_ids)
            stopping.max_new_tokens = min(wanted, max(room, request.min_room))
        return sequence

    def _cap_reply(self, sequence: pb.Sequence) -> bool:
        """Lowers the sequence's maximum of new tokens to the server's, and returns whether it was higher."""
        cap = self._settings.max_reply_tokens
        if cap is None or rules.max_new_tokens(sequence, self._info.limits) <= cap:
            return False
        if sequence.stopping.min_new_tokens > cap:
            raise InvalidRequest(f"is above --max-reply-tokens, which is {cap}", "min_new_tokens")
        sequence.stopping.max_new_tokens = cap
        return True

    def _check_scoring_start(self, sequence: pb.Sequence) -> None:
        """Prompt logprobs that start past the prompt's end are refused, or dropped if nothing is to be generated."""
        num_prompt_tokens = len(sequence.prompt_ids)
        if sequence.logprobs.prompt_from <= num_prompt_tokens:
            return
        if rules.max_new_tokens(sequence, self._info.limits):
            raise InvalidRequest(f"must be below the prompt's {num_prompt_tokens} tokens", "logprobs.prompt_from")
        sequence.logprobs.ClearField("prompt_from")

    def _pooled_sequence(self, request: Request, pooling: Pooling) -> pb.Sequence:
        limit = self._max_input_tokens
        if request.truncate and request.truncate > limit:
            raise InvalidRequest(f"must be at most {limit}, the most that an input may have", "truncate")
        if request.truncate and request.truncate > 0:
            limit = request.truncate
        ids, asked = pooling_input.tokenize(
            request.prompt,
            pooling,
            self._tokenizer,
            add_special_tokens=request.add_special_tokens,
            limit=limit,
            side=request.truncate_side if request.truncate else None,
        )
        if not ids:
            raise InvalidRequest("must not be empty", "prompt")
        rules.check_token_ids("prompt", ids, self._info.vocab_size)
        sequence = pb.Sequence(
            prompt_ids=ids, pooling=asked, priority=request.priority, cache_salt=request.cache_salt.encode()
        )
        rules.check_sequence(sequence, self._info)
        return sequence


def _sharing_key(request: Request) -> tuple[int, ...]:
    """Requests have the same key if all that `_prepare_shared` reads of them is the very same objects."""
    parts = (
        request.sampling,
        request.stopping,
        request.grammar,
        request.processor,
        request.bad_words,
        request.stop,
        request.stop_regex,
    )
    return (*map(id, parts), request.scores_only)


def _count_listed_tokens(fields: pb.Sequence) -> int:
    sampling = fields.sampling
    lists = [sampling.logit_bias, sampling.allowed_token_ids, fields.stopping.stop_token_ids]
    return sum(map(len, lists)) + sum(len(word.ids) for word in sampling.bad_words)
