"""`tokenloom.v1.Shard`: checks who may do what, and passes the rest to the engine's thread."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenloom_proto import rules, transport
from tokenloom_proto.errors import InvalidRequest, NotFound
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1 import shard_pb2_grpc
from tokenloom_shard.engine import Engine, Outputs
from tokenloom_shard.media.worker import MediaWorker
from tokenloom_shard.streams import MAX_ID_RANGES, Stream

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]
SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Shard"].full_name


class ShardService(shard_pb2_grpc.ShardServicer):
    def __init__(self, engine: Engine, media: MediaWorker | None) -> None:
        self._engine = engine
        self._media = media
        self._streams: dict[str, Stream] = {}

    def deliver(self, outputs: Outputs) -> None:
        for handle, messages in outputs.items():
            if stream := self._streams.get(str(handle)):
                stream.messages.put_nowait(messages)

    async def Info(self, request: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        response = pb.InfoResponse(load=self._engine.load())
        response.MergeFrom(self._engine.info)
        if self._media:
            response.MergeFrom(self._media.info)
        return response

    async def Decode(self, request: pb.DecodeRequest, context: Context) -> AsyncIterator[pb.DecodeResponse]:
        handle, stream = self._open(context)
        yield pb.DecodeResponse(handle=handle)
        while True:
            yield pb.DecodeResponse(outputs=await stream.read())

    async def Pool(self, request: pb.PoolRequest, context: Context) -> pb.PoolResponse:
        response = pb.PoolResponse(outputs=[pb.Output(id=sequence.id) for sequence in request.sequences])
        parts: list[list[bytes]] = [[] for _ in request.sequences]
        for index, sequence in enumerate(request.sequences):
            sequence.id = index
            sequence.pooling.SetInParent()  # one without is then refused, and does not generate
        (handle, stream), size = self._open(context), 0
        await self.Prefill(pb.PrefillRequest(handle=handle, sequences=request.sequences), context)
        while stream.unfinished:
            for output in await stream.read():
                parts[output.id].append(output.pooled)
                size += output.ByteSize()
                if output.HasField("finish"):
                    whole = pb.Output(cached_tokens=output.cached_tokens, finish=output.finish)
                    whole.pooled = b"".join(parts[output.id])
                    response.outputs[output.id].MergeFrom(whole)
            if size > transport.MAX_MESSAGE_BYTES:
                await context.abort(
                    grpc.StatusCode.RESOURCE_EXHAUSTED, "The reply is too large: use Prefill and Decode"
                )
        return response

    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> pb.PrefillResponse:
        stream, ids = await self._stream(request.handle, context), [sequence.id for sequence in request.sequences]
        limit = self._engine.info.limits.max_stream_sequences
        if len(stream.unfinished) + len(ids) > limit:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"A stream may have {limit} unfinished sequences")
        if stream.seen.num_ranges > MAX_ID_RANGES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The stream's ids are too scattered: count upwards")
        if len(set(ids)) < len(ids) or any(id_ in stream.seen for id_ in ids):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "`id` must not repeat within a stream")

        for id_ in ids:
            stream.seen.add(id_)
        stream.unfinished.update(ids)
        if released := stream.released_early.intersection(ids):
            stream.released_early -= released
            finish = pb.Finish(reason=pb.FINISH_REASON_RELEASED)
            stream.messages.put_nowait([pb.Output(id=id_, finish=finish) for id_ in released])
        sequences = [sequence for sequence in request.sequences if sequence.id not in released]
        self._engine.inbox.put(partial(self._engine.add, request.handle, sequences))
        return pb.PrefillResponse()

    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        stream, limit = await self._stream(request.handle, context), self._engine.info.limits.max_stream_sequences
        early = {id_ for id_ in request.ids if id_ not in stream.seen}
        if len(stream.released_early | early) > limit:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"At most {limit} releases may await their Prefill")
        stream.released_early |= early
        self._engine.inbox.put(partial(self._engine.release, request.handle, stream.unfinished & set(request.ids)))
        return pb.ReleaseResponse()

    async def Allow(self, request: pb.AllowRequest, context: Context) -> pb.AllowResponse:
        stream = await self._stream(request.handle, context)
        allowances = {id_: value for id_, value in request.allowances.items() if id_ in stream.unfinished}
        self._engine.inbox.put(partial(self._engine.allow, request.handle, allowances))
        return pb.AllowResponse()

    async def Prepare(self, request: pb.PrepareRequest, context: Context) -> pb.PrepareResponse:
        try:
            await asyncio.wrap_future(self._engine.guides.prepare(request))
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return pb.PrepareResponse()

    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        try:
            rules.check_modality(request.kind, self._media.info if self._media else self._engine.info, "kind")
            assert self._media
            return await self._media.encode(request)
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.Adapter:
        return await self._between_steps(partial(self._engine.adapters.load, request), context)

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        await asyncio.wrap_future(
            await self._between_steps(partial(self._engine.adapters.unload, request.name), context)
        )
        return pb.UnloadAdapterResponse()

    async def FlushCache(self, request: pb.FlushCacheRequest, context: Context) -> pb.FlushCacheResponse:
        await self._between_steps(self._engine.planner.pool.forget, context)
        if self._media:
            self._media.forget()
        return pb.FlushCacheResponse()

    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.UpdateWeightsResponse:
        try:
            media = self._media and await asyncio.to_thread(self._media.reloaded, Path(request.folder))
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        fingerprint = await self._between_steps(partial(self._engine.update_weights, request.folder), context)
        self._media = media
        return pb.UpdateWeightsResponse(fingerprint=fingerprint)

    async def _between_steps(self, work: Callable[[], T], context: Context) -> T:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except (InvalidRequest, NotFound) as error:
                    future.set_exception(error)

        self._engine.inbox.put(run)
        try:
            return await asyncio.wrap_future(future)
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:2000])
        except NotFound as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))

    def _open(self, context: Context) -> tuple[str, Stream]:
        """A stream that lasts as long as the call."""
        handle = secrets.token_urlsafe(24)
        stream = self._streams[handle] = Stream()
        context.add_done_callback(lambda _: self._close(handle))  # type: ignore[arg-type]
        return handle, stream

    async def _stream(self, handle: str, context: Context) -> Stream:
        if handle not in self._streams:
            await context.abort(grpc.StatusCode.NOT_FOUND, "`handle` names no open stream")
        return self._streams[handle]

    def _close(self, handle: str) -> None:
        self._engine.inbox.put(partial(self._engine.release, handle, set(self._streams.pop(handle).unfinished)))


def serve(engine: Engine, address: str, on_ready: Callable[[], None], media: MediaWorker | None = None) -> None:
    """Answer gRPC on a new thread, and run the engine on this one."""
    service = ShardService(engine, media)
    started: Future[asyncio.AbstractEventLoop] = Future()
    threading.Thread(target=uvloop.run, args=[_listen(service, address, started)], daemon=True).start()
    loop = started.result()
    on_ready()
    engine.run(lambda outputs: loop.call_soon_threadsafe(service.deliver, outputs))


async def _listen(service: ShardService, address: str, started: Future[asyncio.AbstractEventLoop]) -> None:
    try:
        server, checks = grpc.aio.server(options=transport.OPTIONS), health.aio.HealthServicer()
        shard_pb2_grpc.add_ShardServicer_to_server(service, server)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        await checks.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        server.add_insecure_port(address)
        await server.start()
    except Exception as error:
        started.set_exception(error)
    else:
        started.set_result(asyncio.get_running_loop())
        await server.wait_for_termination()
