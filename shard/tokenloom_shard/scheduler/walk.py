"""One pass over the sequences in their order, which fills a step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from functools import cached_property

from tokenloom_proto.shares import FairQueue
from tokenloom_shard.scheduler.cache_manager import CacheManager
from tokenloom_shard.scheduler.running import RunningSet
from tokenloom_shard.scheduler.sequence import Sequence, State
from tokenloom_shard.scheduler.step_budget import StepBudget

MOST_HEAVY_STARTS = 8  # sequences with heavy draws that a step starts
MOST_REFUSALS = 8  # clients that a step tries, and that find no place or no pages
PASSING_RATIO = 2  # a prompt goes ahead of one that has begun only if that has this many times as much left


class Walk:
    """Goes through the clients' lines of sequences, and gives each sequence what the step has left for it.

    Once a sequence finds no place or no pages, nobody behind it in its line starts. The pages that come free are then
    its own: a later line can start a sequence only by displacing another.
    """

    def __init__(
        self,
        order: FairQueue[Sequence],
        running: RunningSet,
        cache: CacheManager,
        step: StepBudget,
        sitting_out: set[Sequence],
        begun: list[Sequence],
    ) -> None:
        """`begun` has the sequences whose prompts are partly computed. The walk adds those that it starts."""
        self.to_fetch: Sequence | None = None  # the sequence that it has made FETCHING
        self._order = order
        self._running = running
        self._cache = cache
        self._step = step
        self._sitting_out = sitting_out
        self._begun = begun
        self._is_line_open = True
        self._is_out_of_pages = False
        self._num_refusals = 0
        self._passed: list[Sequence] = []  # that have had their turn, and that `_coming` does not cover yet
        self._coming: defaultdict[int, set[bytes]] = defaultdict(set)

    def run(self) -> None:
        for line, num_running in self._order.lines():
            if self._step.is_full:
                break
            self._is_line_open = self._num_refusals < MOST_REFUSALS
            self._serve(line, num_running)

    def _serve(self, line: Iterable[Sequence], num_running_unseen: int) -> None:
        step = self._step
        for sequence in line:
            if step.is_full:
                break
            if sequence.allocation:
                num_running_unseen -= 1
            elif not (self._is_line_open and step.is_open_to_starts):
                if num_running_unseen:
                    continue
                break
            if sequence in self._sitting_out:
                continue
            if sequence.spec.adapter_serial and not step.has_adapter_slot_for(sequence):
                continue
            if sequence.allocation:
                self._continue(sequence)
            elif sequence.state is State.FETCHING:
                step.prompt_tokens_left = 0  # as if it computed, so nobody behind it takes the room that was made
            else:
                self._start(sequence)
            self._passed.append(sequence)

    def _continue(self, sequence: Sequence) -> None:
        """Give a running sequence its next chunk, if it wants one and can have the pages."""
        step = self._step
        num_wanted = sequence.num_wanted
        is_decoding = num_wanted == 1
        if not num_wanted or not (is_decoding or step.prompt_tokens_left):
            return
        if not is_decoding and self._must_await_lull(sequence):
            return
        if not self._running.grow(sequence, step.plan):
            self._run_out_of_pages(sequence)
        elif is_decoding:
            step.add_decode(sequence)
        else:
            step.add_prefill(sequence, is_small=self._would_slow_others(sequence))

    def _start(self, sequence: Sequence) -> None:
        """Admit a waiting sequence and give it its first chunk, unless it has a reason to wait longer."""
        step = self._step
        is_heavy = sequence.spec.has_heavy_draws
        if not sequence.num_wanted or (is_heavy and step.num_heavy_starts == MOST_HEAVY_STARTS):
            return
        if self._must_await_lull(sequence):
            self._is_line_open = False
            return
        if self._begun and not self._let_begun_prompts_go_first(sequence):
            return
        if not sequence.last_cut(step.prompt_tokens_left):  # it starts with a bidirectional span that is too long
            step.num_misfits += 1
            return
        if self._cache.would_reuse(sequence.prefix_keys, sequence.num_reusable, self._coming_pages()):
            return  # so sequences that arrive together compute their common prefix once
        if not self._has_place_for(sequence):
            self._close_line()
        elif not self._running.admit(sequence, step.plan, must_displace=self._is_out_of_pages):
            self._run_out_of_pages(sequence)
        elif sequence.state is State.FETCHING:
            self.to_fetch = sequence
            step.prompt_tokens_left = 0
        elif sequence.state is State.RUNNING:
            step.add_prefill(sequence, is_small=self._would_slow_others(sequence))
            if is_heavy:
                step.num_heavy_starts += 1
            if sequence.num_wanted > 1 and sequence not in self._begun:
                self._begun.append(sequence)

    def _must_await_lull(self, sequence: Sequence) -> bool:
        """Say whether it is background work that may compute no prompt now. Under load, only a guest does."""
        return self._would_slow_others(sequence) and self._order.path(sequence).root.guest is not sequence

    def _would_slow_others(self, sequence: Sequence) -> bool:
        """Say whether it is background work beside other work. A step's spare prompt tokens lengthen it for all."""
        if not sequence.spec.share.is_background:
            return False
        others = (other for other in self._running if not other.spec.share.is_background)
        return any(other in self._step.plan or other.num_wanted for other in others)

    def _let_begun_prompts_go_first(self, sequence: Sequence) -> bool:
        """Lend a waiting sequence's turn to the prompts behind it that have begun. Say whether any of it is left.

        So prompts of like length end one after the other, whoever owns them, and not all late.
        """
        step = self._step
        for begun in self._begun:
            is_passed = begun in step.plan or begun in self._sitting_out
            if is_passed or not begun.allocation or self._order.outranks(sequence, begun):
                continue
            match = self._cache.match_prefix(sequence.prefix_keys, sequence.num_reusable)
            is_far_shorter = PASSING_RATIO * (sequence.length - match.num_hit_tokens) < begun.num_wanted
            if is_far_shorter or not step.has_adapter_slot_for(begun):
                continue
            self._continue(begun)
            self._passed.append(begun)
            self._sitting_out.add(begun)  # when its own turn comes
            if step.is_full or not (self._is_line_open and step.is_open_to_starts):
                return False
        return step.has_adapter_slot_for(sequence)

    def _has_place_for(self, sequence: Sequence) -> bool:
        """Say whether it may start. More sequences than a step takes would only hold pages that others need to grow."""
        if len(self._running) < self._step.max_sequences or self._running.can_spare_pages_for(sequence):
            return True
        num_wanting = len(self._step.plan) + sum(other not in self._step.plan for other in self._wanting)
        return num_wanting < self._step.max_sequences or self._running.claims.to_place(sequence)

    @cached_property
    def _wanting(self) -> list[Sequence]:
        """The running sequences that want a place in the step, and had none when this was first asked."""
        unplanned = [each for each in self._running if each not in self._step.plan and each not in self._sitting_out]
        return [sequence for sequence in unplanned if sequence.num_wanted]

    def _run_out_of_pages(self, sequence: Sequence) -> None:
        self._close_line()
        # Background work may not take a paused sequence's pages, so it could keep everybody waiting for them.
        if not (sequence.spec.share.is_background and any(other.is_paused for other in self._running)):
            self._is_out_of_pages = True

    def _close_line(self) -> None:
        self._is_line_open = False
        self._num_refusals += 1

    def _coming_pages(self) -> Mapping[int, Set[bytes]]:
        """Give the keys, by page number, of what the sequences passed so far are about to add to the prefix cache."""
        for sequence in self._passed:
            if not sequence.allocation:
                continue
            num_known = min(sequence.num_planned, len(sequence.transcript.tokens))
            if page := self._cache.next_to_publish(sequence.allocation, num_known):
                self._coming[page.number].add(page.key)
            if sequence.allocation.state and (page := self._cache.next_snapshot(sequence.allocation)):
                self._coming[page.number].add(page.key)
        self._passed.clear()
        return self._coming
