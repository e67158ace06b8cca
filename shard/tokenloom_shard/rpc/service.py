"""`tokenloom.v1.Shard`: checks who may do what, and passes the rest to the engine's thread."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import grpc

from tokenloom_proto import rules, transport
from tokenloom_proto.errors import InvalidRequest, NotFound, Overloaded, TokenloomError
from tokenloom_proto.rotation import RotatingSemaphore
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1 import shard_pb2_grpc
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.media.worker import MediaWorker
from tokenloom_shard.rpc.caller_stream import CallerStream
from tokenloom_shard.rpc.callers import caller_of
from tokenloom_shard.rpc.generation import TextGenerator
from tokenloom_shard.rpc.inspection import Inspection
from tokenloom_shard.rpc.pacing import WritePacer
from tokenloom_shard.rpc.statuses import Context, abort, with_statuses
from tokenloom_shard.rpc.streams import Streams
from tokenloom_shard.rpc.transfer import GrpcTransferLink
from tokenloom_shard.settings import GrpcSettings
from tokenloom_text.storage import probe_checkpoint, read_adapter_ahead

T = TypeVar("T")


class ShardService(shard_pb2_grpc.ShardServicer):
    """Answers the calls that `shard.proto` documents, on the gRPC thread.

    It never changes the engine's state itself: sequences go through `Streams`, and other work runs between steps.
    """

    def __init__(
        self,
        engine: Engine,
        streams: Streams,
        generator: TextGenerator,
        media: MediaWorker | None,
        transfers: GrpcTransferLink | None,
        settings: GrpcSettings,
    ) -> None:
        self._engine = engine
        self._streams = streams
        self._generator = generator
        self._media = media
        self._transfers = transfers
        self._settings = settings
        self._inspection = Inspection(engine)
        self._instance = secrets.token_hex(8)
        self._writes = WritePacer()
        self._direct_encode = RotatingSemaphore(1)  # a router's item waits for at most one of all direct callers'

    async def Info(self, request: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        response = pb.InfoResponse(load=self._streams.load(), instance=self._instance)
        response.MergeFrom(self._engine.info)
        if self._media:
            response.MergeFrom(self._media.info)
        caller = caller_of(context.peer())
        response.limits.CopyFrom(self._streams.limits(caller.is_direct))
        if not caller.is_direct:
            for name, totals in self._streams.usage.totals.items():
                response.key_usage[name].CopyFrom(totals)
        return response

    @with_statuses
    async def Ping(self, request: pb.PingRequest, context: Context) -> pb.PingResponse:
        self._open(context)  # counts towards the limit on open calls
        return await asyncio.wrap_future(self._engine.between_steps(pb.PingResponse))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> AsyncIterator[pb.GenerateResponse]:
        try:
            stream = self._open(context)
            async for response in await self._generator.start(stream, request):
                await self._writes.wait(stream.caller.path)
                yield response
        except TokenloomError as error:
            await abort(context, error)

    async def Decode(self, request: pb.DecodeRequest, context: Context) -> AsyncIterator[pb.DecodeResponse]:
        try:
            stream = self._open(context)
            yield pb.DecodeResponse(handle=stream.handle)
            while True:
                outputs = await stream.read()
                if stream.is_direct:
                    await self._writes.wait(stream.caller.path)
                yield pb.DecodeResponse(outputs=outputs, is_stopping=self._streams.is_draining)
        except TokenloomError as error:
            await abort(context, error)

    @with_statuses
    async def Pool(self, request: pb.PoolRequest, context: Context) -> pb.PoolResponse:
        stream = self._open(context)
        self._streams.check_room(stream, len(request.sequences))
        response = pb.PoolResponse(outputs=[pb.Output(id=sequence.id) for sequence in request.sequences])
        for index, sequence in enumerate(request.sequences):
            sequence.id = index  # the caller's ids may repeat
            sequence.pooling.SetInParent()  # one without is then refused, and does not generate
        self._streams.prefill(stream, request.sequences)
        await _collect_pooled(stream, response)
        return response

    @with_statuses
    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> pb.PrefillResponse:
        self._streams.prefill(self._find(request.handle, context), request.sequences)
        return pb.PrefillResponse()

    @with_statuses
    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        self._streams.release(self._find(request.handle, context), request.ids)
        return pb.ReleaseResponse()

    @with_statuses
    async def Allow(self, request: pb.AllowRequest, context: Context) -> pb.AllowResponse:
        self._streams.allow(self._find(request.handle, context), request.allowances)
        return pb.AllowResponse()

    @with_statuses
    async def Prepare(self, request: pb.PrepareRequest, context: Context) -> pb.PrepareResponse:
        caller = caller_of(context.peer())
        await asyncio.wrap_future(self._engine.guides.prepare(request, caller.owner, caller.client))
        return pb.PrepareResponse()

    @with_statuses
    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        info = self._media.info if self._media else self._engine.info
        rules.check_modality(request.kind, info, "kind")
        assert self._media  # the engine's info lists no modality
        caller = caller_of(context.peer())
        if not caller.is_direct:
            return await self._media.encode(request)
        _apply_media_limits(request, self._settings)
        self._open(context)  # counts towards the limit on open calls
        async with self._direct_encode.held_by(caller.path):
            return await self._media.encode(request)

    async def Export(
        self, requests: AsyncIterator[pb.ExportRequest], context: Context
    ) -> AsyncIterator[pb.ExportResponse]:
        try:
            if not self._transfers:
                raise InvalidRequest("This model has no paged cache")
            async with contextlib.aclosing(self._transfers.export(aiter(requests))) as responses:
                async for response in responses:
                    yield response
        except InvalidRequest as error:
            await abort(context, error, grpc.StatusCode.FAILED_PRECONDITION)
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "The other half of the transfer did not come")

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.Adapter:
        try:
            await read_adapter_ahead(Path(request.folder))  # here, a stalled mount stops no step
        except InvalidRequest as error:
            await abort(context, error, grpc.StatusCode.FAILED_PRECONDITION)
        await self._streams.await_arrivals(request.name)
        return await self._between_steps(partial(self._engine.adapters.load, request), context)

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        await self._streams.await_arrivals(request.name)
        gone = await self._between_steps(partial(self._engine.adapters.unload, request.name), context)
        await asyncio.wrap_future(gone)
        return pb.UnloadAdapterResponse()

    async def FlushCache(self, request: pb.FlushCacheRequest, context: Context) -> pb.FlushCacheResponse:
        gone_from_disk = await self._between_steps(self._engine.flush_cache, context)
        if self._media:
            self._media.forget()
        if gone_from_disk:
            try:
                await asyncio.wrap_future(gone_from_disk)
            except InvalidRequest as error:
                await abort(context, error, grpc.StatusCode.FAILED_PRECONDITION)
        return pb.FlushCacheResponse()

    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.UpdateWeightsResponse:
        media = self._media
        try:
            await probe_checkpoint(Path(request.folder))  # here, a stalled mount stops no step
            if media:
                media = await asyncio.to_thread(media.reloaded, Path(request.folder))
        except InvalidRequest as error:
            await abort(context, error, grpc.StatusCode.FAILED_PRECONDITION)
        fingerprint = await self._between_steps(partial(self._engine.update_weights, request.folder), context)
        self._media = media
        return pb.UpdateWeightsResponse(fingerprint=fingerprint)

    async def CheckWeights(self, request: pb.CheckWeightsRequest, context: Context) -> pb.CheckWeightsResponse:
        try:
            damaged = await self._inspection.check_weights()
        except InvalidRequest as error:
            await abort(context, error, grpc.StatusCode.FAILED_PRECONDITION)
        if self._media and await self._media.is_damaged():
            damaged.append("the weights of the media encoder")
        return pb.CheckWeightsResponse(damaged=damaged, instance=self._instance)

    async def Restart(self, request: pb.RestartRequest, context: Context) -> pb.RestartResponse:
        if request.instance != self._instance:
            error = InvalidRequest("must be the one that Info gives for this start of the shard", "instance")
            await abort(context, error, grpc.StatusCode.FAILED_PRECONDITION)
        return pb.RestartResponse(findings=await self._inspection.restart(request.reason))

    async def _between_steps(self, work: Callable[[], T], context: Context) -> T:
        """Run administrative work on the engine's thread. If that refuses it, the call ends here."""
        try:
            return await asyncio.wrap_future(self._engine.between_steps(work))
        except InvalidRequest as error:
            await abort(context, error, grpc.StatusCode.FAILED_PRECONDITION)
        except NotFound as error:
            await abort(context, error)

    def _open(self, context: Context) -> CallerStream:
        """Open a stream that lasts as long as the call."""
        stream = self._streams.open(caller_of(context.peer()))
        context.add_done_callback(lambda _: self._streams.close(stream))  # type: ignore[arg-type]
        return stream

    def _find(self, handle: str, context: Context) -> CallerStream:
        return self._streams.find(handle, caller_of(context.peer()))


