"""The one place that turns counts of tokens into pages of the KV cache, for every kind of layer."""

import itertools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_layout import MOST_STEPS_UNDER_WAY, CacheLayout, most_step_tokens
from tokenloom_shard.scheduler.chunk import Chunk
from tokenloom_shard.scheduler.page_names import NamedPages
from tokenloom_shard.scheduler.page_table import PageTable
from tokenloom_shard.scheduler.pages import PagePool, pages_for
from tokenloom_shard.scheduler.prefix_keys import PrefixKeys
from tokenloom_shard.scheduler.states import RecurrentState, StateKeeper


@dataclass(eq=False, slots=True)
class Allocation:
    """One sequence's pages. Only the cache manager changes it."""

    tables: list[PageTable]  # one for each cache group
    keys: PrefixKeys
    num_hit_tokens: int  # that came from the prefix cache
    num_published: int  # leading pages that the prefix cache has been given
    capacity: int  # every table has pages for the tokens before this position
    state: RecurrentState | None = None  # if the model has recurrent layers


class PrefixPage(NamedTuple):
    """Names a full page of some prompt."""

    number: int
    key: bytes


class SentFrame(NamedTuple):
    frame: int
    part: int  # its entry in the layout's `used_bytes`


class CacheManager:
    """Owns the page pool and the prefix cache, and hands out allocations. Its callers speak only of tokens.

    An allocation's life is `match_prefix`, `hold`, then `reserve` and `commit` for each step, and at last `free`.
    Nothing is published or given back before its commit. So rejected drafts and repeated steps need no undoing: their
    positions are simply written again.

    A recurrent state cannot be written again. So each chunk also goes through `next_cut` and `move_state`, which
    advances the state only over settled tokens; see `states.py`. For other models those do nothing.

    A sequence of `max_total_tokens` always fits an empty cache.
    """

    def __init__(self, layout: CacheLayout, limits: pb.Limits, prefix_caching: bool = True) -> None:
        self.layout = layout
        self.pool = PagePool(limits.num_pages * layout.frames_for_all_layers)
        self.states = StateKeeper(layout, self.pool, prefix_caching)
        self.named = NamedPages(layout, self.pool, self.states)
        self._prefix_caching = prefix_caching
        self._most_uncommitted = MOST_STEPS_UNDER_WAY * most_step_tokens(limits)

    def hash_ahead(self, keys: PrefixKeys) -> None:
        """Compute a new sequence's keys now, or one plan might hash all the prompts that wait."""
        if self._is_cached_under(keys):
            keys.of_full_pages()

    def match_prefix(
        self, keys: PrefixKeys, most_tokens: int, resume_at: int = 0, may_be_continued: bool = True
    ) -> Allocation:
        """Find the longest cached prefix that every group can go on from. Its pages are not held yet.

        With `resume_at`, the tokens up to there will be filled in from elsewhere, and not computed. A sequence that
        `may_be_continued`, as a chat is, leaves a snapshot near its prompt's end.
        """
        has_state = self.layout.state_frames > 0
        if has_state and resume_at:  # the state that comes stands there
            most_tokens = min(most_tokens, resume_at)
        reusable = keys.of_full_pages()[: most_tokens // PAGE_SIZE] if self._is_cached_under(keys) else []
        num_pages = self._longest_hit(reusable, len(reusable))
        state = None
        if has_state and resume_at:
            state = RecurrentState(keys, position=resume_at, last_boundary=resume_at)
        elif has_state:
            fork = num_pages * PAGE_SIZE
            while (with_snapshot := self.states.longest_hit(reusable, num_pages)) < num_pages:
                num_pages = self._longest_hit(reusable, with_snapshot)
            state = self.states.match(
                keys, num_pages * PAGE_SIZE, fork, may_be_continued, partial(self._is_held, reusable)
            )

        num_hit_tokens = num_pages * PAGE_SIZE
        position = max(num_hit_tokens, resume_at)
        tables = []
        for group_index, group in enumerate(self.layout.groups):
            table = PageTable(group, group.retention.first_page(position))
            for key in reusable[table.first_page : num_pages]:
                page = self.pool.find((group_index, key))
                assert page is not None
                table.append(page)
            tables.append(table)
        return Allocation(tables, keys, num_hit_tokens, num_published=num_pages, capacity=num_hit_tokens, state=state)

    def could_fit(self, match: Allocation, length: int, given_up: Iterable[Allocation] = (), margin: int = 0) -> bool:
        """Say whether a sequence of that length might start from the match, if those allocations were freed.

        It must leave `margin` pages free. It may be too hopeful about pages that they share with others.
        """
        needed = self.states.frames_needed(match.state) if match.state else 0
        needed += margin * self.layout.frames_for_all_layers
        for table in match.tables:
            num_pages = self._end_page_wanted(table, length) - table.first_page
            num_shared = sum(page in self.pool.holders for page in table.pages())
            needed += (num_pages - num_shared) * table.frames_per_page
        freed = 0
        for allocation in given_up:
            freed += sum(len(table.frames) for table in allocation.tables)
            freed += sum(map(len, allocation.state.pages())) if allocation.state else 0
        return needed <= self.pool.num_available_frames + freed

    def most_pages(self, length: int) -> int:
        """Give a bound on the pages, of all layers, that a sequence of that length holds."""
        return pages_for(length) + self.layout.state_pages

    def hold(self, match: Allocation) -> None:
        """Hold the pages of a match. The pool must not have been drawn on since it was found."""
        for table in match.tables:
            for page in table.pages():
                self.pool.hold(page)
        if match.state:
            self.states.hold(match.state)

    def reserve(self, allocation: Allocation, length: int) -> bool:
        """Take the pages that the next chunk of a sequence of that length needs. If some are lacking, keep the rest.

        Before it says no, it gives up the snapshots that the step being planned would have left, and one that only
        this sequence still holds.
        """
        state = allocation.state
        if not state:
            return length <= allocation.capacity or self._reserve_tokens(allocation, length)
        while not (self._reserve_tokens(allocation, length) and self.states.reserve(state)):
            if not (self.states.give_up_a_snapshot() or self.states.let_go_of_common_snapshot(state)):
                return False
        return True

    def reserve_drafts(self, allocation: Allocation, end: int, count: int) -> int:
        """Say how many of `count` drafts can lengthen the chunk that ends at `end`, and take their pages."""
        if allocation.state:
            count = min(count, max(0, self.states.last_draft_end(allocation.state) - end))
        self._reserve_tokens(allocation, end + count)
        return min(count, allocation.capacity - end)

    def next_cut(self, allocation: Allocation, start: int, end: int) -> int:
        """Give the position at which a chunk that could reach `end` should end, so as to leave a snapshot."""
        cuts = allocation.state.cuts if allocation.state else ()
        return next((cut for cut in cuts if start < cut < end), end)

    def move_state(self, allocation: Allocation, chunk: Chunk, num_settled: int) -> None:
        """Tell a chunk, for which `reserve` has said yes, what to do with the recurrent state.

        The sequence can later go on from any position from `num_settled` to the chunk's end. The two must be at most
        the layout's `replay_room` apart.
        """
        if allocation.state:
            chunk.state = self.states.move(allocation.state, chunk, num_settled)

    def release_sources(self, launched: Iterable[Chunk] | None = None) -> None:
        """Let go of the snapshots that these chunks read, or that any does. It must precede the next plan."""
        if self.states.departures:
            moves = list(self.states.departures) if launched is None else [chunk.state for chunk in launched]
            for move in filter(None, moves):
                self.states.release_source(move)

    def can_go_on_from(self, allocation: Allocation, position: int) -> bool:
        """Say whether tokens from there on can be computed again. They cannot if the state has passed them."""
        return not allocation.state or allocation.state.position <= position

    def commit(self, allocation: Allocation, num_tokens: int) -> None:
        """Note that these tokens are final. Publish their full pages, and give back those that no later token reads."""
        num_full_pages = num_tokens // PAGE_SIZE
        if num_full_pages > allocation.num_published and self._is_cached_under(allocation.keys):
            self._publish(allocation, num_full_pages)
        if allocation.state and allocation.state.position <= num_tokens:
            self.states.take_snapshot(allocation.state)
        for table in allocation.tables:
            first_page = table.retention.first_page(num_tokens)
            while table.first_page < first_page:
                self.pool.release(table.pop_first())

    def free(self, allocation: Allocation) -> None:
        """Give back all its pages. Its tables stay as they are, since a step that is under way may still list them."""
        if allocation.state:  # a snapshot is of no use without the pages of its tokens, so it is evicted before them
            self.states.free(allocation.state)
        # A prefix's end is evicted before its start, so the tables that reach back the furthest come last.
        for table in sorted(allocation.tables, key=lambda table: table.first_page, reverse=True):
            for page in reversed(table.pages()):
                self.pool.release(page)

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()

    def next_to_publish(self, allocation: Allocation, num_tokens: int) -> PrefixPage | None:
        """Give the first page that the prefix cache lacks, and would gain if these tokens were committed."""
        number = allocation.num_published
        if num_tokens < (number + 1) * PAGE_SIZE or not self._is_cached_under(allocation.keys):
            return None
        key = allocation.keys[number]
        if all(self.pool.find((group, key)) for group in range(len(allocation.tables))):
            return None
        return PrefixPage(number, key)

    def next_snapshot(self, allocation: Allocation) -> PrefixPage | None:
        """Give the page at whose end the sequence is going to leave a snapshot that the prefix cache lacks."""
        position = self.states.next_snapshot(allocation.state) if allocation.state else None
        if not position:
            return None
        number = position // PAGE_SIZE - 1
        return PrefixPage(number, allocation.keys[number])

    def would_reuse(self, keys: PrefixKeys, most_tokens: int, pages: Mapping[int, Container[bytes]]) -> bool:
        """Say whether any of these pages, given as keys by number, lies within a sequence's first `most_tokens`."""
        most_pages = 0 if keys.bypass_cache else most_tokens // PAGE_SIZE
        return any(number < most_pages and keys[number] in page_keys for number, page_keys in pages.items())

    def frames_to_transfer(self, allocation: Allocation, num_tokens: int, first_page: int) -> list[SentFrame]:
        """List the frames that another cache needs to go on after `num_tokens`, if it has those before `first_page`.

        Sender and receiver both call this, and get their own frames in the same order.
        """
        frames: list[SentFrame] = []
        first_part = 0
        end_page = pages_for(num_tokens)
        for table in allocation.tables:
            parts = range(first_part, first_part + table.frames_per_page)
            for number in range(max(first_page, table.retention.first_page(num_tokens)), end_page):
                frames += map(SentFrame, table.page(number), parts)
            first_part = parts.stop
        if allocation.state:
            assert allocation.state.position == num_tokens
            frames += map(SentFrame, allocation.state.page, itertools.count(first_part))
        return frames

    def usage(self) -> pb.Load:
        """Count the memory in use, in pages that cover all layers. Any thread may call this."""
        unit = self.layout.frames_for_all_layers
        return pb.Load(
            used_pages=-(-self.pool.num_held_frames // unit),
            cached_pages=self.pool.num_cached_frames // unit,
        )

    def _is_cached_under(self, keys: PrefixKeys) -> bool:
        return self._prefix_caching and not keys.bypass_cache

    def _longest_hit(self, keys: list[bytes], most_pages: int) -> int:
        return self.layout.longest_hit(partial(self._is_cached, keys), most_pages)

    def _is_cached(self, keys: list[bytes], group: int, number: int) -> bool:
        return self.pool.find((group, keys[number])) is not None

    def _is_held(self, keys: list[bytes], number: int) -> bool:
        pages = [self.pool.find((group, keys[number])) for group in range(len(self.layout.groups))]
        return any(page in self.pool.holders for page in pages)

    def _reserve_tokens(self, allocation: Allocation, length: int) -> bool:
        if length <= allocation.capacity:
            return True
        has_all = True
        for table in allocation.tables:
            wanted = self._end_page_wanted(table, length)
            while table.end_page < wanted and table.frames_per_page <= self.pool.num_available_frames:
                table.append(self.pool.take(table.frames_per_page))
            if table.end_page < wanted:
                has_all = False
        allocation.capacity = min(table.end_page for table in allocation.tables) * PAGE_SIZE
        return has_all

    def _end_page_wanted(self, table: PageTable, length: int) -> int:
        """A table takes at once the most pages that it will need, so that a prompt does not stall half way.

        From then on, the pages that a window gives back pay for its next ones.
        """
        most_held = table.retention.most_pages_held(length, self._most_uncommitted)
        return min(pages_for(length), table.first_page + most_held)

    def _publish(self, allocation: Allocation, num_pages: int) -> None:
        for group, table in enumerate(allocation.tables):
            for number in range(max(allocation.num_published, table.first_page), num_pages):
                self.pool.publish(table.page(number), (group, allocation.keys[number]))
        allocation.num_published = num_pages
