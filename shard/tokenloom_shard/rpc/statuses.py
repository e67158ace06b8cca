"""The status that each error becomes."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import grpc

from tokenloom_proto import errors, tracing
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.callers import current_call

Context = grpc.aio.ServicerContext[Any, Any]
S = TypeVar("S")
Q = TypeVar("Q")
R = TypeVar("R")

MAX_DETAILS_BYTES = 2000  # a client drops larger trailers, and the status with them
STATUS = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.StartupError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.TokenloomError: grpc.StatusCode.INTERNAL,
}
_ERRORS: dict[int, Callable[[str], errors.TokenloomError]] = {
    pb.FINISH_REASON_INVALID: errors.InvalidRequest.from_message,
    pb.FINISH_REASON_FAILED: errors.GenerationFailed,
    pb.FINISH_REASON_OVERLOADED: errors.Overloaded,
    pb.FINISH_REASON_UNAVAILABLE: errors.Unavailable,
}


def status_of(error: errors.TokenloomError) -> grpc.StatusCode:
    return next(status for kind, status in STATUS.items() if isinstance(error, kind))


def error_of(finish: pb.Finish) -> errors.TokenloomError | None:
    """Give the error with which a sequence has ended, if it has."""
    make_error = _ERRORS.get(finish.reason)
    return make_error(finish.message) if make_error else None


async def abort(context: Context, error: errors.TokenloomError, code: grpc.StatusCode | None = None) -> NoReturn:
    """End the call with the error's message, and with its usual status unless `code` is given."""
    if code is None:
        code = status_of(error)
    if span := tracing.current.get():
        span.error = code.name
    if call := current_call.get():
        call.note_peer(context.peer())
        call.error = error
        call.status = code
    details = str(error).encode()[:MAX_DETAILS_BYTES].decode(errors="ignore")
    await context.abort(code, details, _retry_hint(error))


def with_statuses(method: Callable[[S, Q, Context], Awaitable[R]]) -> Callable[[S, Q, Context], Coroutine[Any, Any, R]]:
    """Decorate a unary method, so that our errors become its call's status."""

    @functools.wraps(method)
    async def answer(self: S, request: Q, context: Context) -> R:
        try:
            response = await method(self, request, context)
        except errors.TokenloomError as error:
            await abort(context, error)
        if call := current_call.get():
            call.status = grpc.StatusCode.OK
        return response

    return answer


def _retry_hint(error: errors.TokenloomError) -> tuple[tuple[str, str], ...]:
    """Give the trailers of a key at its limit: one as in HTTP, and the one that gRPC's own retries obey."""
    if not isinstance(error, errors.RateLimited):
        return ()
    return ("retry-after", str(error.retry_after_s)), ("grpc-retry-pushback-ms", str(1000 * error.retry_after_s))
