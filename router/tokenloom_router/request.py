"""The one request type that every dialect parses into, and its validation."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, TooLong
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.abilities import require
from tokenloom_router.media_sources import Media
from tokenloom_router.pooling_input import Pooling, tokenize
from tokenloom_router.sections import Layout
from tokenloom_router.settings import RouterSettings
from tokenloom_text.stops import NO_PATTERNS, StopPatterns, check_strings
from tokenloom_text.tokenizer import Tokenizer

MAX_BAD_WORDS = 2048
MAX_PROMPT_LOGPROBS = 4_000_000  # in one call, alternatives included
MAX_HIDDEN_VALUES = 2**24  # in one call
MAX_GRAMMARS_BYTES = 2**26  # in one call; each sequence carries a copy


@dataclass(frozen=True, kw_only=True)
class Tag:
    """How a request is known in logs, metrics and aborts."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    conversation_id: str | None = None
    is_logged: bool = True
    is_counted: bool = True
    labels: Mapping[str, str] = field(default_factory=dict)
    survives_abort: bool = False  # the dialect can report an abort as a reply, not an error


@dataclass(frozen=True)
class Route:
    """Where a request is to run, if its client cares."""

    replica: str = ""  # its address
    session: str = ""  # its turns stay on one replica
    room: str = ""  # with `source`, as in a Transfer
    source: str = ""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt, and how to continue it `n` times, or else how to pool it."""

    prompt: str | list[int]
    names: Mapping[str, str] = field(default_factory=dict)  # for errors: the dialect's own names for fields
    history: Sequence[int] = ()  # tokens that precede the prompt
    embeddings: bytes = b""  # in the prompt's place: rows of float32
    media: Sequence[Media] = ()  # the prompt has a marker for each
    add_special_tokens: bool = True
    truncate: int | None = None  # prompt tokens to keep; -1: as many as fit
    truncate_side: Literal["left", "right"] = "left"  # the end that is cut off
    pooling: Pooling | None = None

    n: int = 1
    seed: int | None = None  # of the first sample; the next ones count up from it
    sampling: pb.Sampling = field(default_factory=pb.Sampling)
    stopping: pb.Stopping = field(default_factory=pb.Stopping)
    default_max_new_tokens: int | None = None  # unlike a stated maximum, it shrinks to the room that is left
    min_room: int = 1  # but not below this
    bad_words: Sequence[str] = ()
    grammar: pb.Grammar | None = None
    processor: pb.Processor | None = None
    adapter: str = ""
    logprobs: pb.Logprobs | None = None
    scores_only: bool = False  # no token is generated, but the next one's distribution is scored
    hidden_states: bool = False
    priority: int = 0  # higher runs first
    cache_salt: str = ""

    stop: Sequence[str] = ()
    stop_regex: Sequence[str] = ()
    stops_before: int = 0  # tokens before which no stop string or pattern counts
    keep_stop: bool = False  # the stop string or token stays in the text
    skip_special_tokens: bool = True
    layout: Layout | None = None  # of a chat reply, which is split into sections

    tag: Tag = field(default_factory=Tag)
    route: Route = field(default_factory=Route)


@dataclass(frozen=True)
class ValidRequest:
    request: Request
    sequence: pb.Sequence  # lacks what differs between the samples
    seed: int
    stop_patterns: StopPatterns
    is_new_text: bool = False  # whether the answer stands by itself, and does not continue the prompt


def validate(
    requests: Sequence[Request], tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings
) -> list[ValidRequest]:
    """Tokenizes, so it may take long."""
    check_count(sum(request.n for request in requests if not request.pooling), settings)
    if sum(request.grammar.ByteSize() * request.n for request in requests if request.grammar) > MAX_GRAMMARS_BYTES:
        raise InvalidRequest(f"The grammar's size times the number of sequences is over {MAX_GRAMMARS_BYTES} bytes")
    valid = []
    for request in requests:
        try:
            valid.append(_validate_one(request, tokenizer, info, settings))
        except InvalidRequest as error:
            raise error.renamed(request.names) from None
    rows = sum(
        (len(one.sequence.prompt_ids) + rules.max_new_tokens(one.sequence, info.limits)) * one.request.n
        for one in valid
        if one.request.hidden_states or one.sequence.pooling.task == pb.TASK_TOKEN_EMBED
    )
    if rows * info.hidden_size > MAX_HIDDEN_VALUES:
        most = MAX_HIDDEN_VALUES // info.hidden_size
        if requests[0].pooling:
            raise TooLong(f"The inputs have {rows} tokens; a vector for each can be had for {most} at a time")
        raise InvalidRequest(f"may cover {most} prompt and new tokens, got {rows}", "return_hidden_states")
    if (count := sum(_count_prompt_logprobs(one.sequence) * one.request.n for one in valid)) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequest(f"The request asks for {count} prompt logprobs; the limit is {MAX_PROMPT_LOGPROBS}")
    return valid


def _count_prompt_logprobs(sequence: pb.Sequence) -> int:
    asked = sequence.logprobs
    num_scored = len(sequence.prompt_ids) - asked.prompt_from if asked.prompt_from else 0
    return num_scored * (1 + asked.top + len(asked.token_ids))


def check_count(sequences: int, settings: RouterSettings, name: str = "n") -> None:
    """A dialect calls this before it makes a `Request` of each of a list's prompts."""
    if sequences > settings.max_client_batch_size:
        raise InvalidRequest(f"makes {sequences} sequences; the limit is {settings.max_client_batch_size}", name)


