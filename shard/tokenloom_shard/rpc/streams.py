"""Callers' streams: what each may queue, and what becomes of those that nobody reads."""

import asyncio
import bisect
import secrets
from collections.abc import Collection, Mapping, Sequence, Sized
from functools import partial

from tokenloom_proto import tracing
from tokenloom_proto.errors import InvalidRequest, NotFound, Overloaded, TokenloomError, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.engine import Engine, Outputs
from tokenloom_shard.rpc.arrivals import Arrivals
from tokenloom_shard.rpc.spans import SequenceSpan
from tokenloom_shard.settings import DIRECT_PRIORITIES, GrpcSettings

MAX_ID_RANGES = 100_000
MAX_ENTRIES = 2**16  # of a list in one call, which is many times the sequences that a stream can have
MAX_UNREAD_BYTES = 2**30  # over all direct callers
STOPPING = "The shard is stopping"


class IdSet:
    """Ids as ranges, so that a stream which counts upwards costs nothing however long it lives."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # start, end, start, end...

    @property
    def num_ranges(self) -> int:
        return len(self._edges) // 2

    def __contains__(self, id_: int) -> bool:
        return bisect.bisect_right(self._edges, id_) % 2 == 1

    def add(self, id_: int) -> None:
        if id_ in self:
            return
        for edge in (id_, id_ + 1):  # an edge that meets another cancels it
            at = bisect.bisect_left(self._edges, edge)
            if self._edges[at : at + 1] == [edge]:
                del self._edges[at]
            else:
                self._edges.insert(at, edge)


class Stream:
    def __init__(self, is_direct: bool) -> None:
        self.handle = secrets.token_urlsafe(24)
        self.is_direct = is_direct  # not a router's
        self.seen = IdSet()
        self.released_early: set[int] = set()  # before their Prefill came
        self.unfinished: set[int] = set()  # until their final output is written, so a stalled reader hits the limit
        self.unread_bytes = 0  # if direct
        self.is_awaited = False
        self.may_go_unread = False  # its allowances are small, and no call holds it open
        self.quiet_s = 0  # since `read` was last entered or left
        self._spans: dict[int, SequenceSpan] = {}
        self._messages: asyncio.Queue[tuple[list[pb.Output], int] | TokenloomError] = asyncio.Queue()

    def trace(self, sequence: pb.Sequence) -> None:
        """A router decides which of its sequences are traced. The engine does not hear of it."""
        if tracing.is_on():
            parent = tracing.read_trace(sequence.trace)
            if "traceparent" not in parent:
                parent = tracing.current_carrier() | parent
            if self.is_direct or "traceparent" in parent:
                self._spans[sequence.id] = SequenceSpan(sequence, parent)
        sequence.ClearField("trace")

    def put(self, outputs: list[pb.Output]) -> None:
        for output in outputs if self._spans else ():
            if span := self._spans.get(output.id):
                span.add(output)
                if output.finish.reason:
                    self._spans.pop(output.id).finish(output.finish.reason)
        size = sum(output.ByteSize() for output in outputs) if self.is_direct else 0
        self.unread_bytes += size
        self._messages.put_nowait((outputs, size))

    def fail(self, error: TokenloomError) -> None:
        while self._spans:
            self._spans.popitem()[1].finish(pb.FINISH_REASON_RELEASED)
        while not self._messages.empty():
            self._messages.get_nowait()
        self._messages.put_nowait(error)

    async def read(self) -> list[pb.Output]:
        self.is_awaited, self.quiet_s = True, 0
        message = await self._messages.get()
        self.is_awaited, self.quiet_s = False, 0
        if isinstance(message, TokenloomError):
            raise message
        outputs, size = message
        self.unread_bytes -= size
        self.unfinished.difference_update(output.id for output in outputs if output.HasField("finish"))
        return outputs


class Streams:
    """The only way to the engine's sequences. It lives on the gRPC thread."""

    def __init__(self, engine: Engine, settings: GrpcSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._arrivals = Arrivals(engine)
        self._open: dict[str, Stream] = {}
        self._direct: set[Stream] = set()
        self.is_draining = False

    def load(self) -> pb.Load:
        num_arrivals = len(self._arrivals)
        load = self._engine.load()
        load.waiting_sequences += num_arrivals
        return load

    def limits(self, is_direct: bool) -> pb.Limits:
        limits, settings = pb.Limits(), self._settings
        limits.CopyFrom(self._engine.info.limits)
        limits.max_input_tokens = limits.max_total_tokens
        if is_direct:
            limits.max_stream_sequences = min(limits.max_stream_sequences, settings.max_concurrent_requests)
            limits.max_top_logprobs = min(limits.max_top_logprobs, settings.max_top_n_tokens)
            limits.max_input_tokens = min(limits.max_total_tokens, settings.max_input_tokens or 2**32)
        return limits

    def open(self, is_direct: bool) -> Stream:
        if self.is_draining:
            raise Unavailable(STOPPING)
        if is_direct and len(self._direct) >= (limit := self._settings.max_concurrent_requests):
            raise Overloaded(f"Direct callers may have {limit} streams open")
        stream = Stream(is_direct)
        self._open[stream.handle] = stream
        if is_direct:
            self._direct.add(stream)
        return stream

    def find(self, handle: str) -> Stream:
        if handle not in self._open:
            raise NotFound("`handle` names no open stream")
        return self._open[handle]

    def close(self, stream: Stream, error: TokenloomError | None = None) -> None:
        if self._open.pop(stream.handle, None):
            self._direct.discard(stream)
            self._arrivals.withdraw(stream.handle, stream.unfinished)
            self._engine.inbox.put(partial(self._engine.release, stream.handle, set(stream.unfinished)))
            stream.fail(error or Unavailable("The stream is closed"))

    def deliver(self, outputs: Outputs) -> None:
        for handle, messages in outputs.items():
            if stream := self._open.get(str(handle)):
                stream.put(messages)

    def check_room(self, stream: Stream, count: int) -> None:
        limit = self.limits(stream.is_direct).max_stream_sequences
        if len(stream.unfinished) + count > limit:
            raise Overloaded(f"A stream may have {limit} unfinished sequences")

    def prefill(self, stream: Stream, sequences: Sequence[pb.Sequence]) -> None:
        limits = self.limits(self.find(stream.handle).is_direct)
        self.check_room(stream, len(sequences))
        ids = [sequence.id for sequence in sequences]
        if stream.seen.num_ranges > MAX_ID_RANGES:
            raise Overloaded("The stream's ids are too scattered: count upwards")
        if len(set(ids)) < len(ids) or any(id_ in stream.seen for id_ in ids):
            raise InvalidRequest("must not repeat within a stream", "id")

        room = self._settings.max_concurrent_requests - sum(len(other.unfinished) for other in self._direct)
        accepted: list[pb.Sequence] = []
        ended = []
        for sequence in sequences:
            stream.seen.add(sequence.id)
            stream.trace(sequence)
            if sequence.id in stream.released_early:
                ended.append(_released(sequence.id))
            elif stream.is_direct and (refusal := self._refusal(sequence, limits, room - len(accepted))):
                ended.append(pb.Output(id=sequence.id, finish=refusal))
            else:
                accepted.append(_behind_routers(sequence) if stream.is_direct else sequence)
        stream.unfinished.update(ids)
        stream.released_early.difference_update(ids)
        if ended:
            stream.put(ended)
        self._arrivals.add(stream.handle, stream.is_direct, accepted)

    def release(self, stream: Stream, ids: Collection[int]) -> None:
        check_num_entries(ids, "ids")
        early, limit = {id_ for id_ in ids if id_ not in stream.seen}, self._engine.info.limits.max_stream_sequences
        if len(stream.released_early | early) > limit:
            raise Overloaded(f"At most {limit} releases may await their Prefill")
        stream.released_early |= early
        live = stream.unfinished & set(ids)
        if withdrawn := self._arrivals.withdraw(stream.handle, live):
            stream.put([_released(id_) for id_ in withdrawn])
        self._engine.inbox.put(partial(self._engine.release, stream.handle, live))

    def allow(self, stream: Stream, allowances: Mapping[int, int]) -> None:
        check_num_entries(allowances, "allowances")
        live = {id_: value for id_, value in allowances.items() if id_ in stream.unfinished}
        self._arrivals.allow(stream.handle, live)
        self._engine.inbox.put(partial(self._engine.allow, stream.handle, live))

    async def await_arrivals(self, adapter: str) -> None:
        """Wait until the engine has the sequences that have named the adapter so far, with the weights they meant."""
        earlier = self._arrivals.naming(adapter)
        while earlier:
            await asyncio.sleep(0.05)
            earlier &= self._arrivals.naming(adapter)

    async def sweep(self) -> None:
        """Takes back what direct callers hold and do not use. Counts ticks, to spare a paused machine."""
        timeout_s = self._settings.grpc_idle_timeout
        while True:
            await asyncio.sleep(1)
            unread_bytes, idle = 0, set()
            for stream in sorted(self._direct, key=lambda stream: stream.unread_bytes):
                stream.quiet_s += 1
                unread_bytes += stream.unread_bytes
                is_stalled = stream.quiet_s > timeout_s and not stream.is_awaited and not stream.may_go_unread
                if is_stalled or unread_bytes > MAX_UNREAD_BYTES:
                    self.close(stream, Overloaded("The stream was closed, since its outputs were not being read"))
                elif stream.quiet_s > timeout_s and stream.unfinished:
                    idle.add(stream.handle)
            if idle:
                self._engine.inbox.put(partial(self._engine.planner.preempt_paused, idle))

    async def drain(self) -> None:
        self.is_draining = True
        for stream in self._open.values():
            stream.put([])  # so that an idle one hears of it
        for _ in range(20 * self._settings.graceful_termination_timeout):
            if not any(stream.unfinished for stream in self._open.values()):
                break
            await asyncio.sleep(0.05)
        for stream in list(self._open.values()):
            self.close(stream, Unavailable(STOPPING))

    def _refusal(self, sequence: pb.Sequence, limits: pb.Limits, room: int) -> pb.Finish | None:
        """By the limits that a router applies to its own clients."""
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


def _behind_routers(sequence: pb.Sequence) -> pb.Sequence:
    """Moves its priority to the bottom of the range. The planner then gives a router's sequences all they can use."""
    half = len(DIRECT_PRIORITIES) // 2
    sequence.priority = DIRECT_PRIORITIES[half + max(-half, min(sequence.priority, half))]
    return sequence
