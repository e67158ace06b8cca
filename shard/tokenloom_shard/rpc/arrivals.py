"""Holds the sequences that callers have sent, and gives them to the engine a slice at a time, between its steps."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from tokenloom_proto.rotation import Path, Rotation
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.engine import Engine

SLICE_S = 0.05  # of CPU time between two steps. An ordinary batch needs far less, and so starts whole


@dataclass(frozen=True)
class _Backlog:
    """One stream's waiting sequences."""

    handle: str
    caller: Path
    sequences: OrderedDict[int, pb.Sequence]  # by id


@dataclass(frozen=True)
class _Watch:
    """Some waiting sequences, and a future that is done once none of them waits any more."""

    waiting: set[tuple[str, int]]  # their handles and ids
    passed: Future[None]


class Arrivals:
    """Owns the sequences that have been accepted from callers, until the engine's thread takes them.

    Callers alternate, and so do each one's streams, so that neither a large call nor many calls hold up the others.
    The gRPC thread calls the public methods. A sequence that they do not find here is the engine's by the time that
    the engine reads its inbox again.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._backlogs: dict[str, _Backlog] = {}  # by handle
        self._turns = Rotation[_Backlog]()  # has each of them once
        self._watches: list[_Watch] = []
        self._is_due = False  # whether `_admit` is in the engine's inbox, or is running

    def __len__(self) -> int:
        with self._lock:
            return sum(len(backlog.sequences) for backlog in self._backlogs.values())

    def add(self, handle: str, caller: Path, sequences: Iterable[pb.Sequence]) -> None:
        by_id = {sequence.id: sequence for sequence in sequences}
        with self._lock:
            if handle not in self._backlogs:
                self._backlogs[handle] = _Backlog(handle, caller, OrderedDict())
                self._turns.add(caller, self._backlogs[handle])
            self._backlogs[handle].sequences.update(by_id)
            if not self._is_due:
                self._is_due = True
                self._engine.inbox.put(self._admit)

    def withdraw(self, handle: str, ids: Iterable[int]) -> list[int]:
        """Drop those of the sequences that still wait, and return their ids."""
        with self._lock:
            waiting = self._waiting(handle)
            withdrawn = [id_ for id_ in ids if waiting.pop(id_, None) is not None]
            self._tell_watches(handle, withdrawn)
            return withdrawn

    def allow(self, handle: str, allowances: Mapping[int, int]) -> None:
        """Raise the allowances of those of the sequences that still wait."""
        with self._lock:
            waiting = self._waiting(handle)
            for id_ in waiting.keys() & allowances.keys():
                sequence = waiting[id_]
                if sequence.HasField("allowance"):
                    sequence.allowance = max(sequence.allowance, allowances[id_])

    def when_passed(self, adapter: str) -> Future[None]:
        """Give a future that is done once all that wait now, and name the adapter, are taken or withdrawn."""
        passed: Future[None] = Future()
        passed.set_running_or_notify_cancel()  # so that it cannot be cancelled while the engine's thread completes it
        with self._lock:
            waiting = {
                (handle, id_)
                for handle, backlog in self._backlogs.items()
                for id_, sequence in backlog.sequences.items()
                if sequence.adapter == adapter
            }
            if waiting:
                self._watches.append(_Watch(waiting, passed))
            else:
                passed.set_result(None)
        return passed

    def _tell_watches(self, handle: str, ids: list[int]) -> None:
        """Note that these sequences no longer wait. The caller holds the lock."""
        for watch in list(self._watches):
            watch.waiting.difference_update((handle, id_) for id_ in ids)
            if not watch.waiting:
                self._watches.remove(watch)
                watch.passed.set_result(None)

    def _waiting(self, handle: str) -> dict[int, pb.Sequence]:
        backlog = self._backlogs.get(handle)
        return backlog.sequences if backlog else {}

    def _admit(self) -> None:
        """Give the engine one slice, on its thread. What this puts in the inbox is read only after the next step."""
        deadline = time.thread_time() + SLICE_S
        while taken := self._take():
            handle, sequence = taken
            self._engine.add(handle, [sequence])
            if time.thread_time() >= deadline:
                self._engine.inbox.put(self._admit)
                return

    def _take(self) -> tuple[str, pb.Sequence] | None:
        """Take the first sequence of the stream whose turn it is."""
        with self._lock:
            while backlog := self._turns.take():
                if backlog.sequences:
                    id_, sequence = backlog.sequences.popitem(last=False)
                    self._turns.add(backlog.caller, backlog)
                    self._tell_watches(backlog.handle, [id_])
                    return backlog.handle, sequence
                del self._backlogs[backlog.handle]
            self._is_due = False
            return None
