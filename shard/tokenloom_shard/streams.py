"""What the gRPC service remembers about one caller's stream."""

import asyncio
import bisect

from tokenloom_proto.v1 import shard_pb2 as pb

MAX_ID_RANGES = 100_000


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
    def __init__(self) -> None:
        self.messages: asyncio.Queue[list[pb.Output]] = asyncio.Queue()
        self.seen = IdSet()
        self.released_early: set[int] = set()  # before their Prefill came
        self.unfinished: set[int] = set()  # until their final output is written, so a stalled reader hits the limit

    async def read(self) -> list[pb.Output]:
        outputs = await self.messages.get()
        self.unfinished.difference_update(output.id for output in outputs if output.HasField("finish"))
        return outputs
