"""Callers' streams: what each may queue, and what becomes of those that nobody reads."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Sized
from functools import partial

from tokenloom_proto.errors import (
    Forbidden,
    InvalidRequest,
    NotFound,
    Overloaded,
    TokenloomError,
    Unauthorized,
    Unavailable,
)
from tokenloom_proto.holdings import Holdings
from tokenloom_proto.key_limits import Limiter
from tokenloom_proto.keys import KeyRing
from tokenloom_proto.rules import MAX_SALT_BYTES
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.engine.outbox import Outputs
from tokenloom_shard.rpc.arrivals import Arrivals
from tokenloom_shard.rpc.caller_stream import CallerStream
from tokenloom_shard.rpc.callers import Call, Caller, current_call
from tokenloom_shard.rpc.direct_request import DirectRequest
from tokenloom_shard.rpc.usage import Usage
from tokenloom_shard.settings import GrpcSettings

MAX_ENTRIES = 2**16  # of a list in one call, which is many times the sequences that a stream can have
MAX_UNREAD_BYTES = 2**30  # over all direct callers
FIRST_REQUEST_NUMBER = 2**63  # of those that are given here, apart from the ones that callers count up
NO_STREAM = "`handle` names no open stream"
STOPPING = "The shard is stopping"


class Streams:
    """Owns the open streams, and is the only way from a call to the engine's sequences. It lives on the gRPC thread.

    The engine knows a stream only by its handle, as the owner of some sequences. Closing a stream ends them all.
    Direct callers get the limits here that a router applies to its own clients, and share them by the same rule.
    """

    def __init__(self, engine: Engine, settings: GrpcSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._arrivals = Arrivals(engine)
        self._open: dict[str, CallerStream] = {}  # by handle
        self._direct: set[CallerStream] = set()  # those of them that are direct callers'
        self._stream_places = Holdings()
        self._sequence_places = Holdings()
        self._limiter = Limiter()
        self._request_numbers = itertools.count(FIRST_REQUEST_NUMBER)
        self.usage = Usage(engine.info.model_id, settings.log_requests)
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

    def open(self, caller: Caller, may_go_unread: bool = False) -> CallerStream:
        """`may_go_unread` is for a stream that is read only now and then, and whose allowances are therefore small."""
        if self.is_draining:
            raise Unavailable(STOPPING)
        limit = self._settings.max_concurrent_requests
        if caller.is_direct and not self._stream_places.allows(caller.path, limit):
            raise Overloaded(f"Direct callers may have {limit} streams open, and this one has its share of them")
        stream = CallerStream(caller, self._sequence_places, may_go_unread)
        self._open[stream.handle] = stream
        if caller.is_direct:
            self._direct.add(stream)
            self._stream_places.add(caller.path)
        return stream

    def find(self, handle: str, caller: Caller) -> CallerStream:
        """Give a stream that the caller may touch. It stays in the share of the connection that has opened it."""
        if handle not in self._open:
            raise NotFound(NO_STREAM)
        stream = self._open[handle]
        if caller.is_direct:
            if not stream.is_direct:
                raise Forbidden("`handle` names a router's stream")
            if caller.key.name != stream.caller.key.name:
                raise Forbidden("`handle` names another key's stream")
            stream.caller = dataclasses.replace(stream.caller, key=caller.key)  # its fields may have changed
        return stream

    def close(self, stream: CallerStream, error: TokenloomError | None = None) -> None:
        if self._open.pop(stream.handle, None):
            if stream.is_direct:
                self._direct.remove(stream)
                self._stream_places.remove(stream.caller.path)
            self._arrivals.withdraw(stream.handle, stream.unfinished)
            self._engine.inbox.put(partial(self._engine.release, stream.handle, set(stream.unfinished)))
            stream.close(error)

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
        if stream.handle not in self._open:  # it may have been closed while its caller was tokenizing
            raise NotFound(NO_STREAM)
        self.check_room(stream, len(sequences))
        ids = [sequence.id for sequence in sequences]
        ended = {id_: _released(id_) for id_ in stream.check_ids(ids)}
        accepted = [sequence for sequence in sequences if sequence.id not in ended]
        request = None
        if stream.is_direct and sequences:
            ended |= self._refusals(stream.caller, accepted)
            accepted = [sequence for sequence in accepted if sequence.id not in ended]
            request = self._open_request(stream, ids, accepted)

        stream.register(ids, request)
        for sequence in sequences:
            stream.trace(sequence)
        if ended:
            stream.put([ended[id_] for id_ in ids if id_ in ended])
        self._arrivals.add(stream.handle, stream.caller.path, accepted)

    def release(self, stream: CallerStream, ids: Collection[int]) -> None:
        check_num_entries(ids, "ids")
        stream.note_early_releases(ids, limit=self._engine.info.limits.max_stream_sequences)
        live = stream.unfinished & set(ids)
        stream.note_releases(live)
        if withdrawn := self._arrivals.withdraw(stream.handle, live):
            stream.put([_released(id_) for id_ in withdrawn])
        self._engine.inbox.put(partial(self._engine.release, stream.handle, live))

    def allow(self, stream: CallerStream, allowances: Mapping[int, int]) -> None:
        check_num_entries(allowances, "allowances")
        self._raise_allowances(stream.handle, stream.grant(allowances))

    async def await_arrivals(self, adapter: str) -> None:
        """Wait until the engine has the sequences that have named the adapter so far, with the weights they meant."""
        await asyncio.wrap_future(self._arrivals.when_passed(adapter))

    async def sweep(self, ring: KeyRing) -> None:
        """Keep taking back what direct callers hold and do not use, and the streams of keys that are gone.

        It counts its own ticks and reads no clock, so that a machine which was paused does not find every stream idle.
        """
        while True:
            await asyncio.sleep(1)
            if self._settings.api_keys_file:
                self._follow_keys(ring)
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

    def _raise_allowances(self, handle: str, allowances: Mapping[int, int]) -> None:
        self._arrivals.allow(handle, allowances)
        self._engine.inbox.put(partial(self._engine.allow, handle, allowances))

    def _follow_keys(self, ring: KeyRing) -> None:
        """Hold running requests to their keys' present limits, and close the streams of names that are gone."""
        for stream in list(self._direct):
            if key := ring.find_name(stream.caller.key.name):
                self._limiter.account(key)
            else:
                self.close(stream, Unauthorized("The stream was closed, since its API key is no longer valid"))

    def _sweep_once(self) -> None:
        """Close the streams that are not being read, and take the pages of those that are only paused."""
        unread_by_owner = Counter[str]()
        for stream in self._direct:
            unread_by_owner[stream.caller.owner] += stream.unread_bytes

        def fullness(stream: CallerStream) -> tuple[int, int]:
            return unread_by_owner[stream.caller.owner], stream.unread_bytes

        unread_bytes = 0
        idle_handles = set()
        for stream in sorted(self._direct, key=fullness):  # the fullest are over the limit
            stream.count_quiet_second()
            unread_bytes += stream.unread_bytes
            is_quiet = stream.quiet_s > self._settings.grpc_idle_timeout
            if (is_quiet and stream.lacks_reader) or unread_bytes > MAX_UNREAD_BYTES:
                self.close(stream, Overloaded("The stream was closed, since its outputs were not being read"))
            elif is_quiet and stream.unfinished:
                idle_handles.add(stream.handle)
        if idle_handles:
            self._engine.inbox.put(partial(self._engine.preempt_paused, idle_handles))

    def _open_request(self, stream: CallerStream, ids: list[int], accepted: list[pb.Sequence]) -> DirectRequest:
        """Make one request of a direct caller's sequences, if its key's limits allow that."""
        caller = stream.caller
        request = DirectRequest(current_call.get() or Call(), self._limiter.account(caller.key), self.usage, ids)
        request.admit(accepted, self._engine.info.limits, partial(self._raise_allowances, stream.handle))
        number = next(self._request_numbers)
        for sequence in accepted:
            caller.claim(sequence, number)
        return request

    def _refusals(self, caller: Caller, sequences: list[pb.Sequence]) -> dict[int, pb.Output]:
        """Give the final outputs, by id, of those of a direct caller's sequences that may not start."""
        limits = self.limits(is_direct=True)
        refusals = {}
        for sequence in sequences:
            if refusal := self._refusal(caller, sequence, limits):
                refusals[sequence.id] = pb.Output(id=sequence.id, finish=refusal)
            else:
                self._sequence_places.add(caller.path)  # only so that it counts against the next one
        self._sequence_places.remove(caller.path, len(sequences) - len(refusals))
        return refusals

    def _refusal(self, caller: Caller, sequence: pb.Sequence, limits: pb.Limits) -> pb.Finish | None:
        if self.is_draining:
            return pb.Finish(reason=pb.FINISH_REASON_UNAVAILABLE, message=STOPPING)
        most = self._settings.max_concurrent_requests
        if not self._sequence_places.allows(caller.path, most):
            message = f"Direct callers may have {most} unfinished sequences, and this one has its share of them"
            return pb.Finish(reason=pb.FINISH_REASON_OVERLOADED, message=message)
        if len(sequence.cache_salt) > MAX_SALT_BYTES:  # the engine sees only a digest of a key's salt
            message = f"`cache_salt` must have at most {MAX_SALT_BYTES} bytes"
            return pb.Finish(reason=pb.FINISH_REASON_INVALID, message=message)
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
