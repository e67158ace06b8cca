"""Who may call what on a public port."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc

from tokenloom_proto import errors, tracing
from tokenloom_proto.key_file import ADMIN, NO_KEY
from tokenloom_proto.keys import KeyRing
from tokenloom_shard.rpc.callers import Call, current_call
from tokenloom_shard.rpc.statuses import Context, abort
from tokenloom_shard.settings import GrpcSettings

ADMIN_METHODS = {"LoadAdapter", "UnloadAdapter", "FlushCache", "UpdateWeights", "CheckWeights", "Restart"}
SHARD_SERVICE = "tokenloom.v1.Shard"
UNKNOWN_ROUTE = "unknown"  # in place of a path that the caller has made up


class Keys(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the key it needs, before its request is parsed, and makes each the `current_call`."""

    def __init__(self, settings: GrpcSettings, on_ended: Callable[[Call], None] = lambda call: None) -> None:
        self.ring = KeyRing(settings)
        self._settings = settings
        self._on_ended = on_ended

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        if details.method.startswith("/grpc.health.v1.Health/"):
            return handler
        call = self._identify(details.method if handler else UNKNOWN_ROUTE, dict(details.invocation_metadata))
        current_call.set(call)  # this runs in the task that answers the call
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: self._on_ended(call))
        try:
            self._check(call)
        except errors.TokenloomError as error:
            return grpc.stream_stream_rpc_method_handler(functools.partial(self._refuse, error))
        return handler

    def _identify(self, route: str, metadata: Mapping[str, str | bytes]) -> Call:
        call = Call(route, request_id=tracing.carrier_of(metadata).get(tracing.REQUEST_ID))
        call.shares_by_key = self._settings.api_keys_file is not None
        scheme, _, value = str(metadata.get("authorization", "")).partition(" ")
        if scheme.lower() == "bearer" and (key := self.ring.find(value.strip().encode())):
            call.key = key
            call.is_routers = key.name == ADMIN and route.startswith(f"/{SHARD_SERVICE}/")
        elif not self._settings.needs_key:
            call.key = NO_KEY
        return call

    def _check(self, call: Call) -> None:
        settings = self._settings
        method = call.method
        if not call.key:
            raise errors.Unauthorized("The API key is missing or wrong: send the metadata `authorization: Bearer KEY`")
        if method not in ADMIN_METHODS or call.is_routers:
            return
        if method == "FlushCache" and settings.api_key and not settings.admin_key and not settings.api_keys_file:
            return  # it is the only key there is, as for /flush_cache
        raise errors.Forbidden(f"{method} needs the admin key" if settings.admin_key else f"{method} needs --admin-key")

    async def _refuse(self, error: errors.TokenloomError, requests: object, context: Context) -> None:
        await abort(context, error)
