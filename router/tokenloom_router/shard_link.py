"""The router's stream to a shard group. It reconnects by itself."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import grpc

from tokenloom_proto.errors import InvalidRequest, StartupError, Unavailable
from tokenloom_proto.transport import open_channel
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub

log = logging.getLogger(__name__)

RETRY_S = 0.1
FIRST_VERSION = "default"

T = TypeVar("T")


class ShardLink:
    def __init__(self, address: str, adapters: dict[str, str]) -> None:
        self.adapters = adapters  # folders by name; a shard gets them all before it gets requests
        self.connected = asyncio.Event()
        self.weight_version = FIRST_VERSION
        self.weights_folder: str | None = None  # if they were updated
        self._stub = ShardStub(open_channel(address))
        self._info = pb.InfoResponse()
        self._handle = ""
        self._stream: grpc.aio.UnaryStreamCall[pb.DecodeRequest, pb.DecodeResponse] | None = None
        self._calls: set[asyncio.Task[None]] = set()

    @property
    def info(self) -> pb.InfoResponse:
        if not self.connected.is_set():
            raise Unavailable("The model is not ready: its shard is starting or has failed")
        return self._info

    async def load(self) -> pb.Load:
        response: pb.InfoResponse = await _answer(self._stub.Info(pb.InfoRequest(), timeout=5))
        return response.load

    async def prepare(self, sequence: pb.Sequence) -> None:
        """Raises `InvalidRequest` unless the shard can use the sequence's grammar and processor."""
        given = {field.name: value for field, value in sequence.ListFields() if field.name in ("grammar", "processor")}
        await _answer(self._stub.Prepare(pb.PrepareRequest(**given)))

    async def encode(self, request: pb.EncodeRequest) -> pb.EncodeResponse:
        response: pb.EncodeResponse = await _answer(self._stub.Encode(request))
        return response

    async def flush_cache(self) -> None:
        await _answer(self._stub.FlushCache(pb.FlushCacheRequest(), timeout=60))

    async def update_weights(self, folder: str, version: str | None) -> None:
        response = await _answer(self._stub.UpdateWeights(pb.UpdateWeightsRequest(folder=folder)))
        self.weights_folder, self._info.fingerprint = folder, response.fingerprint
        self.weight_version = version or response.fingerprint[:12]

    async def load_adapter(self, name: str, folder: str) -> None:
        await _answer(self._stub.LoadAdapter(pb.LoadAdapterRequest(name=name, folder=folder, replace=True)))
        self.adapters[name] = folder

    async def unload_adapter(self, name: str) -> None:
        with contextlib.suppress(Unavailable):  # a shard that has been restarted does not have it
            await _answer(self._stub.UnloadAdapter(pb.UnloadAdapterRequest(name=name)))

    async def _restore_adapters(self, loaded: set[str]) -> None:
        for name in [name for name in self.adapters if name not in loaded]:
            try:
                if name in self.adapters:
                    await self.load_adapter(name, self.adapters[name])
            except InvalidRequest as error:
                if not self._handle:
                    raise StartupError(f"--lora-adapters {name}: {error}") from None
                log.error(f"The adapter {name!r} is gone. {error}")
                self.adapters.pop(name, None)

    async def _restore_weights(self, folder: str) -> None:
        """A restarted shard has loaded the weights that it was launched with."""
        old_fingerprint, old_version = self._info.fingerprint, self.weight_version
        try:
            await self.update_weights(folder, None)
        except InvalidRequest as error:
            log.error(f"Cannot load {folder} again, so the original weights serve. {error}")
            self.weights_folder, self.weight_version = None, FIRST_VERSION
        if self.weights_folder and self._info.fingerprint == old_fingerprint:
            self.weight_version = old_version

    async def run(self, on_outputs: Callable[[Iterable[pb.Output]], None], on_lost: Callable[[], None]) -> None:
        while True:
            try:
                info = await self._stub.Info(pb.InfoRequest(), wait_for_ready=True)
                if self.weights_folder and info.fingerprint != self._info.fingerprint:
                    await self._restore_weights(self.weights_folder)
                    info = await self._stub.Info(pb.InfoRequest())
                await self._restore_adapters({adapter.name for adapter in info.adapters})
                self._info = info
                await asyncio.wait([reader := asyncio.create_task(self._read(on_outputs))])
                if not reader.cancelled():
                    reader.result()
            except grpc.aio.AioRpcError as error:
                log.warning(f"Lost the shard: {error.details()}")
            except Unavailable as error:
                log.warning(error)
            self.connected.clear()
            on_lost()
            await asyncio.sleep(RETRY_S)

    def prefill(self, sequences: list[pb.Sequence]) -> None:
        self._send(self._stub.Prefill(pb.PrefillRequest(handle=self._handle, sequences=sequences)))

    def release(self, ids: list[int]) -> None:
        self._send(self._stub.Release(pb.ReleaseRequest(handle=self._handle, ids=ids)))

    def allow(self, allowances: dict[int, int]) -> None:
        self._send(self._stub.Allow(pb.AllowRequest(handle=self._handle, allowances=allowances)))

    async def _read(self, on_outputs: Callable[[Iterable[pb.Output]], None]) -> None:
        stream = self._stream = self._stub.Decode(pb.DecodeRequest())
        async for message in stream:
            if message.handle:
                self._handle = message.handle
                self.connected.set()
            on_outputs(message.outputs)

    def _send(self, call: Awaitable[object]) -> None:
        """Does not wait. After a failed call we cannot know what the shard holds, so the stream starts afresh."""

        async def watch(stream: grpc.aio.Call | None) -> None:
            try:
                await call
            except grpc.aio.AioRpcError as error:
                if stream and stream.cancel():
                    log.warning(f"A call to the shard failed: {error.details()}")

        task = asyncio.create_task(watch(self._stream))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)


async def _answer(call: Awaitable[T]) -> T:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT):
            raise InvalidRequest.from_message(error.details() or "") from None
        raise Unavailable(f"The shard does not answer: {error.details()}") from None
