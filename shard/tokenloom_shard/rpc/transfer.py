"""The network's half of moving a prompt between groups: the Export call, and the client that pulls from it.

`engine/transfers.py` has the states. Frames are read and written on the engine's thread, a message between two steps.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from typing import NamedTuple, TypeVar

import grpc

from tokenloom_proto.addresses import is_allowed
from tokenloom_proto.errors import GenerationFailed, InvalidRequest
from tokenloom_proto.transport import bearer, open_channel
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.engine.transfers import Export, Import
from tokenloom_shard.settings import GrpcSettings, ShardSettings

log = logging.getLogger(__name__)

MAX_OFFERS = 65536
KEY_BYTES = 64

T = TypeVar("T")


class Offer(NamedTuple):
    export: Export
    first: pb.Output


class GrpcTransferLink:
    """Owns the offers that wait for a taker, the takers that wait for an offer, and the pulls under way.

    It lives on the gRPC thread's loop. The engine's thread calls `check`, `offer` and `pull`.
    """

    def __init__(self, engine: Engine, settings: ShardSettings, ports: GrpcSettings) -> None:
        self._engine = engine
        self._transfers = engine.transfers
        self._settings = settings
        self._ports = ports
        self._timeout_s = settings.transfer_timeout
        self._offers: dict[bytes, Offer] = {}
        self._takers: dict[bytes, asyncio.Future[Offer]] = {}
        self._pulls: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        """Call on the loop, before any request is served."""
        self._loop = asyncio.get_running_loop()
        self._transfers.connect(self)

    def check(self, transfer: pb.Transfer) -> None:
        source = transfer.source
        if source and not any(is_allowed(source, peer) for peer in self._settings.prefill_peers):  # it gets our key
            raise InvalidRequest(f"gives {source[:300]}, which --prefill-peers does not allow", "transfer.source")
        if not source and self._settings.role != "prefill":
            raise InvalidRequest("needs a group with --role prefill", "transfer")

    def offer(self, export: Export, first: pb.Output) -> None:
        self._loop.call_soon_threadsafe(self._offer, Offer(export, first))

    def pull(self, import_: Import) -> None:
        self._loop.call_soon_threadsafe(self._start_pull, import_)

    async def export(self, requests: AsyncIterator[pb.ExportRequest]) -> AsyncGenerator[pb.ExportResponse, None]:
        """Answer the Export call. It raises `InvalidRequest` or `TimeoutError`."""
        opening = await anext(requests, pb.ExportRequest())
        if self._settings.role != "prefill" or opening.fingerprint != self._engine.info.fingerprint:
            raise InvalidRequest(
                "It is not a prefill group with the same weights, dtype, --kv-cache-dtype, kernels and shard count"
            )
        if opening.is_computed and opening.key not in self._offers:
            raise InvalidRequest("The prefill group no longer has the prompt")
        export, first = await self._take(opening.key)
        try:
            yield pb.ExportResponse(first=first)
            asked = await asyncio.wait_for(anext(requests, None), self._timeout_s)
            if asked is None:
                return
            num_messages = await self._on_engine(partial(self._transfers.start_sending, export, asked.first_page))
            for _ in range(num_messages):
                read = partial(self._transfers.read, export, opening.fingerprint)
                yield pb.ExportResponse(pages=await self._on_engine(read))
        finally:
            self._let_go(export)

    async def _take(self, key: bytes) -> Offer:
        """Wait for an offer. It has one taker, and a taker that goes leaves nothing behind."""
        if key in self._offers:
            return self._offers.pop(key)
        if len(key) != KEY_BYTES or key in self._takers:
            raise InvalidRequest(f"must have {KEY_BYTES} bytes, and not be awaited by another call", "key")
        self._takers[key] = self._loop.create_future()
        try:
            return await asyncio.wait_for(self._takers[key], self._timeout_s)
        finally:
            del self._takers[key]

    def _offer(self, offer: Offer) -> None:
        key = offer.export.key
        taker = self._takers.get(key)
        if taker and not taker.done():
            taker.set_result(offer)
        else:
            self._offers[key] = offer
            self._loop.call_later(self._timeout_s, self._withdraw, offer)
            if len(self._offers) > MAX_OFFERS:
                del self._offers[next(iter(self._offers))]
        if not offer.first.finish.reason:
            problem = f"No decode group took the prompt within {self._timeout_s} s"
            self._loop.call_later(self._timeout_s, self._let_go, offer.export, problem)

    def _withdraw(self, offer: Offer) -> None:
        if self._offers.get(offer.export.key) is offer:
            del self._offers[offer.export.key]

    def _let_go(self, export: Export, problem: str = "") -> None:
        self._engine.inbox.put(partial(self._transfers.let_go, export, problem))

    def _start_pull(self, import_: Import) -> None:
        task = self._loop.create_task(self._pull(import_))
        self._pulls.add(task)
        task.add_done_callback(self._pulls.discard)
        import_.cancelled.add_done_callback(lambda _: self._loop.call_soon_threadsafe(task.cancel))

    async def _pull(self, import_: Import) -> None:
        problem = ""
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                open_channel(import_.source, self._ports.grpc_tls_ca) as channel,
            ):
                await self._receive(import_, ShardStub(channel))
        except TimeoutError:
            problem = f"it took over {self._timeout_s} s"
        except grpc.aio.AioRpcError as error:
            problem = str(error.details())
        except (GenerationFailed, InvalidRequest, asyncio.InvalidStateError) as error:
            problem = str(error)
        if problem:
            problem = f"The transfer from {import_.source} failed: {problem}"
            log.warning(problem)
        self._engine.inbox.put(partial(self._transfers.settle, import_, problem))

    async def _receive(self, import_: Import, source: ShardStub) -> None:
        call = source.Export(metadata=bearer(self._ports.admin_key or self._ports.api_key))
        fingerprint = self._engine.info.fingerprint
        with contextlib.suppress(asyncio.InvalidStateError):  # the call has failed, and reading says why
            await call.write(
                pb.ExportRequest(key=import_.key, fingerprint=fingerprint, is_computed=import_.is_computed)
            )
        first = _given(await call.read()).first
        if not await self._on_engine(partial(self._transfers.accept_first, import_, first)):
            return

        first_page, num_messages = await asyncio.wrap_future(import_.reserved)
        if fingerprint != self._engine.info.fingerprint:  # a later update would take the pages away
            raise GenerationFailed("the weights here have been updated")
        await call.write(pb.ExportRequest(first_page=first_page))
        for _ in range(num_messages):
            data = _given(await call.read()).pages
            await self._on_engine(partial(self._transfers.write, import_, data))

    async def _on_engine(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._engine.between_steps(work))


def _given(message: object) -> pb.ExportResponse:
    if not isinstance(message, pb.ExportResponse):
        raise GenerationFailed("the call has ended early")
    return message
