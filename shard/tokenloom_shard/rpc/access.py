"""Who may call what on a port, and the status that each error becomes."""

import functools
import hmac
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NoReturn, TypeVar

import grpc

from tokenloom_proto import errors, tracing
from tokenloom_shard.settings import GrpcSettings

Context = grpc.aio.ServicerContext[Any, Any]
S = TypeVar("S")
Q = TypeVar("Q")
R = TypeVar("R")

ADMIN_METHODS = {"LoadAdapter", "UnloadAdapter", "FlushCache", "UpdateWeights", "CheckWeights", "Restart"}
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


async def abort(context: Context, error: errors.TokenloomError, code: grpc.StatusCode | None = None) -> NoReturn:
    """End the call with the error's message, and with its usual status unless `code` is given."""
    if code is None:
        code = next(status for kind, status in STATUS.items() if isinstance(error, kind))
    if span := tracing.current.get():
        span.error = code.name
    await context.abort(code, str(error).encode()[:MAX_DETAILS_BYTES].decode(errors="ignore"))


def with_statuses(method: Callable[[S, Q, Context], Awaitable[R]]) -> Callable[[S, Q, Context], Coroutine[Any, Any, R]]:
    """Decorate a unary method, so that our errors become its call's status."""

    @functools.wraps(method)
    async def answer(self: S, request: Q, context: Context) -> R:
        try:
            return await method(self, request, context)
        except errors.TokenloomError as error:
            await abort(context, error)

    return answer


def has_key(metadata: Iterable[tuple[str, str | bytes]] | None, key: str | None) -> bool:
    if not key:
        return False
    authorization = str(dict(metadata or ()).get("authorization", ""))
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.encode())


class Keys(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the key it needs, before its request is parsed."""

    def __init__(self, settings: GrpcSettings) -> None:
        self._settings = settings

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], call: Any) -> Any:
        try:
            self._check(call.method, call.invocation_metadata)
        except errors.TokenloomError as error:
            return grpc.stream_stream_rpc_method_handler(functools.partial(self._refuse, error))
        return await continuation(call)

    def _check(self, path: str, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        api_key = self._settings.api_key
        admin_key = self._settings.admin_key
        method = path.rpartition("/")[2]
        if path.startswith("/grpc.health.v1.Health/") or has_key(metadata, admin_key):
            return
        if api_key and not has_key(metadata, api_key):
            raise errors.Unauthorized("The API key is missing or wrong: send the metadata `authorization: Bearer KEY`")
        if method == "FlushCache" and api_key and not admin_key:  # the only key there is, as for /flush_cache
            return
        if method in ADMIN_METHODS:
            raise errors.Forbidden(f"{method} needs the admin key" if admin_key else f"{method} needs --admin-key")

    async def _refuse(self, error: errors.TokenloomError, requests: object, context: Context) -> None:
        await abort(context, error)
