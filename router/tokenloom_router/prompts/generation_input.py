"""The tokens of a prompt that is to be continued: tokenized, truncated if it asks for that, and checked."""

import math
from collections.abc import Sequence
from typing import Literal

from tokenloom_proto import rules
from tokenloom_proto.errors import ContextOverflow, InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.infilling import find_infill_format
from tokenloom_router.request import Request
from tokenloom_text.prompts import encode_prompt
from tokenloom_text.tokenizer import Tokenizer

# A suffix must not get the space that some tokenizers put before a text. This takes it, and merges with nothing.
_LEAD = "\N{SNOWMAN}"


def prompt_ids(request: Request, tokenizer: Tokenizer, info: pb.InfoResponse, max_input_tokens: int) -> list[int]:
    """Returns the request's history, followed by the tokens of its prompt."""
    context = info.limits.max_total_tokens
    num_kept = _num_kept(request, context, max_input_tokens)
    own_ids: Sequence[int]
    if request.suffix is not None:
        own_ids = _infill_ids(request, request.suffix, tokenizer, info, num_kept)
    elif request.prompt or request.history:
        own_ids = _plain_ids(request, tokenizer, context, num_kept)
    else:
        raise InvalidRequest("must not be empty", "prompt")

    _check_length(len(request.history) + len(own_ids), context, max_input_tokens)  # before millions of ids are copied
    ids = [*request.history, *own_ids]
    rules.check_token_ids("prompt", ids, info.vocab_size)
    return ids


def _plain_ids(request: Request, tokenizer: Tokenizer, context: int, num_kept: int | None) -> Sequence[int]:
    ids: Sequence[int]
    if isinstance(request.prompt, str):
        cut_side = request.truncate_side if num_kept else None
        ids = _encode(tokenizer, request.prompt, request.add_special_tokens, context, cut_side)
    else:
        ids = request.prompt
    return ids[_kept_part(request, num_kept)] if num_kept else ids


def _infill_ids(
    request: Request, suffix: str, tokenizer: Tokenizer, info: pb.InfoResponse, num_kept: int | None
) -> list[int]:
    """Returns the tokens that ask for the text between the request's prompt and the suffix."""
    infill_format = find_infill_format(tokenizer, info.vocab_size)
    assert infill_format
    context = info.limits.max_total_tokens
    start, _ = tokenizer.frame(1, request.add_special_tokens).specials

    prefix_ids: Sequence[int]
    if isinstance(request.prompt, str):
        prefix_ids = _encode(tokenizer, request.prompt, False, context, "left" if num_kept else None)
    elif request.prompt[: len(start)] == start:
        prefix_ids = request.prompt[len(start) :]
    else:
        prefix_ids = request.prompt

    lead = _LEAD if tokenizer.adds_first_space else ""
    suffix_ids = _encode(tokenizer, lead + suffix, False, context, "right" if num_kept else None, "suffix")
    num_lead_ids = len(tokenizer.encode(lead, add_special_tokens=False))
    return infill_format.join(start, prefix_ids, suffix_ids[num_lead_ids:], num_kept)


def _encode(
    tokenizer: Tokenizer,
    text: str,
    add_special_tokens: bool,
    context: int,
    cut_side: Literal["left", "right"] | None,
    name: str = "prompt",
) -> Sequence[int]:
    ids = encode_prompt(tokenizer, text, add_special_tokens, context, cut_side)
    if ids is None:
        raise ContextOverflow(
            f"This model's maximum context length is {context} tokens, but the {name} has {len(text)} characters",
            num_tokens=math.ceil(len(text) / tokenizer.longest_token),
            max_tokens=context,
        )
    return ids


def _num_kept(request: Request, context: int, max_input_tokens: int) -> int | None:
    """Returns the number of tokens that the prompt is truncated to, if it is."""
    num_kept = request.truncate
    if num_kept == -1:  # as many as leave room for the reply
        reply_tokens = request.stopping.max_new_tokens or request.default_max_new_tokens or 1
        if reply_tokens >= context:  # it can never be met, so it is no reason to cut the prompt
            reply_tokens = 1
        num_kept = max(1, min(max_input_tokens, context - reply_tokens))
    if num_kept and num_kept > max_input_tokens:
        raise InvalidRequest(f"must be at most {max_input_tokens}, the most that a prompt may have", "truncate")
    return num_kept


def _kept_part(request: Request, length: int) -> slice:
    return slice(-length, None) if request.truncate_side == "left" else slice(length)


def _check_length(length: int, context: int, max_input_tokens: int) -> None:
    if max_input_tokens < context and length > max_input_tokens:
        raise ContextOverflow(
            f"must have at most {max_input_tokens} tokens, got {length}", "prompt", length, max_input_tokens
        )
    if length > context:
        raise ContextOverflow(
            f"This model's maximum context length is {context} tokens, but the request has {length} prompt tokens",
            num_tokens=length,
            max_tokens=context,
        )
