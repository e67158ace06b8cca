"""Callers' streams: what each may queue, and what becomes of those that nobody reads."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence, Sized
from functools import partial

from tokenloom_proto.errors import InvalidRequest, NotFound, Overloaded, TokenloomError, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.engine.outbox import Outputs
from tokenloom_shard.rpc.arrivals import Arrivals
from tokenloom_shard.rpc.caller_stream import CallerStream
from tokenloom_shard.settings import DIRECT_PRIORITIES, GrpcSettings

MAX_ENTRIES = 2**16  # of a list in one call, which is many times the sequences that a stream can have
MAX_UNREAD_BYTES = 2**30  # over all direct callers
STOPPING = "The shard is stopping"


class Streams:
    """Owns the open streams, and is the only way from a call to the engine's sequences. It lives on the gRPC thread.

    The engine knows a stream only by its handle, as the owner of some sequences. Closing a stream ends them all.
    Direct callers get the limits here that a router applies to its own clients.
    """

    def __init__(self, engine: Engine, settings: GrpcSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._arrivals = Arrivals(engine)
        self._open: dict[str, CallerStream] = {}  # by handle
        self._direct: set[CallerStream] = set()  # those of them that are direct callers'
        self.is_draining = False

    def load(self) -> pb.Load:
        num_arrivals = len(self._arrivals)
        load = self._engine.load()
        load.waiting_sequences += num_arrivals
        return load

    def limits(self, is_direct: bool) -> pb.Limits:
        """Give the limits that apply to this kind of caller."""
        settings = self._settings
        limits = pb.Limits()
        limits.CopyFrom(self._engine.info.limits)
        limits.max_input_tokens = limits.max_total_tokens
        if is_direct:
            limits.max_stream_sequences = min(limits.max_stream_sequences, settings.max_concurrent_requests)
            limits.max_top_logprobs = min(limits.max_top_logprobs, settings.max_top_n_tokens)
            if settings.max_input_tokens:
                limits.max_input_tokens = min(limits.max_total_tokens, settings.max_input_tokens)
        return limits

    def open(self, is_direct: bool, may_go_unread: bool = False) -> CallerStream:
        """`may_go_unread` is for a stream that is read only now and then, and whose allowances are therefore small."""
        if self.is_draining:
            raise Unavailable(STOPPING)
        limit = self._settings.max_concurrent_requests
        if is_direct and len(self._direct) >= limit:
            raise Overloaded(f"Direct callers may have {limit} streams open")
        stream = CallerStream(is_direct, may_go_unread)
        self._open[stream.handle] = stream
        if is_direct:
            self._direct.add(stream)
        return stream

    def find(self, handle: str) -> CallerStream:
        if handle not in self._open:
            raise NotFound("`handle` names no open stream")
        return self._open[handle]

    def close(self, stream: CallerStream, error: TokenloomError | None = None) -> None:
        if self._open.pop(stream.handle, None):
            self._direct.discard(stream)
            self._arrivals.withdraw(stream.handle, stream.unfinished)
            self._engine.inbox.put(partial(self._engine.release, stream.handle, set(stream.unfinished)))
            stream.fail(error or Unavailable("The stream is closed"))

    def deliver(self, outputs: Outputs) -> None:
        """Pass a step's outputs on to those of their streams that are still open."""
        for handle, messages in outputs.items():
            if stream := self._open.get(str(handle)):
                stream.put(messages)

    def check_room(self, stream: CallerStream, count: int) -> None:
        limit = self.limits(stream.is_direct).max_stream_sequences
        if len(stream.unfinished) + count > limit:
            raise Overloaded(f"A stream may have {limit} unfinished sequences")

    def prefill(self, stream: CallerStream, sequences: Sequence[pb.Sequence]) -> None:
        """Queue the sequences. If this raises, none is queued; otherwise each of them will get one final output."""
        self.find(stream.handle)  # it may have been closed while its caller was tokenizing
        self.check_room(stream, len(sequences))
        limits = self.limits(stream.is_direct)
        direct_room = self._settings.max_concurrent_requests - sum(len(other.unfinished) for other in self._direct)
        released_early = stream.register([sequence.id for sequence in sequences])

        accepted: list[pb.Sequence] = []
        ended = []
        for sequence in sequences:
            stream.trace(sequence)
            if sequence.id in released_early:
                ended.append(_released(sequence.id))
            elif not stream.is_direct:
                accepted.append(sequence)
            elif refusal := self._direct_refusal(sequence, limits, direct_room - len(accepted)):
                ended.append(pb.Output(id=sequence.id, finish=refusal))
            else:
                sequence.priority = _behind_routers(sequence.priority)
                accepted.append(sequence)
        if ended:
            stream.put(ended)
        self._arrivals.add(stream.handle, stream.is_direct, accepted)

    def release(self, stream: CallerStream, ids: Collection[int]) -> None:
        check_num_entries(ids, "ids")
        stream.note_early_releases(ids, limit=self._engine.info.limits.max_stream_sequences)
        live = stream.unfinished & set(ids)
        if withdrawn := self._arrivals.withdraw(stream.handle, live):
            stream.put([_released(id_) for id_ in withdrawn])
        self._engine.inbox.put(partial(self._engine.release, stream.handle, live))

    def allow(self, stream: CallerStream, allowances: Mapping[int, int]) -> None:
        check_num_entries(allowances, "allowances")
        live = {id_: value for id_, value in allowances.items() if id_ in stream.unfinished}
        self._arrivals.allow(stream.handle, live)
        self._engine.inbox.put(partial(self._engine.allow, stream.handle, live))

    async def await_arrivals(self, adapter: str) -> None:
        """Wait until the engine has the sequences that have named the adapter so far, with the weights they meant."""
        await asyncio.wrap_future(self._arrivals.when_passed(adapter))

    async def sweep(self) -> None:
        """Keep taking back what direct callers hold and do not use.

        It counts its own ticks and reads no clock, so that a machine which was paused does not find every stream idle.
        """
        while True:
            await asyncio.sleep(1)
            self._sweep_once()

    async def drain(self) -> None:
        """Refuse new streams, give the open ones --graceful-termination-timeout to finish, and then close them."""
        self.is_draining = True
        for stream in self._open.values():
            stream.put([])  # so that an idle one hears of it
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.graceful_termination_timeout):
                while busy := [stream for stream in self._open.values() if stream.unfinished]:
                    await busy[-1].wait_until_settled()
        for stream in list(self._open.values()):
            self.close(stream, Unavailable(STOPPING))

    def _sweep_once(self) -> None:
        """Close the streams that are not being read, and take the pages of those that are only paused."""
        unread_bytes = 0
        idle_handles = set()
        for stream in sorted(self._direct, key=lambda stream: stream.unread_bytes):  # the fullest are over the limit
            stream.count_quiet_second()
            unread_bytes += stream.unread_bytes
            is_quiet = stream.quiet_s > self._settings.grpc_idle_timeout
            if (is_quiet and stream.lacks_reader) or unread_bytes > MAX_UNREAD_BYTES:
                self.close(stream, Overloaded("The stream was closed, since its outputs were not being read"))
            elif is_quiet and stream.unfinished:
                idle_handles.add(stream.handle)
        if idle_handles:
            self._engine.inbox.put(partial(self._engine.preempt_paused, idle_handles))

    def _direct_refusal(self, sequence: pb.Sequence, limits: pb.Limits, room: int) -> pb.Finish | None:
        """Give the reason why a direct caller's sequence may not start, if there is one."""
        if self.is_draining:
            return pb.Finish(reason=pb.FINISH_REASON_UNAVAILABLE, message=STOPPING)
        if room <= 0:
            message = f"Direct callers may have {self._settings.max_concurrent_requests} unfinished sequences"
            return pb.Finish(reason=pb.FINISH_REASON_OVERLOADED, message=message)
        for field, count, limit in (
            ("prompt_ids", len(sequence.prompt_ids), limits.max_input_tokens),
            ("logprobs.top", sequence.logprobs.top, limits.max_top_logprobs),
        ):
            if count > limit:
                message = f"`{field}` may have {limit} tokens, got {count}"
                return pb.Finish(reason=pb.FINISH_REASON_INVALID, message=message)
        return None


def check_num_entries(entries: Sized, field: str) -> None:
    if len(entries) > MAX_ENTRIES:
        raise InvalidRequest(f"may have {MAX_ENTRIES} entries, got {len(entries)}", field)


def _released(id_: int) -> pb.Output:
    return pb.Output(id=id_, finish=pb.Finish(reason=pb.FINISH_REASON_RELEASED))


def _behind_routers(priority: int) -> int:
    """Map a direct caller's priority to one below any router's, so that a router's sequences get all they can use."""
    half = len(DIRECT_PRIORITIES) // 2
    clamped = max(-half, min(priority, half))
    return DIRECT_PRIORITIES[half + clamped]
