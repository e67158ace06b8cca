"""Saves the prefix cache's pages to disk, some steps after they were computed.

1. The engine's thread lists a sequence's new pages.
2. The writer's thread marks those that are on disk as used, and names the rest.
3. The engine's thread copies those that the prefix cache still has, a batch at a time.
4. The writer's thread writes each batch.

A copy is taken between two steps, so no page is held for the disk's sake, and none can change under the writer.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokenloom_proto.errors import InvalidRequest
from tokenloom_shard.disk.page_store import PageStore, Piece, Revoked
from tokenloom_shard.disk.worker import DiskWorker
from tokenloom_shard.engine.commands import RankCommands
from tokenloom_shard.scheduler.page_names import NamedPages
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.scheduler.step_budget import Plan

log = logging.getLogger(__name__)

MOST_BATCHES_UNDER_WAY = 2
MOST_WAITING_PIECES = 2**16  # if the disk is further behind, new pages are not saved
SAVE_EVERY_TOKENS = 1024  # and at the prompt's end, and at the sequence's
RETRY_S = 10  # after a write has failed
# Each page counts as used so much earlier than the one before it, so a prefix's end is evicted before its start.
PAGE_AGE_NS = 1000


@dataclass
class _Progress:
    """How far one sequence has been saved."""

    is_long: bool  # its pages have other names once it is
    num_saved: int = 0  # tokens
    used_ns: int = field(default_factory=time.time_ns)  # one time for all its pages, which keeps them in order


class DiskWrites:
    """Owns the pages that wait to be saved. All its methods run on the engine's thread."""

    def __init__(
        self,
        store: PageStore,
        pages: NamedPages,
        commands: RankCommands,
        writer: DiskWorker,
        on_revoked: Callable[[Revoked], None],
    ) -> None:
        self.written_bytes = 0
        self.num_failures = 0
        self._store = store
        self._pages = pages
        self._commands = commands
        self._writer = writer
        self._on_revoked = on_revoked
        self._progress: dict[Sequence, _Progress] = {}
        self._num_being_marked = 0  # pieces
        self._unsaved: OrderedDict[Piece, int] = OrderedDict()  # with the times of their use
        self._num_batches = 0  # under way
        self._failed_at: float | None = None  # unless a write has succeeded since
        writer.submit(partial(store.tidy, time.time_ns()), self._succeeded)

    @property
    def is_done(self) -> bool:
        return not self._unsaved and not self._writer.num_unfinished

    def follow(self, sequence: Sequence) -> None:
        self._progress[sequence] = _Progress(sequence.transcript.is_long)

    def on_committed(self, plan: Plan) -> None:
        for sequence, chunk in plan.items():
            progress = self._progress.get(sequence)
            if not progress or chunk.is_void:
                continue
            has_ended_prompt = progress.num_saved < sequence.num_prompt <= chunk.end
            if sequence.transcript.is_long != progress.is_long:
                self.follow(sequence)
            elif has_ended_prompt or chunk.end - progress.num_saved >= SAVE_EVERY_TOKENS:
                self._save(sequence, progress, chunk.end)

    def on_finished(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            self._save(sequence, progress, len(sequence.transcript.tokens))

    def copy_batches(self) -> None:
        """Hand the writer as much as it may hold. Every step that has been planned must have been launched."""
        while self._unsaved and self._num_batches < MOST_BATCHES_UNDER_WAY:
            batch: dict[Piece, int] = {}
            frames: list[int] = []
            parts: list[int] = []
            while self._unsaved and len(frames) + next(iter(self._unsaved)).num_frames <= self._store.batch_frames:
                piece, used_ns = self._unsaved.popitem(last=False)
                if page := self._pages.find(piece.page):  # or it has been evicted meanwhile
                    batch[piece] = used_ns
                    frames += page[piece.start : piece.end]
                    parts += self._pages.parts(piece.page)[piece.start : piece.end]
            if batch:
                wait_for_copy = self._commands.read_frames(frames, parts, by_frame=True)
                self._num_batches += 1
                self._writer.submit(partial(_write, self._store, batch, wait_for_copy), self._on_written)

    def remove(self, pieces: Iterable[Piece]) -> None:
        """Remove entries, so that the sequences which compute them again also write them again."""
        self._writer.submit(partial(self._store.remove, list(pieces)), self._succeeded)

    def remove_all(self, remove: Callable[[], None]) -> Future[None]:
        """Have `remove` take all entries away, after the writes under way. Sequences that have begun are not saved."""
        self._progress.clear()
        self._unsaved.clear()
        removed: Future[None] = Future()
        removed.set_running_or_notify_cancel()

        def report(outcome: Future[None]) -> None:
            try:
                removed.set_result(outcome.result())
            except OSError as error:
                removed.set_exception(InvalidRequest(f"The prefix cache on disk cannot be emptied: {error}"))

        self._writer.submit(remove, report)
        return removed

    def start_afresh(self, store: PageStore) -> None:
        """Go on with a store that has none of the pages so far, as after a change of weights."""
        self._store = store
        self._unsaved.clear()
        for sequence in self._progress:
            self.follow(sequence)

    def _save(self, sequence: Sequence, progress: _Progress, end: int) -> None:
        is_resting = self._failed_at is not None and time.monotonic() < self._failed_at + RETRY_S
        if is_resting or self._num_being_marked + len(self._unsaved) >= MOST_WAITING_PIECES:
            return
        names = self._pages.worth_keeping(sequence.prefix_keys, progress.num_saved, end, sequence.cached_tokens or 0)
        progress.num_saved = end
        used_ns = {piece: progress.used_ns - piece.page.number * PAGE_AGE_NS for piece in self._store.pieces(names)}
        if used_ns:
            self._num_being_marked += len(used_ns)
            self._writer.submit(partial(self._store.mark_as_used, used_ns), partial(self._on_marked, len(used_ns)))

    def _on_marked(self, num_pieces: int, missing: Future[dict[Piece, int]]) -> None:
        self._num_being_marked -= num_pieces
        if self._succeeded(missing):
            for piece, used_ns in missing.result().items():
                self._unsaved[piece] = max(used_ns, self._unsaved.get(piece, 0))

    def _on_written(self, num_bytes: Future[int]) -> None:
        self._num_batches -= 1
        if not self._succeeded(num_bytes) or not num_bytes.result():
            return
        self.written_bytes += num_bytes.result()
        if self._failed_at is not None:
            self._failed_at = None
            log.info("The prefix cache is being saved to disk again")

    def _succeeded(self, outcome: Future[Any]) -> bool:
        """Say whether a job has succeeded. If not, stop saving for a while, and log the first such failure."""
        try:
            outcome.result()
        except Revoked as revoked:
            self._on_revoked(revoked)
            return False
        except OSError as error:
            if self._failed_at is None:
                log.warning(f"The prefix cache is not saved in {self._store.folder.path} for now: {error}")
            self._failed_at = time.monotonic()
            self.num_failures += 1
            self._unsaved.clear()
            return False
        return True


def _write(store: PageStore, batch: dict[Piece, int], wait_for_copy: Callable[[], memoryview]) -> int:
    return store.write(batch, wait_for_copy())
