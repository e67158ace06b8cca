"""The router's gRPC client for one shard group."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from tokenloom_proto import tracing
from tokenloom_proto.errors import Forbidden, InvalidRequest, NotFound, Overloaded, TokenloomError, Unavailable
from tokenloom_proto.transport import bearer, open_channel
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_router.settings import RouterSettings

log = logging.getLogger(__name__)

INFO_TIMEOUT_S = 5


class ShardClient:
    """Owns the channel to one shard group, and at most one lasting Decode stream on it.

    `ask` waits for a reply, and raises our own errors in place of gRPC's. `prefill`, `release` and `allow` act on the
    stream, and do not wait. If one of those fails we cannot know what the shard holds, so the stream is ended.
    """

    def __init__(self, address: str, settings: RouterSettings, dns_name: str = "") -> None:
        """`dns_name` is the name that gave the address, if one did. The shard's certificate must be for that name."""
        self._address = address
        self._channel = open_channel(address, settings.grpc_tls_ca, dns_name)
        self._stub = ShardStub(self._channel)
        self._metadata = bearer(settings.admin_key or settings.api_key)
        self._stream: grpc.aio.UnaryStreamCall[pb.DecodeRequest, pb.DecodeResponse] | None = None
        self._is_closed = False
        self._handle = ""  # names the stream to the shard
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop itself holds them only weakly
        self._prefills: dict[asyncio.Task[None], set[int]] = {}  # those under way, and their sequences' ids

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close()

    async def ask(self, method: str, request: object, timeout_s: float | None = None) -> Any:
        """Calls a unary method, in a span of its own if the current request is traced."""
        parent = tracing.current_carrier()
        span_name = f"tokenloom.v1.Shard/{method}" if "traceparent" in parent else ""
        span = tracing.Span(span_name, parent, "CLIENT")
        span.attributes |= {"rpc.system": "grpc", "server.address": self._address}
        metadata = (*self._metadata, *span.carrier.items())
        try:
            return await getattr(self._stub, method)(request, metadata=metadata, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            span.error = error.code().name
            raise _as_error(error) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            if not self._has_cancelled_call():
                raise
            raise Unavailable("The shard has been stopped") from None  # closing a channel cancels its calls
        finally:
            span.end()

    async def ask_info(self, timeout_s: float = INFO_TIMEOUT_S) -> pb.InfoResponse:
        info: pb.InfoResponse = await self.ask("Info", pb.InfoRequest(), timeout_s)
        return info

    async def ping(self) -> None:
        """Returns once the engine's thread has answered, between two steps. An error counts as an answer."""
        try:
            await self._stub.Ping(pb.PingRequest(), metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                # In a release without Ping, only the engine's thread can refuse an empty input, which costs nothing.
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await self._stub.Pool(pb.PoolRequest(sequences=[pb.Sequence()]), metadata=self._metadata)

    async def run_apart(self, sequence: pb.Sequence, timeout_s: float) -> list[pb.Output]:
        """Runs one sequence on a stream of its own, and returns all its outputs. It holds up no shard that stops."""
        stream = self._stub.Decode(pb.DecodeRequest(), metadata=self._metadata, timeout=timeout_s)
        outputs: list[pb.Output] = []
        try:
            async for message in stream:
                if message.is_stopping:
                    break
                if message.handle:
                    await self.ask("Prefill", pb.PrefillRequest(handle=message.handle, sequences=[sequence]), timeout_s)
                outputs += message.outputs
                if outputs and outputs[-1].finish.reason:
                    return outputs
        except grpc.aio.AioRpcError as error:
            raise _as_error(error) from None
        except asyncio.CancelledError:
            if not self._has_cancelled_call():
                raise
        finally:
            stream.cancel()
        raise Unavailable("The shard is stopping")

    def _has_cancelled_call(self) -> bool:
        """Says whether a call has ended because the channel was closed, and not because its task is cancelled."""
        task = asyncio.current_task()
        return self._is_closed and not (task and task.cancelling())

    async def open_stream(self) -> None:
        self._stream = self._stub.Decode(pb.DecodeRequest(), metadata=self._metadata)
        try:
            first_message = await anext(aiter(self._stream))
        except grpc.aio.AioRpcError as error:
            raise _as_error(error) from None
        self._handle = first_message.handle

    async def read_stream(self, on_message: Callable[[pb.DecodeResponse], None]) -> None:
        """Passes on each message until the stream ends, and raises if it ends with an error."""
        stream = self._stream
        assert stream

        async def read_all() -> None:
            async for message in stream:
                on_message(message)

        # Ending the stream cancels the task that reads it, so that must not be the caller's.
        reader = asyncio.create_task(read_all())
        try:
            await asyncio.wait([reader])
        except asyncio.CancelledError:
            reader.cancel()
            raise
        try:
            if not reader.cancelled():
                reader.result()
        except grpc.aio.AioRpcError as error:
            raise _as_error(error) from None

    def end_stream(self) -> None:
        """Ends the stream, and with it all its sequences."""
        if self._stream:
            self._stream.cancel()

    def prefill(self, sequences: list[pb.Sequence]) -> None:
        request = pb.PrefillRequest(handle=self._handle, sequences=sequences)
        task = self._in_background(self._stub.Prefill(request, metadata=self._metadata))
        self._prefills[task] = {sequence.id for sequence in sequences}
        task.add_done_callback(self._prefills.pop)

    def release(self, ids: list[int]) -> None:
        request = pb.ReleaseRequest(handle=self._handle, ids=ids)
        self._in_background(self._stub.Release(request, metadata=self._metadata))

    def allow(self, allowances: dict[int, int]) -> None:
        """A shard would skip an allowance that overtook its own sequence, so it waits for that Prefill and no other."""
        others = dict(allowances)
        for prefill, ids in self._prefills.items():
            if held_back := {id_: others.pop(id_) for id_ in ids & others.keys()}:
                request = pb.AllowRequest(handle=self._handle, allowances=held_back)
                self._in_background(self._allow_after(prefill, request))
        if others:
            request = pb.AllowRequest(handle=self._handle, allowances=others)
            self._in_background(self._stub.Allow(request, metadata=self._metadata))

    async def _allow_after(self, prefill: asyncio.Task[None], request: pb.AllowRequest) -> None:
        await asyncio.wait([prefill])
        await self._stub.Allow(request, metadata=self._metadata)

    def _in_background(self, call: Awaitable[object]) -> asyncio.Task[None]:
        """Watches a call about the current stream, and ends that stream if the call fails."""
        stream = self._stream

        async def watch() -> None:
            try:
                await call
            except grpc.aio.AioRpcError as error:
                if stream and stream.cancel():
                    log.warning(f"A call to the shard at {self._address} failed: {error.details()}")

        # The context is empty, since a batch does not belong to the request that happened to set it off.
        task = asyncio.create_task(watch(), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _as_error(failure: grpc.aio.AioRpcError) -> TokenloomError:
    """Returns the error that a call's status stands for."""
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
