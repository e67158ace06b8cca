"""Sequences' recurrent states, and the snapshots of them that the prefix cache keeps.

A state is updated in place, in one page. A snapshot is that page, published as it stands on a page boundary: the next
chunk reads it and writes to a new one, so nothing is ever copied. Snapshots are large, so a sequence leaves few:

- one a little before its prompt's end, since the next turn of a chat may render the last tokens differently;
- one at a fork, which is where the pages of tokens matched further than any snapshot;
- the last boundary at which its state happened to stand. This one is provisional: the next such replaces it.

A few snapshots can push all else out of a busy cache. So sequences that run with a common prefix, such as a system
prompt, hold the snapshot at its end, just as they hold its pages of tokens.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.scheduler.cache_layout import CacheLayout
from tokenloom_shard.scheduler.chunk import Chunk, StateMove
from tokenloom_shard.scheduler.pages import Page, PagePool
from tokenloom_shard.scheduler.prefix_keys import PrefixKeys
from tokenloom_shard.scheduler.transcript import PromptLayout

PROMPT_MARGIN = 16  # the tokens at a prompt's end that may change without the loss of its snapshot
CHEAP_TOKENS = 64  # computing so many again costs less than the pass over the weights that a cut adds

SnapshotKey = tuple[str, bytes]


@dataclass(eq=False, slots=True)
class RecurrentState:
    """One sequence's state in all recurrent layers. Only the state keeper changes it."""

    keys: PrefixKeys
    position: int  # at which it will stand once the chunks that are planned have run
    last_boundary: int  # the last at which a snapshot was considered
    cuts: list[int] = field(default_factory=list)  # where chunks are still to end, for a snapshot; in order
    page: Page = ()
    is_snapshot: bool = False  # if so, its page must not be written
    next_page: Page = ()  # in which it goes on from a snapshot
    inputs: Page = ()  # the saved inputs of the tokens from `position` on
    frames: "array[int]" = field(default_factory=lambda: array("i"))  # of `page` and `inputs`, as of its last chunk
    snapshots: list[SnapshotKey] = field(default_factory=list)  # that it started from, or has left to stay
    provisional: SnapshotKey | None = None
    common_end: int = 0  # of the prefix that it had in common with running sequences when it started
    common_snapshot: Page = ()  # the one there, which it holds once it has come so far

    def pages(self) -> list[Page]:
        return [page for page in (self.next_page, self.inputs, self.page, self.common_snapshot) if page]


