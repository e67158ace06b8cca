"""Decides what each step computes and who holds memory. Plain data: no tensors, sockets or clock.

A step may be planned before the one ahead of it is committed. Steps run in order, so a page that changes hands is
written by its new holder only after its old holder's last step.
"""

import bisect
import itertools
from array import array
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.pages import PAGE_SIZE, PagePool, pages_for
from tokenloom_shard.scheduler.sequence import NO_TOKENS, Sequence

PATIENCE_STEPS = 512  # that a sequence may be passed over for newer ones, and that lie between two turns
TURN_TOKENS = 128  # that it may then draw ahead of all others
FIRST = -(2**64)  # ahead of every priority
MOST_MISFITS = 128  # waiting inputs that a step looks past, for one that fits whole into what is left of it
MOST_HEAVY = 32  # running sequences in one step whose draws are heavy; if there are more, they take turns
MOST_HEAVY_STARTS = 8  # such sequences that a step starts besides
NOTHING = range(0)
_rank = attrgetter("rank")


@dataclass(slots=True)
class Chunk:
    """A sequence's part in one step."""

    sequence: Sequence
    epoch: int
    start: int
    end: int
    draws: int  # its last tokens, after each of which one is drawn
    scored: range = NOTHING  # the prompt tokens whose logprobs it yields
    hidden: range = NOTHING  # the tokens whose hidden states it yields
    drafts: "array[int]" = field(default_factory=lambda: NO_TOKENS)  # its last tokens, if they are guesses


@dataclass(slots=True)
class Result:
    """What the model made of a chunk."""

    prompt_tokens: list[pb.Token] = field(default_factory=list)
    tokens: list[pb.Token] = field(default_factory=list)  # one for each draw, up to the first that failed
    hidden_states: bytes = b""
    pooled: bytes = b""
    error: str = ""


