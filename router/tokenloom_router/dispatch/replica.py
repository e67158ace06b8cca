"""The router's connection to one shard group."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Any

import grpc

from tokenloom_proto import tracing
from tokenloom_proto.errors import Forbidden, InvalidRequest, NotFound, Overloaded, TokenloomError, Unavailable
from tokenloom_proto.transport import bearer, open_channel
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_router.settings import RouterSettings

log = logging.getLogger(__name__)

INFO_S = 5


class Replica:
    def __init__(self, address: str, name: str, settings: RouterSettings) -> None:
        """`name` is the DNS name that gave the address, if one did."""
        self.address = address
        self.is_local = address.startswith("unix:")
        self.info = pb.InfoResponse()
        self.is_serving = False
        self.is_leaving = False  # it gets nothing new
        self.is_behind = asyncio.Event()  # it has missed a change, and joins again once its sequences have ended
        # The fingerprints of what the router has had it load, while that is still current.
        self.weights = ""
        self.adapters: dict[str, str] = {}
        self.channel = open_channel(address, settings.grpc_tls_ca, name)
        self._stub = ShardStub(self.channel)
        self._metadata = bearer(settings.admin_key or settings.api_key)
        self._handle = ""
        self._stream: grpc.aio.UnaryStreamCall[pb.DecodeRequest, pb.DecodeResponse] | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._prefills: dict[asyncio.Task[None], set[int]] = {}  # those under way, and their sequences' ids

    def fingerprint(self, adapter: str) -> tuple[str, str]:
        return self.info.fingerprint, self.adapters.get(adapter, "")

    async def ask(self, method: str, request: object, timeout_s: float | None = None) -> Any:
        parent = tracing.current_carrier()
        span = tracing.Span(f"tokenloom.v1.Shard/{method}" if "traceparent" in parent else "", parent, "CLIENT")
        span.attributes |= {"rpc.system": "grpc", "server.address": self.address}
        metadata = (*self._metadata, *span.carrier.items())
        try:
            return await getattr(self._stub, method)(request, metadata=metadata, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            span.error = error.code().name
            raise _as_error(error) from None
        finally:
            span.end()

    async def ask_info(self, timeout_s: float = INFO_S) -> pb.InfoResponse:
        info: pb.InfoResponse = await self.ask("Info", pb.InfoRequest(), timeout_s)
        return info

    async def open(self) -> None:
        stream = self._stream = self._stub.Decode(pb.DecodeRequest(), metadata=self._metadata)
        try:
            self._handle = (await anext(aiter(stream))).handle
        except grpc.aio.AioRpcError as error:
            raise _as_error(error) from None

    async def read(self, on_outputs: Callable[[Iterable[pb.Output]], None]) -> None:
        """Until the stream ends, which may raise."""

        async def read_all(stream: grpc.aio.UnaryStreamCall[pb.DecodeRequest, pb.DecodeResponse]) -> None:
            async for message in stream:
                if message.is_stopping:
                    self.is_serving = False
                on_outputs(message.outputs)

        assert self._stream
        await asyncio.wait([reader := asyncio.create_task(read_all(self._stream))])  # `drop` cancels it, and not us
        try:
            if not reader.cancelled():
                reader.result()
        except grpc.aio.AioRpcError as error:
            raise _as_error(error) from None

    def fall_behind(self) -> None:
        """Take nothing new, but let the running sequences finish on what they began with."""
        self.is_serving = False
        self.is_behind.set()

    def drop(self) -> None:
        """End the stream, and so all its sequences."""
        self.is_serving = False
        self.is_behind.clear()
        if self._stream:
            self._stream.cancel()

    def prefill(self, sequences: list[pb.Sequence]) -> None:
        call = self._send(self._stub.Prefill, pb.PrefillRequest(handle=self._handle, sequences=sequences))
        self._prefills[call] = {sequence.id for sequence in sequences}
        call.add_done_callback(self._prefills.pop)

    def release(self, ids: list[int]) -> None:
        self._send(self._stub.Release, pb.ReleaseRequest(handle=self._handle, ids=ids))

    def allow(self, allowances: dict[int, int]) -> None:
        """A shard would skip an allowance that overtook its own sequence, so it waits for that Prefill and no other."""
        others = dict(allowances)
        for call, ids in self._prefills.items():
            if waiting := {id_: others.pop(id_) for id_ in ids & others.keys()}:
                self._send(self._stub.Allow, pb.AllowRequest(handle=self._handle, allowances=waiting), [call])
        if others:
            self._send(self._stub.Allow, pb.AllowRequest(handle=self._handle, allowances=others))

    def _send(
        self, method: Callable[..., Awaitable[object]], request: object, after: Collection[asyncio.Task[None]] = ()
    ) -> asyncio.Task[None]:
        """Does not wait. After a failed call we cannot know what the shard holds, so the stream starts afresh."""

        async def watch(call: Awaitable[object] | None, stream: grpc.aio.Call | None) -> None:
            if after:
                await asyncio.wait(after)
            try:
                await (call or start())
            except grpc.aio.AioRpcError as error:
                if stream and stream.cancel():
                    log.warning(f"A call to the shard at {self.address} failed: {error.details()}")

        start = partial(method, request, metadata=self._metadata)
        nobodys = contextvars.Context()  # a batch does not belong to the request that happened to set it off
        task = asyncio.create_task(watch(None if after else start(), self._stream), context=nobodys)
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return task


def _as_error(failure: grpc.aio.AioRpcError) -> TokenloomError:
    """Give the error that a call's status stands for."""
    details = failure.details() or ""
    match failure.code():
        case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.FAILED_PRECONDITION:
            return InvalidRequest.from_message(details)
        case grpc.StatusCode.NOT_FOUND:
            return NotFound(details)
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Overloaded(f"The shard is overloaded: {details}")
        case grpc.StatusCode.UNAUTHENTICATED:  # not `Unauthorized`, which would blame the client's key
            return Forbidden("The shard refuses the router's key: give both the same --api-key and --admin-key")
        case grpc.StatusCode.PERMISSION_DENIED:
            return Forbidden(f"The shard refuses: {details}. Give the router and its shards the same --admin-key")
        case grpc.StatusCode.UNIMPLEMENTED:
            return TokenloomError(f"The shard lacks this call, so it is another service or an older release: {details}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return Unavailable("The shard has not answered in time")
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return Unavailable(f"The shard is unavailable: {details}")
        case code:
            return TokenloomError(f"The shard failed with {code.name}: {details}")