async def _collect_pooled(stream: CallerStream, response: pb.PoolResponse) -> None:
    """Read the stream to its end, and join each sequence's outputs in the response's entry that has its id as index."""
    parts: list[list[bytes]] = [[] for _ in response.outputs]
    size = 0
    while stream.unfinished:
        for output in await stream.read():
            parts[output.id].append(output.pooled)
            size += output.ByteSize()
            if output.HasField("finish"):
                joined = response.outputs[output.id]
                joined.cached_tokens = output.cached_tokens
                joined.finish.CopyFrom(output.finish)
                joined.pooled = b"".join(parts[output.id])
        if size > transport.MAX_MESSAGE_BYTES:
            raise Overloaded("The reply is too large: use Prefill and Decode")


def _apply_media_limits(request: pb.EncodeRequest, settings: GrpcSettings) -> None:
    """Hold a direct caller's item to the server's limits, or to its own where those are lower."""
    if len(request.data) > settings.max_media_bytes:
        raise InvalidRequest(f"may have {settings.max_media_bytes} bytes, got {len(request.data)}", "data")

    def lower(asked: int, limit: int) -> int:
        return min(asked, limit) if asked else limit

    limits = request.limits
    limits.max_pixels = lower(limits.max_pixels, settings.max_media_pixels)
    limits.max_seconds = lower(limits.max_seconds, settings.max_media_seconds)
    limits.max_frames = lower(limits.max_frames, settings.max_video_frames)
