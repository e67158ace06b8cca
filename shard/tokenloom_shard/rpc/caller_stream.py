"""The shard's end of one stream."""

import asyncio
import secrets
from collections.abc import Collection, Iterable, Mapping

from tokenloom_proto import tracing
from tokenloom_proto.errors import InvalidRequest, Overloaded, TokenloomError, Unavailable
from tokenloom_proto.holdings import Holdings
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.callers import Caller
from tokenloom_shard.rpc.direct_request import DirectRequest
from tokenloom_shard.rpc.id_set import IdSet
from tokenloom_shard.rpc.spans import SequenceSpan

MAX_ID_RANGES = 100_000


class CallerStream:
    """Owns the ids of one caller's sequences, and the outputs that the caller has yet to read.

    An id is unfinished from its Prefill until its final output is read, and not only until that is computed, so a
    caller that stops reading soon meets the limit on unfinished sequences. Only the gRPC thread touches a stream.
    """

    def __init__(self, caller: Caller, places: Holdings, may_go_unread: bool) -> None:
        """Each unfinished sequence of a direct caller holds one of the `places`."""
        self.handle = secrets.token_urlsafe(24)
        self.caller = caller
        self.is_direct = caller.is_direct
        self.unfinished: set[int] = set()
        self.unread_bytes = 0  # counted only for a direct caller
        self.quiet_s = 0  # since `read` was last entered or left
        self._places = places
        self._may_go_unread = may_go_unread
        self._is_being_read = False
        self._seen = IdSet()
        self._released_early: set[int] = set()  # before their Prefill came
        self._spans: dict[int, SequenceSpan] = {}
        self._requests: dict[int, DirectRequest] = {}  # by the ids of a direct caller's sequences that still run
        self._messages: asyncio.Queue[tuple[list[pb.Output], int] | TokenloomError] = asyncio.Queue()
        self._settled = asyncio.Event()

    @property
    def lacks_reader(self) -> bool:
        """Whether a call should be waiting in `read`, and none is, as when the caller's writes are blocked."""
        return not self._is_being_read and not self._may_go_unread

    def check_ids(self, ids: list[int]) -> set[int]:
        """Refuse the ids of a Prefill unless they are new. Give those that were released before it."""
        if self._seen.num_ranges > MAX_ID_RANGES:
            raise Overloaded("The stream's ids are too scattered: count upwards")
        if len(set(ids)) < len(ids) or any(id_ in self._seen for id_ in ids):
            raise InvalidRequest("must not repeat within a stream", "id")
        return self._released_early.intersection(ids)

    def register(self, ids: list[int], request: DirectRequest | None) -> None:
        """Count ids that have passed `check_ids` as unfinished."""
        for id_ in ids:
            self._seen.add(id_)
        self.unfinished.update(ids)
        self._released_early.difference_update(ids)
        if request:
            self._places.add(self.caller.path, len(ids))
            self._requests |= dict.fromkeys(ids, request)

    def grant(self, allowances: Mapping[int, int]) -> dict[int, int]:
        """Give those of the caller's allowances that are for live sequences, as far as its key's limit lets them go."""
        if not self.is_direct:
            return {id_: asked for id_, asked in allowances.items() if id_ in self.unfinished}
        requests = self._requests
        return {id_: requests[id_].allowance(id_, asked) for id_, asked in allowances.items() if id_ in requests}

    def note_releases(self, ids: Iterable[int]) -> None:
        """End these sequences' part in their requests at once, so that the key may open another."""
        for id_ in ids:
            if request := self._requests.pop(id_, None):
                request.finish(id_)

    def note_early_releases(self, ids: Collection[int], limit: int) -> None:
        """Remember those of the ids whose Prefill has yet to come, since calls may overtake each other."""
        early = self._released_early | {id_ for id_ in ids if id_ not in self._seen}
        if len(early) > limit:
            raise Overloaded(f"At most {limit} releases may await their Prefill")
        self._released_early = early

    def trace(self, sequence: pb.Sequence) -> None:
        """Start the sequence's span, and clear its `trace`. A router decides which of its sequences are traced."""
        if tracing.is_on():
            parent = tracing.read_trace(sequence.trace)
            if "traceparent" not in parent:
                parent = tracing.current_carrier() | parent
            if self.is_direct or "traceparent" in parent:
                self._spans[sequence.id] = SequenceSpan(sequence, parent)
        sequence.ClearField("trace")

    def put(self, outputs: list[pb.Output]) -> None:
        if self._spans:
            self._add_to_spans(outputs)
        if self._requests:
            self._add_to_requests(outputs)
        size = sum(output.ByteSize() for output in outputs) if self.is_direct else 0
        self.unread_bytes += size
        self._messages.put_nowait((outputs, size))

    def close(self, error: TokenloomError | None) -> None:
        """Drop what is unread, and have `read` raise the error. Without one, the caller has left."""
        for request in dict.fromkeys(self._requests.values()):
            request.cut_short(error)
        self._requests.clear()
        self._forget(list(self.unfinished))
        while self._spans:
            _, span = self._spans.popitem()
            span.finish(pb.FINISH_REASON_RELEASED)
        while not self._messages.empty():
            self._messages.get_nowait()
        self._messages.put_nowait(error or Unavailable("The stream is closed"))
        self._settled.set()

    async def read(self) -> list[pb.Output]:
        """Wait for the next outputs, which are usually those of one step."""
        self._is_being_read = True
        self.quiet_s = 0
        message = await self._messages.get()
        self._is_being_read = False
        self.quiet_s = 0
        if isinstance(message, TokenloomError):
            raise message
        outputs, size = message
        self.unread_bytes -= size
        self._forget([output.id for output in outputs if output.HasField("finish")])
        if not self.unfinished:
            self._settled.set()
        return outputs

    async def wait_until_settled(self) -> None:
        """Wait until the stream next reads its last unfinished sequence to the end, or fails."""
        self._settled.clear()
        await self._settled.wait()

    def count_quiet_second(self) -> None:
        self.quiet_s += 1

    def _forget(self, ids: list[int]) -> None:
        num_before = len(self.unfinished)
        self.unfinished.difference_update(ids)
        if self.is_direct:
            self._places.remove(self.caller.path, num_before - len(self.unfinished))

    def _add_to_requests(self, outputs: list[pb.Output]) -> None:
        for output in outputs:
            if request := self._requests.get(output.id):
                if output.HasField("finish"):
                    del self._requests[output.id]
                request.add(output)

    def _add_to_spans(self, outputs: list[pb.Output]) -> None:
        for output in outputs:
            if span := self._spans.get(output.id):
                span.add(output)
                if output.finish.reason:
                    self._spans.pop(output.id).finish(output.finish.reason)
