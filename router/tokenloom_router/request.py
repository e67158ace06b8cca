"""The one request type that every dialect parses into, and its validation."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.settings import RouterSettings
from tokenloom_text.tokenizer import Tokenizer

MAX_STOP_CHARACTERS = 1000


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt, and how to continue it `n` times."""

    prompt: str | list[int]
    names: Mapping[str, str] = field(
        default_factory=dict
    )  # for errors: the dialect's names for fields, where they differ
    add_special_tokens: bool = True
    truncate: int | None = None  # prompt tokens to keep; -1: as many as fit
    truncate_side: Literal["left", "right"] = "left"  # the end that is cut off

    n: int = 1
    seed: int | None = None  # of the first sample; the next ones count up from it
    sampling: pb.Sampling = field(default_factory=pb.Sampling)
    stopping: pb.Stopping = field(default_factory=pb.Stopping)
    default_max_new_tokens: int | None = None  # unlike a stated maximum, it shrinks to the room that is left
    logprobs: pb.Logprobs | None = None
    priority: int = 0  # higher runs first
    cache_salt: str = ""

    stop: Sequence[str] = ()
    keep_stop: bool = False  # the stop string or token stays in the text
    skip_special_tokens: bool = True


@dataclass(frozen=True)
class ValidRequest:
    request: Request
    sequence: pb.Sequence  # lacks what differs between the samples
    seed: int


def validate(
    requests: Sequence[Request], tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings
) -> list[ValidRequest]:
    """Tokenizes, so it may take long."""
    check_count(sum(request.n for request in requests), settings)
    valid = []
    for request in requests:
        try:
            valid.append(_validate_one(request, tokenizer, info, settings))
        except InvalidRequest as error:
            raise InvalidRequest(error.problem, request.names.get(error.field or "", error.field)) from None
    return valid


def check_count(sequences: int, settings: RouterSettings) -> None:
    """A dialect calls this before it makes a `Request` of each of a list's prompts."""
    if sequences > settings.max_client_batch_size:
        raise InvalidRequest(f"times the prompts is {sequences}; the limit is {settings.max_client_batch_size}", "n")


def max_input_tokens(info: pb.InfoResponse, settings: RouterSettings) -> int:
    return min(settings.max_input_tokens or info.limits.max_total_tokens, info.limits.max_total_tokens)


def _validate_one(
    request: Request, tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings
) -> ValidRequest:
    if len(request.stop) > settings.max_stop_sequences:
        raise InvalidRequest(f"may have {settings.max_stop_sequences} strings, got {len(request.stop)}", "stop")
    if not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in request.stop):
        raise InvalidRequest(f"strings must have 1 to {MAX_STOP_CHARACTERS} characters", "stop")
    sequence = pb.Sequence(
        prompt_ids=_prompt_ids(request, tokenizer, info, settings),
        sampling=request.sampling,
        stopping=request.stopping,
        logprobs=request.logprobs,
        priority=request.priority,
        cache_salt=request.cache_salt.encode(),
    )
    room = info.limits.max_total_tokens - len(sequence.prompt_ids)
    if request.default_max_new_tokens and not request.stopping.HasField("max_new_tokens") and room > 0:
        wanted = max(request.default_max_new_tokens, request.stopping.min_new_tokens)
        sequence.stopping.max_new_tokens = min(wanted, room)
    rules.check_sequence(sequence, info)
    # A seed that we pick is reported back, and must survive JavaScript's numbers.
    return ValidRequest(request, sequence, secrets.randbits(52) if request.seed is None else request.seed)


def _prompt_ids(request: Request, tokenizer: Tokenizer, info: pb.InfoResponse, settings: RouterSettings) -> list[int]:
    prompt, keep, context = request.prompt, request.truncate, info.limits.max_total_tokens
    limit = max_input_tokens(info, settings)
    if keep == -1:
        wanted = request.stopping.max_new_tokens or request.default_max_new_tokens or 1
        keep = max(1, min(limit, context - wanted))
    if keep and keep > limit:
        raise InvalidRequest(f"must be at most {limit}, the most that a prompt may have", "truncate")
    if not prompt:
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
    ids = prompt[cut(keep)] if keep else prompt
    rules.check_token_ids("prompt", ids, info.vocab_size)
    if limit < context and len(ids) > limit:
        raise InvalidRequest(f"must have at most {limit} tokens, got {len(ids)}", "prompt")
    return ids