class StateKeeper:
    """The cache manager's part for recurrent layers. It draws on the same pool as the pages of tokens."""

    def __init__(self, layout: CacheLayout, pool: PagePool, takes_snapshots: bool) -> None:
        self._layout = layout
        self._pool = pool
        self._takes_snapshots = takes_snapshots
        self._provisional: set[SnapshotKey] = set()  # nobody has started from these
        # The moves off a snapshot that may not have been launched yet. Each holds its source.
        self.departures: dict[StateMove, tuple[RecurrentState, Page]] = {}

    def longest_hit(self, keys: list[bytes], most_pages: int) -> int:
        """Give the longest prefix, in pages, at whose very end there is a snapshot."""
        while most_pages and not self._pool.find(snapshot_key(keys[most_pages - 1])):
            most_pages -= 1
        return most_pages

    def match(
        self, keys: PrefixKeys, hit: int, fork: int, may_be_continued: bool, is_held: Callable[[int], bool]
    ) -> RecurrentState:
        """Start from the snapshot at `hit`, which is not held yet. The pages of tokens matched up to `fork`.

        `is_held` says whether another sequence holds the page of tokens with a given number.
        """
        state = RecurrentState(keys, position=hit, last_boundary=hit)
        if hit:
            key = _key_at(keys, hit)
            page = self._pool.find(key)
            assert page
            state.page = page
            state.is_snapshot = True
            state.snapshots.append(key)
        if self._leaves_snapshots(state):
            state.cuts = _choose_cuts(keys.transcript.layout, hit, fork, may_be_continued)
        for position in (hit, *state.cuts):
            if 0 < position <= fork and (is_held(position // PAGE_SIZE - 1) or self._is_held(keys, position)):
                state.common_end = position
        return state

    def frames_needed(self, state: RecurrentState) -> int:
        """Count the frames that a match would take from those that are available."""
        needed = self._layout.state_frames + self._layout.input_frames
        if state.common_end and not self._is_held(state.keys, state.common_end):
            needed += self._layout.state_frames
        return needed

    def hold(self, state: RecurrentState) -> None:
        if state.page:
            self._pool.hold(state.page)
            self._provisional.difference_update(state.snapshots)
            self._hold_if_common(state)

    def reserve(self, state: RecurrentState) -> bool:
        """See to it that the next chunk has a page to write. If memory is short, a snapshot is written over."""
        self.take_snapshot(state)
        if not state.inputs:
            state.inputs = self._take(self._layout.input_frames)
        if not state.page:
            state.page = self._take(self._layout.state_frames)
        if not state.inputs or not state.page:
            return False
        if state.is_snapshot and not state.next_page:
            state.next_page = self._take(self._layout.state_frames)
            if not state.next_page:
                if self._pool.holders[state.page] > 1:
                    return False
                self._pool.unpublish(state.page)
                state.is_snapshot = False
        return True

    def move(self, state: RecurrentState, chunk: Chunk, num_settled: int) -> StateMove:
        """Advance the state as far as the tokens are settled, or to a boundary among those that are to be replayed."""
        end = max(num_settled, state.position)
        boundary = min(end, chunk.start) // PAGE_SIZE * PAGE_SIZE
        is_within_reach = boundary > state.position and chunk.end - boundary <= self._layout.replay_room
        if is_within_reach and self._leaves_snapshots(state):
            end = boundary
        assert state.position <= chunk.start and chunk.end - end <= self._layout.replay_room

        if not state.frames:
            state.frames = array("i", state.page + state.inputs)
        move = StateMove(state.frames, state.frames, state.position, end)
        state.position = end
        if state.is_snapshot:
            assert state.next_page
            self.departures[move] = (state, state.page)
            state.page = state.next_page
            state.next_page = ()
            state.is_snapshot = False
            move.target = state.frames = array("i", state.page + state.inputs)
        return move

    def last_draft_end(self, state: RecurrentState) -> int:
        """Give the furthest that drafts may lengthen the chunk that has just moved the state.

        A reply that ends in accepted drafts leaves no snapshot among them. So they stop short of one that is due.
        """
        end = state.position + self._layout.replay_room
        due = state.last_boundary + CHEAP_TOKENS
        return min(end, due - 1) if state.position < due and self._leaves_snapshots(state) else end

    def release_source(self, move: StateMove) -> None:
        """Let go of the snapshot that a move reads, if it reads one. Its step must have been launched."""
        if move in self.departures:
            _, source = self.departures.pop(move)
            self._pool.release(source)

    def give_up_a_snapshot(self) -> bool:
        """Free a page by having a move that is not launched yet write over its source. Say whether one could."""
        for move, (state, source) in reversed(self.departures.items()):
            if self._pool.holders[source] == 1 and state.frames is move.target:
                del self.departures[move]
                self._pool.unpublish(source)
                self._pool.release(state.page)
                state.page = source
                move.target = state.frames = move.source
                return True
        return False

    def let_go_of_common_snapshot(self, state: RecurrentState) -> bool:
        """Let the snapshot that a sequence holds be evicted, if no other holds it. Say whether it did."""
        page = state.common_snapshot
        if not page or self._pool.holders[page] > state.pages().count(page):
            return False
        state.common_snapshot = ()
        self._pool.release(page)
        return True

    def take_snapshot(self, state: RecurrentState) -> None:
        """Publish the state's page if it stands on a new boundary. The step that took it there must be launched."""
        position = state.position
        if position % PAGE_SIZE or position <= state.last_boundary or not self._leaves_snapshots(state):
            return
        state.last_boundary = position
        is_to_stay = position in state.cuts
        state.cuts = [cut for cut in state.cuts if cut > position]
        key = _key_at(state.keys, position)
        if is_to_stay:
            state.snapshots.append(key)
            self._provisional.discard(key)
        if not self._pool.find(key):
            self._drop_provisional(state)
            self._pool.publish(state.page, key)
            state.is_snapshot = True
            if not is_to_stay:
                state.provisional = key
                self._provisional.add(key)
        self._hold_if_common(state)

    def next_snapshot(self, state: RecurrentState) -> int | None:
        """Give the position of the next snapshot that it will be cut for, if the prefix cache lacks that."""
        if state.cuts and not self._pool.find(_key_at(state.keys, state.cuts[0])):
            return state.cuts[0]
        return None

    def is_provisional(self, page_key: bytes) -> bool:
        """Say whether the snapshot at that page's end is one that its sequence's next will replace."""
        return snapshot_key(page_key) in self._provisional

    def free(self, state: RecurrentState) -> None:
        """Give back its pages. Its snapshots count as just used, like the pages of tokens that they go with."""
        if state.provisional:
            self._provisional.discard(state.provisional)
            state.snapshots.append(state.provisional)
        for key in reversed(state.snapshots):
            self._pool.touch(key)
        for page in state.pages():
            self._pool.release(page)
        state.frames = array("i")

    def _leaves_snapshots(self, state: RecurrentState) -> bool:
        return self._takes_snapshots and not state.keys.bypass_cache

    def _hold_if_common(self, state: RecurrentState) -> None:
        """Hold the snapshot at the state's position, if the common prefix ends there."""
        if state.position == state.common_end:
            page = self._pool.find(_key_at(state.keys, state.position))
            assert page
            self._pool.hold(page)
            state.common_snapshot = page

    def _is_held(self, keys: PrefixKeys, position: int) -> bool:
        return self._pool.find(_key_at(keys, position)) in self._pool.holders

    def _drop_provisional(self, state: RecurrentState) -> None:
        key = state.provisional
        state.provisional = None
        if key in self._provisional:
            self._provisional.remove(key)
            if page := self._pool.find(key):
                self._pool.unpublish(page)

    def _take(self, num_frames: int) -> Page:
        return self._pool.take(num_frames) if num_frames <= self._pool.num_available_frames else ()


def snapshot_key(page_key: bytes) -> SnapshotKey:
    return ("state", page_key)


def _key_at(keys: PrefixKeys, position: int) -> SnapshotKey:
    return snapshot_key(keys[position // PAGE_SIZE - 1])


def _choose_cuts(layout: PromptLayout, hit: int, fork: int, may_be_continued: bool) -> list[int]:
    cuts = {_last_boundary(layout, fork)}
    if may_be_continued:
        near_end = _last_boundary(layout, layout.num_prompt - PROMPT_MARGIN)
        nearest_before = max(hit, *(cut if cut <= near_end else 0 for cut in cuts))
        if layout.num_prompt - nearest_before > CHEAP_TOKENS:
            cuts.add(near_end)
    return sorted(cut for cut in cuts if cut > hit)


def _last_boundary(layout: PromptLayout, position: int) -> int:
    """Give the last page boundary, at `position` or before, that lies in no bidirectional span."""
    while True:
        boundary = position // PAGE_SIZE * PAGE_SIZE
        position = layout.last_cut(boundary)
        if position == boundary:
            return boundary
