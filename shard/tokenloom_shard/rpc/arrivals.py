"""Holds the sequences that callers have sent, and gives them to the engine a slice at a time, between its steps."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.engine import Engine

SLICE_S = 0.05  # of CPU time between two steps. An ordinary batch needs far less, and so starts whole

Line = OrderedDict[str, OrderedDict[int, pb.Sequence]]  # by the stream's handle, and then by id


class Arrivals:
    """Routers' sequences go first, and streams take turns, so that one large call does not hold up the others.

    The gRPC thread calls the public methods. A sequence that they do not find here is the engine's by the time that
    the engine reads its inbox again.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._from_routers: Line = OrderedDict()
        self._direct: Line = OrderedDict()
        self._is_due = False  # whether `_admit` is in the engine's inbox, or is running

    def __len__(self) -> int:
        with self._lock:
            return sum(len(waiting) for line in (self._from_routers, self._direct) for waiting in line.values())

    def add(self, handle: str, is_direct: bool, sequences: Iterable[pb.Sequence]) -> None:
        by_id = {sequence.id: sequence for sequence in sequences}
        line = self._direct if is_direct else self._from_routers
        with self._lock:
            line.setdefault(handle, OrderedDict()).update(by_id)
            if not self._is_due:
                self._is_due = True
                self._engine.inbox.put(self._admit)

    def withdraw(self, handle: str, ids: Iterable[int]) -> list[int]:
        """Drop those of the sequences that still wait, and return their ids."""
        with self._lock:
            waiting = self._waiting(handle)
            return [id_ for id_ in ids if waiting.pop(id_, None) is not None]

    def allow(self, handle: str, allowances: Mapping[int, int]) -> None:
        """Raise the allowances of those of the sequences that still wait."""
        with self._lock:
            waiting = self._waiting(handle)
            for id_ in waiting.keys() & allowances.keys():
                sequence = waiting[id_]
                if sequence.HasField("allowance"):
                    sequence.allowance = max(sequence.allowance, allowances[id_])

    def naming(self, adapter: str) -> set[tuple[str, int]]:
        """The handle and id of each waiting sequence that names the adapter."""
        with self._lock:
            return {
                (handle, id_)
                for line in (self._from_routers, self._direct)
                for handle, waiting in line.items()
                for id_, sequence in waiting.items()
                if sequence.adapter == adapter
            }

    def _waiting(self, handle: str) -> dict[int, pb.Sequence]:
        return self._from_routers.get(handle) or self._direct.get(handle) or {}

    def _admit(self) -> None:
        """Runs on the engine's thread. What it puts in the inbox is read only after the next step."""
        deadline = time.thread_time() + SLICE_S
        while taken := self._take():
            handle, sequence = taken
            self._engine.add(handle, [sequence])
            if time.thread_time() >= deadline:
                self._engine.inbox.put(self._admit)
                return

    def _take(self) -> tuple[str, pb.Sequence] | None:
        with self._lock:
            while line := self._from_routers or self._direct:
                handle, waiting = line.popitem(last=False)
                if waiting:
                    _, sequence = waiting.popitem(last=False)
                    line[handle] = waiting
                    return handle, sequence
            self._is_due = False
            return None