class Planner:
    def __init__(self, limits: pb.Limits, prefix_caching: bool = True) -> None:
        self.pool = PagePool(limits.num_pages)
        self.sequences: list[Sequence] = []  # by rank: priority, then age
        self.admitted: list[Sequence] = []  # have been given the pages that a transfer awaits; for the engine to take
        self._running: set[Sequence] = set()  # those that have pages
        self._limits = limits
        self._prefix_caching = prefix_caching
        self._arrivals = itertools.count()
        self._totals = pb.Load()
        self._step = 0
        self._turn: tuple[Sequence, int] | None = None  # who goes first, and up to what length
        self._next_turn = PATIENCE_STEPS

    def add(self, sequence: Sequence) -> None:
        sequence.rank, sequence.served_at = (-sequence.request.priority, next(self._arrivals)), self._step
        bisect.insort(self.sequences, sequence, key=_rank)
        if self._prefix_caching and sequence.num_reusable_pages > 0:  # or one plan might hash all prompts that wait
            sequence.page_key(sequence.num_reusable_pages - 1)

    def finish(self, sequence: Sequence, reason: pb.FinishReason, message: str = "") -> pb.Output:
        """The one way out, whatever the cause."""
        self._drop_pages(sequence)
        if self._turn and self._turn[0] is sequence:
            self._end_turn(sequence)
        del self.sequences[bisect.bisect_left(self.sequences, sequence.rank, key=_rank)]
        finish = pb.Finish(reason=reason, message=message)
        return pb.Output(id=sequence.request.id, cached_tokens=sequence.cached_tokens, finish=finish)

    def plan(self) -> list[Chunk]:
        """In order of rank: a token for each decoding sequence, and prompt chunks while the budget lasts.

        Chunks that share an adapter are then put side by side.
        """
        self._take_turns()
        chunks: list[Chunk] = []
        budget, max_chunks = self._limits.max_batch_prefill_tokens, self._limits.max_batch_size
        coming: set[bytes] = set()  # keys of the pages that are published next
        adapters: set[int] = set()  # their serials
        has_room = True  # once a sequence finds no pages, none behind it may start
        unseen, misfits = len(self._running), 0
        resting = self._resting()
        num_heavy_starts = 0

        for sequence in self.sequences:
            if len(chunks) == max_chunks or not (unseen or (has_room and budget and misfits < MOST_MISFITS)):
                break
            wanted, serial, is_running = sequence.num_wanted, sequence.adapter_serial, bool(sequence.pages)
            unseen -= is_running
            if serial and serial not in adapters and len(adapters) == self._limits.max_batch_adapters:
                continue
            is_heavy_start = not is_running and sequence.is_heavy
            if sequence in resting or (is_heavy_start and num_heavy_starts == MOST_HEAVY_STARTS):
                continue
            is_decoding = wanted == 1 and is_running
            if is_decoding or (wanted and budget):
                if is_running:
                    fits = self._grow(sequence)
                elif sequence.wholes and not sequence.last_cut(budget):
                    misfits += 1
                    continue
                elif has_room and (found := self._find_prefix(sequence, coming)) is not None:
                    fits = self._admit(sequence, found)
                else:
                    continue
                if not fits:
                    has_room = False
                    continue
                if sequence.awaits_pages:
                    sequence.is_held, sequence.awaits_pages = True, False
                    self.admitted.append(sequence)
                    if sequence.is_exported and (sequence.num_published + 1) * PAGE_SIZE <= len(sequence.tokens):
                        coming.add(sequence.page_key(sequence.num_published))
                    continue
                start = sequence.num_planned
                end = start + 1 if is_decoding else sequence.last_cut(start + min(sequence.num_wanted, budget))
                if end <= start:
                    continue
                budget -= 0 if is_decoding else end - start
                chunks.append(self._take_chunk(sequence, start, end))
                if is_heavy_start:
                    num_heavy_starts += 1
                if serial:
                    adapters.add(serial)
            if sequence.num_planned >= (sequence.num_published + 1) * PAGE_SIZE <= len(sequence.tokens):
                coming.add(sequence.page_key(sequence.num_published))
        return sorted(chunks, key=lambda chunk: chunk.sequence.adapter_serial) if adapters else chunks

    def make_room(self, chunk: Chunk, count: int) -> int:
        """How many of `count` drafts can follow a chunk that draws. Nobody is preempted for them."""
        sequence = chunk.sequence
        if chunk.end > len(sequence.tokens):  # it ends with a token that only the device knows
            return 0
        count = min(count, sequence.draft_room)
        while len(sequence.pages) * PAGE_SIZE < chunk.end + count and self.pool.num_available:
            sequence.pages.append(self.pool.take())
        return min(count, len(sequence.pages) * PAGE_SIZE - chunk.end)

    def add_drafts(self, chunk: Chunk, drafts: "array[int]") -> None:
        """Its sequence is not planned again until the chunk is committed."""
        chunk.drafts, chunk.draws, chunk.end = drafts, 1 + len(drafts), chunk.end + len(drafts)
        chunk.sequence.num_planned = chunk.end

    def commit(self, chunks: list[Chunk], results: list[Result]) -> list[tuple[Sequence, pb.Output]]:
        self._step += 1
        self._totals.computed_tokens += sum([chunk.end - chunk.start for chunk in chunks])
        return [
            (chunk.sequence, output)
            for chunk, result in zip(chunks, results, strict=True)
            if chunk.epoch == chunk.sequence.epoch and (output := self._commit_chunk(chunk, result)) is not None
        ]

    def start_afresh(self) -> None:
        """Nothing that has been computed is valid any more."""
        for sequence in self.sequences:
            self._drop_pages(sequence)
        self.pool.forget()

    def preempt_paused(self, owners: Container[Hashable]) -> None:
        for sequence in self.sequences:
            if sequence.pages and sequence.is_paused and sequence.owner in owners:
                self._preempt(sequence)

    def load(self) -> pb.Load:
        """Safe to call from another thread."""
        running = len(self._running)
        load = pb.Load(
            steps=self._step,
            running_sequences=running,
            waiting_sequences=max(0, len(self.sequences) - running),
            used_pages=len(self.pool.holders),
            cached_pages=len(self.pool.cached),
        )
        load.MergeFrom(self._totals)
        return load

    def _resting(self) -> Container[Sequence]:
        """The heavy sequences that sit out the next step. Within a priority, they are those that drew most recently."""
        if len(self._running) <= MOST_HEAVY:
            return ()
        heavy = [sequence for sequence in self._running if sequence.is_heavy and sequence.num_wanted]
        heavy.sort(key=lambda sequence: (sequence.rank[0], sequence.served_at, sequence.rank[1]))
        return set(heavy[MOST_HEAVY:])

    def _take_turns(self) -> None:
        """So that no priority starves it, the oldest sequence that is passed over for newer ones goes first a while."""
        if self._turn:
            sequence, end = self._turn
            if len(sequence.tokens) >= end or not sequence.is_ready:
                self._end_turn(sequence)
        elif self._step >= self._next_turn:
            self._next_turn = self._step + PATIENCE_STEPS // 8
            newest_ahead = itertools.accumulate((sequence.rank[1] for sequence in self.sequences), max)
            starved = [
                s
                for s, newest in zip(self.sequences, newest_ahead, strict=True)
                if newest > s.rank[1] and s.served_at <= self._step - PATIENCE_STEPS and s.is_ready
            ]
            if starved:
                sequence = min(starved, key=lambda s: s.rank[1])
                self._turn = (sequence, len(sequence.tokens) + TURN_TOKENS)
                self._move(sequence, FIRST)

    def _end_turn(self, sequence: Sequence) -> None:
        self._turn, self._next_turn = None, self._step + PATIENCE_STEPS
        self._move(sequence, -sequence.request.priority)

    def _move(self, sequence: Sequence, place: int) -> None:
        sequence.rank = (place, sequence.rank[1])
        self.sequences.sort(key=_rank)

    def _find_prefix(self, sequence: Sequence, coming: set[bytes]) -> list[int] | None:
        """The cached pages to start from, or None if a longer prefix is about to be there."""
        reusable = sequence.num_reusable_pages if self._prefix_caching else 0
        for first in (min(sequence.num_awaited, reusable), 0):  # while it waits, only what is new is looked up
            found = self.pool.find(map(sequence.page_key, range(first, reusable)))
            sequence.num_awaited = first + len(found)
            if sequence.num_awaited < reusable and sequence.page_key(sequence.num_awaited) in coming:
                return None
            if not first:
                break
        return found

    def _admit(self, sequence: Sequence, found: list[int]) -> bool:
        """Give it pages for all the tokens that it has, so that a prompt never stalls half way."""
        shared = sum(page in self.pool.holders for page in found)
        missing = pages_for(sequence.length) - shared - self.pool.num_available
        if missing > 0 and missing > sum(len(victim.pages) for victim in self._victims(sequence)):
            return False
        self.pool.hold(found)
        sequence.pages.extend(found)
        if not self._take_pages(sequence):
            self._drop_pages(sequence)
            return False
        self._running.add(sequence)
        sequence.num_published, sequence.num_planned = len(found), len(found) * PAGE_SIZE
        self._totals.prefix_hit_tokens += sequence.num_planned
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.num_planned, sequence.num_prompt)
        return True

    def _grow(self, sequence: Sequence) -> bool:
        if self._take_pages(sequence):
            return True
        self._preempt(sequence)
        return False

    def _take_pages(self, sequence: Sequence) -> bool:
        while len(sequence.pages) * PAGE_SIZE < sequence.length:
            if self.pool.num_available:
                sequence.pages.append(self.pool.take())
            elif victims := self._victims(sequence):
                self._preempt(victims[0])
            else:
                return False
        return True

    def _victims(self, taker: Sequence) -> list[Sequence]:
        """Who gives way to `taker`, in turn: the paused, then those that it outranks, from the last."""
        victims = [s for s in self._running if s.rank > taker.rank or s.is_paused]
        return sorted(victims, key=lambda s: (s.is_paused, s.rank), reverse=True)

    def _preempt(self, sequence: Sequence) -> None:
        self._totals.preemptions += 1
        self._drop_pages(sequence)

    def _drop_pages(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self._running.discard(sequence)
        sequence.pages = array("i")
        sequence.num_published = sequence.num_planned = sequence.num_pending = 0
        sequence.epoch += 1
        sequence.awaits_pages |= sequence.is_exported and not sequence.num_generated

    def _take_chunk(self, sequence: Sequence, start: int, end: int) -> Chunk:
        draws = end == sequence.length and sequence.max_new_tokens > 0
        chunk = Chunk(sequence, sequence.epoch, start, end, draws, NOTHING, NOTHING, NO_TOKENS)
        if sequence.next_scored < sequence.num_prompt:
            chunk.scored = range(max(start + 1, sequence.next_scored), min(end + 1, sequence.num_prompt))
        if sequence.next_hidden < end:
            chunk.hidden = range(max(start, sequence.next_hidden), min(end, sequence.end_hidden))
        sequence.num_planned = end
        sequence.num_pending += draws
        return chunk

    def _check_drafts(self, chunk: Chunk, result: Result) -> None:
        """Keep the drafts that the model drew too, and cut chunk and result to what steps without drafts would give."""
        sequence, count = chunk.sequence, 0
        for draft, token in zip(chunk.drafts, result.tokens[:-1], strict=False):
            if draft != token.id or draft in sequence.stop_reasons:
                break
            count += 1
        self._totals.drafted_tokens += len(chunk.drafts)
        self._totals.accepted_tokens += count
        sequence.tokens += chunk.drafts[:count]
        del result.tokens[count + 1 :]
        sequence.num_planned = chunk.end = chunk.end - chunk.draws + len(result.tokens)
        if result.error:  # a wrong draft may be to blame; if not, the next step fails too
            sequence.may_draft, result.error = False, ""

    def _take_back(self, chunk: Chunk) -> None:
        """The chunk is to be planned again, and any step that was planned after it is void for its sequence."""
        sequence = chunk.sequence
        sequence.num_planned = chunk.start
        sequence.num_pending = 0
        sequence.epoch += 1

    def _commit_chunk(self, chunk: Chunk, result: Result) -> pb.Output | None:
        sequence, tokens = chunk.sequence, result.tokens
        if chunk.drafts:
            self._check_drafts(chunk, result)
        if result.error and sequence.is_late:
            self._take_back(chunk)
            return None
        if result.error:
            return self.finish(sequence, *sequence.blame(result.error))
        while self._prefix_caching and (sequence.num_published + 1) * PAGE_SIZE <= chunk.end:
            self.pool.publish(sequence.pages[sequence.num_published], sequence.page_key(sequence.num_published))
            sequence.num_published += 1
        sequence.num_pending -= chunk.draws > 0

        reason = None
        if tokens:
            sequence.tokens.append(last := tokens[-1].id)
            reason, sequence.served_at = sequence.stop_reasons.get(last), self._step
            if len(sequence.tokens) == sequence.long_after + 1:  # its keys were made for a short text
                self._drop_pages(sequence)
        if not reason and sequence.num_generated == sequence.max_new_tokens and chunk.end >= sequence.num_prompt:
            reason = pb.FINISH_REASON_LENGTH
        if reason:
            output = self.finish(sequence, reason)
        elif tokens or result.prompt_tokens or result.hidden_states or result.pooled:
            output = pb.Output(id=sequence.request.id, cached_tokens=sequence.cached_tokens)
        else:
            return None
        output.tokens.extend(tokens)
        if chunk.scored:
            sequence.next_scored += len(chunk.scored)
            output.prompt_tokens.extend(result.prompt_tokens)
        if result.hidden_states or result.pooled:
            sequence.next_hidden = chunk.hidden.stop
            output.hidden_states, output.pooled = result.hidden_states, result.pooled
        return output
