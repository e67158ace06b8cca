"""The prefix cache on disk, as the engine sees it. `disk_writes.py` and `disk_reads.py` are its two halves.

Like a transfer, it moves the frames that the cache manager names, of all ranks, through rank 0. So only rank 0's host
needs the folder, and every kind of layer is covered.
"""

import logging
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.disk.page_store import PageStore, Revoked
from tokenloom_shard.disk.worker import DiskWorker, Post
from tokenloom_shard.engine.commands import RankCommands
from tokenloom_shard.engine.disk_pace import Pace
from tokenloom_shard.engine.disk_reads import DiskReads
from tokenloom_shard.engine.disk_writes import DiskWrites
from tokenloom_shard.engine.outbox import Outbox
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.scheduler.step_budget import Plan

log = logging.getLogger(__name__)


class DiskCache:
    """Follows each sequence for both halves. Only `load` may be called from another thread than the engine's."""

    def __init__(
        self, store: PageStore, device: str, planner: Planner, commands: RankCommands, outbox: Outbox, post: Post
    ) -> None:
        self.store = store
        self._fingerprints = {store.fingerprint}  # of all the weights whose pages it has saved
        self._has_revoked = False
        self._planner = planner
        self._outbox = outbox
        self._pace = Pace(device)
        self._last_commit_at = 0.0
        writer = DiskWorker("prefix writer", post)
        self.writes = DiskWrites(store, planner.cache.named, commands, writer, self._on_revoked)
        reader = DiskWorker("prefix reader", post)
        self.reads = DiskReads(store, planner, commands, reader, self._pace, self.writes.remove, self._on_revoked)

    def follow(self, sequence: Sequence) -> None:
        """Save a new sequence's pages as they are computed."""
        self.writes.follow(sequence)
        self._outbox.at_finish(sequence, partial(self.reads.on_finished, sequence))
        self._outbox.at_finish(sequence, partial(self.writes.on_finished, sequence))

    def on_committed(self, plan: Plan, launched_at: float) -> None:
        now = time.monotonic()
        began_at = max(launched_at, self._last_commit_at)  # a GPU starts on a step once the one before has ended
        self._last_commit_at = now
        self._pace.note_step(sum([chunk.num_tokens for chunk in plan.values()]), now - began_at)
        self.writes.on_committed(plan)

    def flush(self) -> Future[None]:
        """Remove the model's entries. Nothing is read until they are gone, which the future tells."""
        removed = self.writes.remove_all(self.store.remove_all)
        self.reads.pause_until(removed)
        return removed

    def revoke(self) -> Future[None]:
        """Take back all that this replica may have saved, since it is wrong. It then reads and saves nothing more."""
        self._has_revoked = True
        stores = [self.store.for_weights(fingerprint) for fingerprint in self._fingerprints]

        def revoke_each() -> None:
            for store in stores:
                store.revoke()

        return self.writes.remove_all(revoke_each)

    def use_weights(self, fingerprint: str) -> None:
        """Turn to the entries of other weights. Those of the old ones stay until they are evicted."""
        if not self._has_revoked:
            self._fingerprints.add(fingerprint)
            self._use(self.store.for_weights(fingerprint))

    def load(self) -> pb.Load:
        return pb.Load(
            disk_hit_tokens=self.reads.num_hit_tokens,
            disk_written_bytes=self.writes.written_bytes,
            disk_damaged_entries=self.reads.num_damaged,
            disk_failures=self.writes.num_failures + self.reads.num_given_up,
        )

    def _on_revoked(self, revoked: Revoked) -> None:
        """Another replica was wrong. Pages here may have come from it, or be the very ones that it went wrong by."""
        if self._has_revoked or revoked.at_ns <= self.store.trusted_since_ns:
            return
        log.warning("A replica that shares the prefix cache on disk was wrong, so all prefixes are computed again")
        self._planner.start_afresh()
        self.reads.has_adopted = False
        self._use(replace(self.store, trusted_since_ns=revoked.at_ns))

    def _use(self, store: PageStore) -> None:
        self.store = store
        self.reads.start_afresh(store)
        self.writes.start_afresh(store)
