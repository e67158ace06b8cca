"""The tokens of a prompt that is to be continued: tokenized, truncated if it asks for that, and checked."""

from collections.abc import Sequence

from tokenloom_proto import rules
from tokenloom_proto.errors import ContextOverflow, InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.request import Request
from tokenloom_text.prompts import encode_prompt
from tokenloom_text.tokenizer import Tokenizer


def prompt_ids(request: Request, tokenizer: Tokenizer, info: pb.InfoResponse, max_input_tokens: int) -> list[int]:
    """Returns the request's history, followed by the tokens of its prompt."""
    context = info.limits.max_total_tokens
    num_kept = _num_kept(request, context, max_input_tokens)
    if not request.prompt and not request.history:
        raise InvalidRequest("must not be empty", "prompt")

    own_ids: Sequence[int]
    if isinstance(request.prompt, str):
        cut_side = request.truncate_side if num_kept else None
        encoded = encode_prompt(tokenizer, request.prompt, request.add_special_tokens, context, cut_side)
        if encoded is None:
            raise ContextOverflow(
                f"This model's maximum context length is {context} tokens, "
                f"but the prompt has {len(request.prompt)} characters"
            )
        own_ids = encoded
    else:
        own_ids = request.prompt
    if num_kept:
        own_ids = own_ids[_kept_part(request, num_kept)]

    _check_length(len(request.history) + len(own_ids), context, max_input_tokens)  # before millions of ids are copied
    ids = [*request.history, *own_ids]
    rules.check_token_ids("prompt", ids, info.vocab_size)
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
        raise ContextOverflow(f"must have at most {max_input_tokens} tokens, got {length}", "prompt")
    if length > context:
        raise ContextOverflow(
            f"This model's maximum context length is {context} tokens, but the request has {length} prompt tokens"
        )
