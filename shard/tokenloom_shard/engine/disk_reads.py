"""Brings a sequence's prefix from disk into the prefix cache, where the planner then finds it like any other.

    BLOCKED ──────────► WAITING ────────────────────► FETCHING ──────────────────► WAITING
    the reader looks    for its turn and for room.    the reader looks again,
    for its pages       If memory has all that was    and batches are read and
                        expected by then, it starts   adopted between steps

So it also gets back what memory has lost while it waited, or since it was preempted. It may stop FETCHING at any time,
and then computes whatever has not come. Others decode all the while.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.disk.page_store import PageStore, Piece, ReadPieces, Revoked
from tokenloom_shard.disk.worker import DiskWorker
from tokenloom_shard.engine.commands import RankCommands
from tokenloom_shard.engine.disk_pace import Pace
from tokenloom_shard.scheduler.page_names import NamedPages, PageName
from tokenloom_shard.scheduler.pages import Page
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.scheduler.sequence import Sequence, State

log = logging.getLogger(__name__)

MOST_BATCHES_UNDER_WAY = 4
PATIENCE_S = 5  # for any one answer of the disk's


@dataclass(eq=False)
class _Fetch:
    """One wait for the disk: a look-up while its sequence is BLOCKED, or a look-up and reads while it is FETCHING."""

    sequence: Sequence
    keys: list[bytes]  # of the pages that it may reuse; once it is known, of those that the disk can complete
    num_in_memory: int  # leading pages that it could go on from without the disk
    num_bytes: int = 0  # of all that it is to read
    unread: deque[Piece] = field(default_factory=deque)  # not yet asked of the reader
    awaited: deque[Piece] = field(default_factory=deque)
    unfilled: Page = ()  # a page of which only the first pieces have come


class DiskReads:
    """Owns the sequences that wait for the disk. All its methods run on the engine's thread."""

    def __init__(
        self,
        store: PageStore,
        planner: Planner,
        commands: RankCommands,
        reader: DiskWorker,
        pace: Pace,
        on_damage: Callable[[Iterable[Piece]], None],
        on_revoked: Callable[[Revoked], None],
    ) -> None:
        """`on_damage` is given a damaged piece and those that were to follow it, which may well be damaged too."""
        self.num_hit_tokens = 0
        self.num_damaged = 0
        self.num_given_up = 0
        self.has_adopted = False  # whether memory may have pages that another process computed
        self._store = store
        self._planner = planner
        self._pages = planner.cache.named
        self._commands = commands
        self._reader = reader
        self._pace = pace
        self._on_damage = on_damage
        self._on_revoked = on_revoked
        self._fetches: dict[Sequence, _Fetch] = {}
        self._num_batches = 0  # under way
        self._paused_until: Future[None] | None = None

    @property
    def is_awaited(self) -> bool:
        return bool(self._fetches)

    def look_up(self, sequence: Sequence) -> None:
        """Tell the planner how much of a new sequence's prefix to expect. It is blocked while the disk is asked."""
        self._planner.block(sequence)
        self._open(sequence)

    def on_finished(self, sequence: Sequence) -> None:
        if fetch := self._fetches.get(sequence):
            self._end(fetch)

    def on_planned(self) -> bool:
        """Read for the sequences whose turn has come. Say whether any has stopped waiting, and so needs a plan."""
        num_waiting = len(self._fetches)
        if num_waiting and self._is_stalled:
            log.warning(f"{self._store.folder.path} has not answered for {PATIENCE_S} s, so prompts are computed")
            self.num_given_up += num_waiting
            self.start_afresh(self._store)
        if self._planner.to_fetch:
            num_waiting += 1
            self._open(self._planner.to_fetch)
        if reading := {sequence: fetch for sequence, fetch in self._fetches.items() if fetch.unread}:
            for fetch in [reading[sequence] for sequence in self._planner.order if sequence in reading]:
                self._go_on(fetch)
        return len(self._fetches) < num_waiting

    def pause_until(self, done: Future[None]) -> None:
        self._paused_until = done
        self.start_afresh(self._store)

    def start_afresh(self, store: PageStore) -> None:
        """Let all sequences stop waiting, and drop whatever is being read for them."""
        self._store = store
        for fetch in list(self._fetches.values()):
            self._end(fetch)

    @property
    def _is_stalled(self) -> bool:
        return self._reader.longest_wait_s > PATIENCE_S

    def _is_open(self, fetch: _Fetch) -> bool:
        return self._fetches.get(fetch.sequence) is fetch

    def _open(self, sequence: Sequence) -> None:
        """Have the reader look for more of the prefix than memory has."""
        keys = sequence.prefix_keys.of_full_pages()[: sequence.num_reusable // PAGE_SIZE]
        num_in_memory = self._pages.longest_hit(keys, self._pages.find)
        fetch = self._fetches[sequence] = _Fetch(sequence, keys, num_in_memory)
        is_paused = self._paused_until is not None and not self._paused_until.done()
        may_hit_revoked_pages = self.has_adopted and num_in_memory > 0  # only the disk can tell
        if (num_in_memory == len(keys) and not may_hit_revoked_pages) or is_paused or self._is_stalled:
            self._end(fetch)
            return
        search = partial(_longest_hit, self._store, self._pages, keys, num_in_memory)
        self._reader.submit(search, partial(self._on_looked_up, fetch))

    def _on_looked_up(self, fetch: _Fetch, num_pages: Future[int]) -> None:
        try:
            fetch.keys = fetch.keys[: num_pages.result()]
        except Revoked as revoked:
            self._on_revoked(revoked)
            fetch.keys = []
        if not self._is_open(fetch):
            return
        if len(fetch.keys) > fetch.num_in_memory:
            needed = self._pages.needed_for(fetch.keys, len(fetch.keys))
            fetch.unread += self._store.pieces(name for name in needed if not self._pages.find(name))
            fetch.num_bytes = self._store.frame_bytes * sum(piece.num_frames for piece in fetch.unread)
        if not fetch.unread or not self._is_worth_reading(fetch):
            self._end(fetch)
        elif fetch.sequence.state is State.BLOCKED:
            self._end(fetch, num_on_disk=len(fetch.keys))

    def _is_worth_reading(self, fetch: _Fetch) -> bool:
        return self._pace.is_worth_reading(fetch.num_bytes, (len(fetch.keys) - fetch.num_in_memory) * PAGE_SIZE)

    def _go_on(self, fetch: _Fetch) -> None:
        if not self._is_worth_reading(fetch):
            self._end(fetch)
            return
        while fetch.unread and self._num_batches < MOST_BATCHES_UNDER_WAY:
            batch = []
            room = self._store.batch_frames
            while fetch.unread and fetch.unread[0].num_frames <= room:
                batch.append(fetch.unread.popleft())
                room -= batch[-1].num_frames
            fetch.awaited += batch
            self._num_batches += 1
            self._reader.submit(partial(_read, self._store, batch), partial(self._on_read, fetch, batch))

    def _on_read(self, fetch: _Fetch, batch: list[Piece], outcome: Future[tuple[ReadPieces, float]]) -> None:
        self._num_batches -= 1
        read, seconds = outcome.result()
        self._pace.note_read(len(read.data), seconds)
        if not self._is_open(fetch):
            return
        has_had_room = self._adopt(fetch, batch[: read.num_sound], read.data)
        for _ in range(read.num_sound):
            fetch.awaited.popleft()
        if read.is_next_damaged:
            log.warning(f"An entry in {self._store.folder.path} is damaged, so its tokens are computed again")
            self.num_damaged += 1
            self._on_damage([*fetch.awaited, *fetch.unread])
        if read.num_sound < len(batch) or not has_had_room or not (fetch.awaited or fetch.unread):
            self._end(fetch)

    def _adopt(self, fetch: _Fetch, pieces: list[Piece], data: memoryview) -> bool:
        """Copy pieces into the KV cache, and publish the pages that they complete. Say whether all found room."""
        frames: list[int] = []
        filled: list[tuple[Page, PageName]] = []
        for piece in pieces:
            page = fetch.unfilled or self._pages.take(piece.page)
            if not page:
                break
            frames += page[piece.start : piece.end]
            fetch.unfilled = page if piece.end < len(page) else ()
            if not fetch.unfilled:
                filled.append((page, piece.page))
        num_bytes = len(frames) * self._store.frame_bytes
        if frames:
            self.has_adopted = True
            self._commands.write_frames(frames, data[:num_bytes], by_frame=True)
        for page, name in filled:
            self._pages.adopt(page, name)
        return num_bytes == len(data)

    def _end(self, fetch: _Fetch, num_on_disk: int = 0) -> None:
        """Let the sequence wait for its turn, expecting the pages that memory has or those that were found on disk."""
        sequence = fetch.sequence
        del self._fetches[sequence]
        if fetch.unfilled:
            self._pages.give_back(fetch.unfilled)
        if sequence.state is State.FINISHED:
            return
        num_expected = max(fetch.num_in_memory, num_on_disk)
        if sequence.state is State.FETCHING:
            num_pages = self._pages.longest_hit(fetch.keys, self._pages.find)
            num_gained = max(0, num_pages - fetch.num_in_memory)
            self.num_hit_tokens += num_gained * PAGE_SIZE
            num_expected = num_pages if num_gained else 0  # a disk that has not helped is not asked again
        self._planner.expect_prefix(sequence, num_expected * PAGE_SIZE)
        self._planner.unblock(sequence)


def _longest_hit(store: PageStore, pages: NamedPages, keys: list[bytes], num_in_memory: int) -> int:
    """Give the pages that a sequence could skip, with those that memory has and those on disk."""
    try:
        with store.looking_up() as is_on_disk:
            return pages.longest_hit(keys, lambda name: name.number < num_in_memory or is_on_disk(name))
    except OSError:  # the writer says what is wrong with the folder
        return 0


def _read(store: PageStore, batch: list[Piece]) -> tuple[ReadPieces, float]:
    """Give what could be read, and the seconds that it took."""
    began = time.monotonic()
    return store.read(batch), time.monotonic() - began
