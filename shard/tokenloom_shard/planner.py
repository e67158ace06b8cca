"""Decides what each step computes and who holds memory. Plain data: no tensors, sockets or clock.

A step may be planned before the one ahead of it is committed. Steps run in order, so a page that changes hands is
written by its new holder only after its old holder's last step.
"""

import bisect
import itertools
from array import array
from collections.abc import Container, Hashable
from dataclasses import dataclass, field

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.pages import PAGE_SIZE, PagePool, pages_for
from tokenloom_shard.sequence import Sequence


@dataclass(slots=True)
class Chunk:
    """A sequence's part in one step."""

    sequence: Sequence
    epoch: int
    start: int
    end: int
    draws: bool  # whether a token is drawn after it
    scored: range  # the prompt tokens whose logprobs it yields
    hidden: range = range(0)  # the tokens whose hidden states it yields


@dataclass(slots=True)
class Result:
    """What the model made of a chunk."""

    prompt_tokens: list[pb.Token] = field(default_factory=list)
    tokens: list[pb.Token] = field(default_factory=list)
    hidden_states: bytes = b""
    pooled: bytes = b""
    error: str = ""


class Planner:
    def __init__(self, limits: pb.Limits, prefix_caching: bool = True, is_causal: bool = True) -> None:
        """A model that is not causal takes each prompt whole."""
        self.pool = PagePool(limits.num_pages)
        self.sequences: list[Sequence] = []  # by rank: priority, then age
        self.admitted: list[Sequence] = []  # have been given the pages that a transfer awaits; for the engine to take
        self._limits = limits
        self._prefix_caching = prefix_caching and is_causal
        self._is_causal = is_causal
        self._arrivals = itertools.count()
        self._totals = pb.Load()

    def add(self, sequence: Sequence) -> None:
        sequence.rank = (-sequence.request.priority, next(self._arrivals))
        bisect.insort(self.sequences, sequence, key=lambda s: s.rank)

    def finish(self, sequence: Sequence, reason: pb.FinishReason, message: str = "") -> pb.Output:
        """The one way out, whatever the cause."""
        self._drop_pages(sequence)
        self.sequences.remove(sequence)
        finish = pb.Finish(reason=reason, message=message)
        return pb.Output(id=sequence.request.id, cached_tokens=sequence.cached_tokens, finish=finish)

    def plan(self) -> list[Chunk]:
        """In order of rank: a token for each decoding sequence, and prompt chunks while the budget lasts.

        Chunks that share an adapter are then put side by side.
        """
        chunks: list[Chunk] = []
        budget, max_chunks = self._limits.max_batch_prefill_tokens, self._limits.max_batch_size
        coming: set[bytes] = set()  # keys of the pages that are published next
        adapters: set[int] = set()  # their serials
        has_room = True  # once a sequence finds no pages, none behind it may start

        for sequence in self.sequences:
            if len(chunks) == max_chunks:
                break
            wanted, serial = sequence.num_wanted, sequence.adapter_serial
            if serial and serial not in adapters and len(adapters) == self._limits.max_batch_adapters:
                continue
            is_decoding = wanted == 1 and bool(sequence.pages)
            if wanted and (is_decoding or budget >= (1 if self._is_causal else wanted)):
                if not sequence.pages:
                    if not has_room or (found := self._find_prefix(sequence, coming)) is None:
                        continue
                    fits = self._admit(sequence, found)
                else:
                    fits = self._grow(sequence)
                if not fits:
                    has_room = False
                    continue
                if sequence.awaits_pages:
                    sequence.is_held, sequence.awaits_pages = True, False
                    self.admitted.append(sequence)
                    if sequence.is_exported and (sequence.num_published + 1) * PAGE_SIZE <= len(sequence.tokens):
                        coming.add(sequence.page_key(sequence.num_published))
                    continue
                count = 1 if is_decoding else min(sequence.num_wanted, budget)
                if (
                    sequence.wholes
                    and (count := sequence.last_cut(sequence.num_planned + count) - sequence.num_planned) <= 0
                ):
                    continue
                budget -= 0 if is_decoding else count
                chunks.append(self._take_chunk(sequence, count))
                if serial:
                    adapters.add(serial)
            if sequence.num_planned >= (sequence.num_published + 1) * PAGE_SIZE <= len(sequence.tokens):
                coming.add(sequence.page_key(sequence.num_published))
        return sorted(chunks, key=lambda chunk: chunk.sequence.adapter_serial) if adapters else chunks

    def commit(self, chunks: list[Chunk], results: list[Result]) -> list[tuple[Sequence, pb.Output]]:
        self._totals.steps += 1
        self._totals.computed_tokens += sum(chunk.end - chunk.start for chunk in chunks)
        outputs = [
            (chunk.sequence, self._commit_chunk(chunk, result))
            for chunk, result in zip(chunks, results, strict=True)
            if chunk.epoch == chunk.sequence.epoch
        ]
        return [(sequence, output) for sequence, output in outputs if output is not None]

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
        running = [bool(sequence.pages) for sequence in self.sequences[:]]
        load = pb.Load(
            running_sequences=sum(running),
            waiting_sequences=len(running) - sum(running),
            used_pages=len(self.pool.holders),
            cached_pages=len(self.pool.cached),
        )
        load.MergeFrom(self._totals)
        return load

    def _find_prefix(self, sequence: Sequence, coming: set[bytes]) -> list[int] | None:
        """The cached pages to start from, or None if a longer prefix is about to be there."""
        reusable = sequence.num_reusable_pages if self._prefix_caching else 0
        found = self.pool.find(map(sequence.page_key, range(reusable)))
        return None if len(found) < reusable and sequence.page_key(len(found)) in coming else found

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
        victims = [s for s in reversed(self.sequences) if s.pages and (s.is_paused or s.rank > taker.rank)]
        return sorted(victims, key=lambda s: not s.is_paused)

    def _preempt(self, sequence: Sequence) -> None:
        self._totals.preemptions += 1
        self._drop_pages(sequence)

    def _drop_pages(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages = array("i")
        sequence.num_published = sequence.num_planned = sequence.num_pending = 0
        sequence.epoch += 1
        sequence.awaits_pages |= sequence.is_exported and not sequence.num_generated

    def _take_chunk(self, sequence: Sequence, count: int) -> Chunk:
        start, end = sequence.num_planned, sequence.num_planned + count
        draws = end == sequence.length and sequence.max_new_tokens > 0
        scored = range(max(start + 1, sequence.next_scored), min(end + 1, sequence.num_prompt))
        sequence.num_planned = end
        sequence.num_pending += draws
        hidden = range(max(start, sequence.next_hidden), min(end, sequence.end_hidden))
        return Chunk(sequence, sequence.epoch, start, end, draws, scored, hidden)

    def _commit_chunk(self, chunk: Chunk, result: Result) -> pb.Output | None:
        sequence = chunk.sequence
        if result.error:
            return self.finish(sequence, *sequence.blame(result.error))
        while self._prefix_caching and (sequence.num_published + 1) * PAGE_SIZE <= chunk.end:
            self.pool.publish(sequence.pages[sequence.num_published], sequence.page_key(sequence.num_published))
            sequence.num_published += 1
        sequence.next_scored += len(chunk.scored)
        if result.hidden_states or result.pooled:
            sequence.next_hidden = chunk.hidden.stop
        sequence.num_pending -= chunk.draws

        reason = None
        for token in result.tokens:
            sequence.tokens.append(token.id)
            reason = sequence.stop_reasons.get(token.id)
        if not reason and chunk.end >= sequence.num_prompt and sequence.num_generated == sequence.max_new_tokens:
            reason = pb.FINISH_REASON_LENGTH
        if result.tokens and len(sequence.tokens) == sequence.long_after + 1:  # its keys were made for a short text
            self._drop_pages(sequence)
        if reason:
            output = self.finish(sequence, reason)
        elif result.tokens or result.prompt_tokens or result.hidden_states or result.pooled:
            output = pb.Output(id=sequence.request.id, cached_tokens=sequence.cached_tokens)
        else:
            return None
        output.prompt_tokens.extend(result.prompt_tokens)
        output.tokens.extend(result.tokens)
        output.hidden_states, output.pooled = result.hidden_states, result.pooled
        return output