def max_input_tokens(info: pb.InfoResponse, settings: RouterSettings) -> int:
    return min(filter(None, (settings.max_input_tokens, info.limits.max_input_tokens, info.limits.max_total_tokens)))


def _validate_one(
    request: Request, tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings
) -> ValidRequest:
    if request.pooling:
        return ValidRequest(
            request, _pooled_sequence(request, request.pooling, tokenizer, info, settings), 0, NO_PATTERNS
        )
    require(info, "generate")
    check_strings(request.stop, settings.max_stop_sequences, "stop")
    check_strings(request.stop_regex, settings.max_stop_sequences, "stop_regex")
    check_strings(request.bad_words, MAX_BAD_WORDS, "bad_words")
    if unknown := request.tag.labels.keys() - settings.custom_labels:
        raise InvalidRequest(f"has {min(unknown)[:100]!r}, which --custom-labels does not declare", "custom_labels")
    sequence = pb.Sequence(
        prompt_ids=_prompt_ids(request, tokenizer, info, settings),
        sampling=request.sampling,
        stopping=request.stopping,
        logprobs=request.logprobs,
        priority=request.priority,
        cache_salt=request.cache_salt.encode(),
        embeddings=[pb.Embeddings(values=request.embeddings)] if request.embeddings else [],
        hidden_states=request.hidden_states,
        grammar=request.grammar,
        processor=request.processor,
        adapter=request.adapter,
    )
    for word in request.bad_words:  # also as it is spelled after a space
        spellings = {tuple(tokenizer.encode(text, False)) for text in (word.lstrip() or word, " " + word.lstrip())}
        sequence.sampling.bad_words.extend(pb.TokenIds(ids=ids) for ids in sorted(spellings))
    if sequence.logprobs.prompt_from > len(sequence.prompt_ids):
        if rules.max_new_tokens(sequence, info.limits):
            raise InvalidRequest(
                f"must be below the prompt's {len(sequence.prompt_ids)} tokens", "logprobs.prompt_from"
            )
        sequence.logprobs.ClearField("prompt_from")
    if request.scores_only:
        sequence.stopping.CopyFrom(pb.Stopping(max_new_tokens=1, ignore_eos=True))
    room = info.limits.max_total_tokens - len(sequence.prompt_ids)
    if request.default_max_new_tokens and not sequence.stopping.HasField("max_new_tokens"):
        wanted = max(request.default_max_new_tokens, request.stopping.min_new_tokens)
        sequence.stopping.max_new_tokens = min(wanted, max(room, request.min_room))
    rules.check_sequence(sequence, info)
    # A seed that we pick is reported back, and must survive JavaScript's numbers.
    seed = secrets.randbits(52) if request.seed is None else request.seed
    return ValidRequest(request, sequence, seed, StopPatterns(request.stop_regex), info.encoder_decoder)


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
        keep = max(1, min(limit, context - wanted))
    if keep and keep > limit:
        raise InvalidRequest(f"must be at most {limit}, the most that a prompt may have", "truncate")
    if not prompt and not request.history:
        raise InvalidRequest("must not be empty", "prompt")

    def cut(length: int) -> slice:
        return slice(-length, None) if request.truncate_side == "left" else slice(length)

    if isinstance(prompt, str):
        most = context * tokenizer.longest_token  # more characters cannot fit, and would be slow to tokenize
        if len(prompt) > most and not keep:
            raise InvalidRequest(
                f"This model's maximum context length is {context} tokens, but the prompt has {len(prompt)} characters"
            )
        prompt = tokenizer.encode(prompt[cut(most)], request.add_special_tokens)
    ids = [*request.history, *(prompt[cut(keep)] if keep else prompt)]
    rules.check_token_ids("prompt", ids, info.vocab_size)
    if limit < context and len(ids) > limit:
        raise InvalidRequest(f"must have at most {limit} tokens, got {len(ids)}", "prompt")
    return ids
