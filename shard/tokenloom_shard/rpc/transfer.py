"""Moves a computed prompt from a prefill group's cache to a decode group's.

The decode group pulls. It takes pages only once the prompt is ready, so neither group holds memory that the other
must get first. Its cache is written, and the prefill group's read, between steps and a few pages at a time.
"""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from tokenloom_proto.addresses import is_allowed
from tokenloom_proto.errors import GenerationFailed, InvalidRequest
from tokenloom_proto.transport import bearer, open_channel
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.scheduler.pages import pages_for
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.settings import GrpcSettings, ShardSettings

log = logging.getLogger(__name__)

MESSAGE_BYTES = 16 * 2**20
MESSAGE_PAGES = 256  # their numbers must fit in a command
MAX_OFFERS = 65536
KEY_BYTES = 64

Offer = tuple[weakref.ref[Sequence], pb.Output]  # it may outlive its sequence, whose prompt can be large


class Transfers:
    """It lives on the gRPC thread's loop. The engine's thread calls the three methods that begin with `on`."""

    def __init__(self, engine: Engine, settings: ShardSettings, ports: GrpcSettings) -> None:
        self._engine, self._settings, self._ports = engine, settings, ports
        self._offers: dict[bytes, Offer] = {}
        self._takers: dict[bytes, asyncio.Future[Offer]] = {}
        self._pulls: dict[Sequence, tuple[asyncio.Task[None], asyncio.Event]] = {}
        page_bytes = engine.runner.network.page_bytes * engine.info.num_shards
        self._step = max(1, min(MESSAGE_PAGES, MESSAGE_BYTES // page_bytes))

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()

    def on_added(self, sequence: Sequence) -> None:
        source = sequence.request.transfer.source
        if source and not any(is_allowed(source, peer) for peer in self._settings.prefill_peers):  # it gets our key
            raise InvalidRequest(f"gives {source[:300]}, which --prefill-peers does not allow", "transfer.source")
        if not source and self._settings.role != "prefill":
            raise InvalidRequest("needs a group with --role prefill", "transfer")
        if source:
            sequence.is_held = True
            self._loop.call_soon_threadsafe(self._start_pull, sequence)

    def on_admitted(self, sequence: Sequence) -> None:
        """It has its pages, and is held."""
        if sequence.request.transfer.source:
            self._loop.call_soon_threadsafe(lambda: self._pulls[sequence][1].set() if sequence in self._pulls else None)
        else:  # or the end of its last page would carry off what another sequence had left there
            self._engine.write_pages(sequence.pages[-1:], b"")
            sequence.is_held = False

    def on_output(self, sequence: Sequence, output: pb.Output) -> None:
        if not sequence.request.transfer.source:
            if output.tokens or output.finish.reason:
                first = pb.Output(tokens=output.tokens, finish=output.finish if output.finish.reason else None)
                self._loop.call_soon_threadsafe(self._offer, sequence, first)
        elif output.finish.reason:
            self._loop.call_soon_threadsafe(lambda: sequence in self._pulls and self._pulls[sequence][0].cancel())

    async def export(self, requests: AsyncIterator[pb.ExportRequest]) -> AsyncGenerator[pb.ExportResponse, None]:
        """The Export call. Raises `InvalidRequest` or `TimeoutError`."""
        timeout_s, opening = self._settings.transfer_timeout, await anext(requests, pb.ExportRequest())
        if self._settings.role != "prefill" or opening.fingerprint != self._engine.info.fingerprint:
            raise InvalidRequest("It is not a prefill group with the same weights, dtype, kernels and shard count")
        if opening.is_computed and opening.key not in self._offers:
            raise InvalidRequest("The prefill group no longer has the prompt")
        offered, first = await self._take(opening.key)
        try:
            yield pb.ExportResponse(first=first)
            if (asked := await asyncio.wait_for(anext(requests, None), timeout_s)) and (sequence := offered()):
                for start in range(asked.first_page, pages_for(sequence.num_prompt), self._step):
                    yield pb.ExportResponse(
                        pages=await self._on_engine(partial(self._read, sequence, opening.fingerprint, start))
                    )
        finally:
            self._let_go(offered)

    async def _take(self, key: bytes) -> Offer:
        """An offer has one taker, and a taker that goes leaves nothing behind."""
        if key in self._offers:
            return self._offers.pop(key)
        if len(key) != KEY_BYTES or key in self._takers:
            raise InvalidRequest(f"must have {KEY_BYTES} bytes, and not be awaited by another call", "key")
        self._takers[key] = self._loop.create_future()
        try:
            return await asyncio.wait_for(self._takers[key], self._settings.transfer_timeout)
        finally:
            del self._takers[key]

    def _offer(self, sequence: Sequence, first: pb.Output) -> None:
        if sequence.is_offered:
            return
        sequence.is_offered = True
        key, offer = sequence.transfer_key, (weakref.ref(sequence), first)
        if (taker := self._takers.get(key)) and not taker.done():
            taker.set_result(offer)
        else:
            self._offers[key] = offer
            self._loop.call_later(
                self._settings.transfer_timeout, lambda: self._offers.get(key) is offer and self._offers.pop(key)
            )
            if len(self._offers) > MAX_OFFERS:
                del self._offers[next(iter(self._offers))]
        if not first.finish.reason:
            problem = f"No decode group took the prompt within {self._settings.transfer_timeout} s"
            self._loop.call_later(self._settings.transfer_timeout, self._let_go, weakref.ref(sequence), problem)

    def _let_go(self, offered: weakref.ref[Sequence], problem: str = "") -> None:
        reason = pb.FINISH_REASON_FAILED if problem else pb.FINISH_REASON_LENGTH
        if sequence := offered():
            self._engine.inbox.put(partial(self._engine.end, sequence, reason, problem))

    def _read(self, sequence: Sequence, fingerprint: str, start: int) -> bytes:
        if sequence.num_planned < sequence.num_prompt or fingerprint != self._engine.info.fingerprint:
            raise InvalidRequest("The prompt's pages have been given up")
        return self._engine.read_pages(sequence.pages[: pages_for(sequence.num_prompt)][start : start + self._step])

    def _start_pull(self, sequence: Sequence) -> None:
        task = self._loop.create_task(self._pull(sequence))
        self._pulls[sequence] = task, asyncio.Event()
        task.add_done_callback(lambda _: self._pulls.pop(sequence))

    async def _pull(self, sequence: Sequence) -> None:
        """If it fails once there is a first token, the sequence computes its prompt here."""
        source, ports, problem = sequence.request.transfer.source, self._ports, ""
        try:
            async with (
                asyncio.timeout(self._settings.transfer_timeout),
                open_channel(source, ports.grpc_tls_ca) as channel,
            ):
                await self._receive(
                    sequence, ShardStub(channel).Export(metadata=bearer(ports.admin_key or ports.api_key))
                )
        except TimeoutError:
            problem = f"it took over {self._settings.transfer_timeout} s"
        except grpc.aio.AioRpcError as error:
            problem = str(error.details())
        except (GenerationFailed, InvalidRequest, asyncio.InvalidStateError) as error:
            problem = str(error)
        if problem:
            problem = f"The transfer from {source} failed: {problem}"
            log.warning(problem)
        self._engine.inbox.put(partial(self._settle, sequence, problem))

    async def _receive(self, sequence: Sequence, call: Any) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):  # the call has failed, and reading says why
            opening = pb.ExportRequest(key=sequence.transfer_key, fingerprint=self._engine.info.fingerprint)
            opening.is_computed = bool(sequence.request.generated_ids)
            await call.write(opening)
        if await self._on_engine(partial(self._begin, sequence, _given(await call.read()).first)):
            await self._pulls[sequence][1].wait()
            epoch, start = await self._on_engine(lambda: (sequence.epoch, sequence.num_published))
            if opening.fingerprint != self._engine.info.fingerprint:  # a later update changes the epoch
                raise GenerationFailed("the weights here have been updated")
            await call.write(pb.ExportRequest(first_page=start))
            for page in range(start, pages_for(sequence.num_prompt), self._step):
                await self._on_engine(partial(self._write, sequence, epoch, page, _given(await call.read()).pages))

    def _begin(self, sequence: Sequence, first: pb.Output) -> bool:
        """Whether it goes on, and wants the pages."""
        if not sequence.num_generated:
            if not first.tokens and first.finish.reason != pb.FINISH_REASON_LENGTH:
                raise GenerationFailed(first.finish.message or "the prefill group's sequence has ended")
            if len(first.tokens) > 1 or any(token.id >= sequence.vocab_size for token in first.tokens):
                raise GenerationFailed("its first token is not valid")
            self._engine.hand_over(sequence, first)
        sequence.is_held, sequence.awaits_pages = False, True
        return self._engine.is_live(sequence)

    def _write(self, sequence: Sequence, epoch: int, start: int, data: bytes) -> None:
        pages = sequence.pages[: pages_for(sequence.num_prompt)][start : start + self._step]
        if sequence.epoch != epoch or not pages:
            raise GenerationFailed("its pages here were needed for another sequence")
        if not data:
            raise GenerationFailed("no pages came")
        self._engine.write_pages(pages, data)
        if start + self._step >= pages_for(sequence.num_prompt):
            sequence.num_planned = sequence.num_prompt

    def _settle(self, sequence: Sequence, problem: str) -> None:
        sequence.is_held = sequence.awaits_pages = False
        if not sequence.num_generated:
            self._engine.end(sequence, pb.FINISH_REASON_FAILED, problem)

    def _on_engine(self, work: Callable[[], Any]) -> Awaitable[Any]:
        return asyncio.wrap_future(self._engine.between_steps(work))


def _given(message: pb.ExportResponse | object) -> pb.ExportResponse:
    if not isinstance(message, pb.ExportResponse):
        raise GenerationFailed("the call has ended early")
    return message
