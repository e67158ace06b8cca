"""The limits that a dialect applies as it makes its requests, before their validation."""

from dataclasses import replace

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.request import Request
from tokenloom_router.settings import RouterSettings

MAX_ECHOED_CHARACTERS = 2**26  # over the sequences of one submission


def shrinking(request: Request) -> Request:
    """Returns the request, with a stated maximum of new tokens that shrinks to the room that its prompt leaves."""
    most = request.stopping.max_new_tokens
    if most == 0 or most < request.stopping.min_new_tokens:  # none is stated, none is wanted, or it is to be refused
        return request
    stopping = pb.Stopping()
    stopping.CopyFrom(request.stopping)
    stopping.ClearField("max_new_tokens")
    return replace(request, stopping=stopping, default_max_new_tokens=most)


def check_count(num_sequences: int, settings: RouterSettings, field: str = "n") -> None:
    """Refuses an HTTP request that makes too many sequences."""
    if num_sequences > settings.max_client_batch_size:
        raise InvalidRequest(f"makes {num_sequences} sequences; the limit is {settings.max_client_batch_size}", field)


def check_echo(num_characters: int, n: int, field: str = "echo") -> None:
    """Refuses a request whose text is too long to be repeated in each of its `n` samples."""
    total = num_characters * n
    if total > MAX_ECHOED_CHARACTERS:
        raise InvalidRequest(f"would repeat {total} characters; the limit is {MAX_ECHOED_CHARACTERS}", field)


def max_input_tokens(info: pb.InfoResponse, settings: RouterSettings) -> int:
    """Returns the lowest of the limits that the router and the shard set on a prompt."""
    limits = (settings.max_input_tokens, info.limits.max_input_tokens, info.limits.max_total_tokens)
    return min(limit for limit in limits if limit)
