"""Plans each step, and commits its results."""

from array import array
from collections.abc import Container, Hashable, Set

from tokenloom_proto.shares import FairQueue
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_manager import CacheManager
from tokenloom_shard.scheduler.chunk import Chunk, ChunkResult
from tokenloom_shard.scheduler.running import RunningSet
from tokenloom_shard.scheduler.sequence import Sequence, State
from tokenloom_shard.scheduler.step_budget import Plan, StepBudget
from tokenloom_shard.scheduler.walk import Walk

MOST_HEAVY = 32  # running sequences with heavy draws in one step; if there are more, they alternate
CHARGE_EVERY = 8  # tokens that a sequence draws; to charge its share for each would slow a step


class Planner:
    """Owns the sequences from `add` to `finish`, and is the only way in which others change them.

    A step may be planned before the one ahead of it is committed. Steps run in order, so a page that changes hands is
    written by its new holder only after its old holder's last step.
    """

    def __init__(self, cache: CacheManager, limits: pb.Limits, has_disk: bool = False) -> None:
        self.cache = cache
        self.to_fetch: Sequence | None = None  # the sequence that the last plan has made FETCHING
        self.order: FairQueue[Sequence] = FairQueue(can_be_served=lambda sequence: sequence.num_wanted > 0)
        self._limits = limits
        self._running = RunningSet(self.order, cache, limits, has_disk)
        self._begun: list[Sequence] = []  # those whose prompts earlier steps have left unfinished
        self._heavy: set[Sequence] = set()  # those with heavy draws
        self._num_steps = 0
        self._totals = pb.Load()

    @property
    def sequences(self) -> list[Sequence]:
        """All that have not finished, in the order in which they are served."""
        return list(self.order)

    def add(self, sequence: Sequence) -> None:
        sequence.served_at = self._num_steps
        self.order.add(sequence, sequence.spec.share)
        if sequence.spec.has_heavy_draws:
            self._heavy.add(sequence)
        self.cache.hash_ahead(sequence.prefix_keys)

    def plan(self, held_back: Set[Sequence] = frozenset()) -> Plan:
        """Serve the sequences in order: a token for each that decodes, and prompt chunks while the budget lasts."""
        self.cache.release_sources()
        self._running.grow_stalled()
        step = StepBudget(self._limits, self.cache)
        walk = Walk(self.order, self._running, self.cache, step, {*self._resting(), *held_back}, self._begun)
        walk.run()
        self.to_fetch = walk.to_fetch
        if self._begun:
            self._begun = [sequence for sequence in self._begun if sequence.allocation and sequence.num_wanted > 1]
        return step.to_plan()

    def commit(self, plan: Plan, results: list[ChunkResult]) -> list[tuple[Sequence, pb.Output]]:
        """Take in a step's results, and give the outputs that are to be sent."""
        self._num_steps += 1
        num_computed = sum([chunk.end - chunk.start for chunk in plan.values()])
        self._totals.computed_tokens += num_computed
        self._running.claims.earn(num_computed)
        self.cache.release_sources(plan.values())
        outputs = []
        for (sequence, chunk), result in zip(plan.items(), results, strict=True):
            if chunk.is_void:
                continue
            output = self._commit_chunk(sequence, chunk, result)
            if output is not None:
                outputs.append((sequence, output))
        return outputs

    def finish(self, sequence: Sequence, reason: pb.FinishReason, message: str = "") -> pb.Output:
        """End a sequence, and give its last output. This is the one way out, whatever the cause."""
        self._running.release(sequence)
        self._running.claims.settle(sequence, num_kept=0)
        if sequence.num_uncharged:
            self._charge_draws(sequence)
        self.order.remove(sequence)
        self._heavy.discard(sequence)
        sequence.state = State.FINISHED
        finish = pb.Finish(reason=reason, message=message)
        return pb.Output(id=sequence.spec.id, cached_tokens=sequence.cached_tokens, finish=finish)

    def allow(self, sequence: Sequence, allowance: int) -> None:
        if not sequence.spec.is_exported:
            sequence.allowance = max(sequence.allowance, allowance)

    def block(self, sequence: Sequence) -> None:
        """Keep a waiting sequence from starting, until `unblock`."""
        assert sequence.state is State.WAITING
        sequence.state = State.BLOCKED

    def expect_prefix(self, sequence: Sequence, num_tokens: int) -> None:
        """If the prefix cache has fewer of a sequence's tokens when its turn comes, it is FETCHING until `unblock`."""
        sequence.num_expected = num_tokens

    def unblock(self, sequence: Sequence) -> None:
        """Let a sequence wait for a step like any other, and compute its prompt here. Reserved pages go back."""
        self._running.release(sequence)
        sequence.state = State.WAITING

    def accept_prefill(self, sequence: Sequence, first: pb.Output) -> pb.Output:
        """Give a blocked sequence the first token that a prefill group drew for it. That may end it."""
        sequence.accept_prefill([token.id for token in first.tokens])
        reason = sequence.finish_reason()
        output = self.finish(sequence, reason) if reason else pb.Output(id=sequence.spec.id)
        output.tokens.extend(first.tokens)
        return output

    def queue_for_import(self, sequence: Sequence) -> None:
        """Let a blocked sequence queue for pages. It is RESERVED once it has them, until `mark_computed`."""
        sequence.state = State.RESERVING

    def mark_computed(self, sequence: Sequence) -> None:
        """Let a sequence run, now that its reserved pages hold its prompt."""
        assert sequence.state is State.RESERVED
        sequence.num_planned = max(sequence.num_planned, sequence.num_prompt)
        sequence.state = State.RUNNING

    def make_room_for_drafts(self, sequence: Sequence, chunk: Chunk, count: int) -> int:
        """Say how many of `count` drafts can follow a chunk that draws. Nobody is preempted for them."""
        if chunk.end > len(sequence.transcript.tokens):  # it ends with a token that only the device knows
            return 0
        assert sequence.allocation
        return self.cache.reserve_drafts(sequence.allocation, chunk.end, min(count, sequence.draft_room))

    def add_drafts(self, sequence: Sequence, chunk: Chunk, drafts: "array[int]") -> None:
        """Lengthen a chunk by drafts. Its sequence is not planned again until the chunk is committed."""
        chunk.drafts = drafts
        chunk.num_draws += len(drafts)
        chunk.end += len(drafts)
        sequence.num_planned = chunk.end

    def preempt_paused(self, owners: Container[Hashable]) -> None:
        for sequence in list(self._running):
            if sequence.is_paused and sequence.spec.owner in owners:
                self._running.preempt(sequence)

    def start_afresh(self) -> None:
        """Forget all that has been computed, since the weights have changed."""
        for sequence in self.order:
            self._running.release(sequence)
        self.cache.forget_prefixes()

    def load(self) -> pb.Load:
        """Report the counts of sequences, pages and tokens. Any thread may call this."""
        num_running = len(self._running)
        load = pb.Load(
            steps=self._num_steps,
            running_sequences=num_running,
            waiting_sequences=max(0, len(self.order) - num_running),
            prefix_hit_tokens=self._running.num_prefix_hit_tokens,
            preemptions=self._running.num_preemptions,
        )
        load.MergeFrom(self.cache.usage())
        load.MergeFrom(self._totals)
        return load

    def _resting(self) -> list[Sequence]:
        """Choose the heavy sequences that sit out the next step: among equals, those that drew most recently."""
        if len(self._heavy) <= MOST_HEAVY:
            return []
        heavy = [sequence for sequence in self._running if sequence in self._heavy and sequence.num_wanted]
        heavy.sort(key=lambda sequence: (self.order.standing(sequence), sequence.served_at))
        return heavy[MOST_HEAVY:]

    def _commit_chunk(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> pb.Output | None:
        assert sequence.allocation
        if result.is_late:
            sequence.set_back(chunk.start)
            if not self.cache.can_go_on_from(sequence.allocation, chunk.start):
                self._running.release(sequence)
            return None
        if chunk.drafts:
            self._totals.drafted_tokens += len(chunk.drafts)
            self._totals.accepted_tokens += sequence.keep_accepted_drafts(chunk, result)
        if result.failure is not None:
            return self.finish(sequence, result.failure.reason, result.failure.message)

        self.cache.commit(sequence.allocation, chunk.end)
        was_long = sequence.transcript.is_long
        sequence.accept(chunk, result)
        num_drawn = len(result.tokens)
        if num_drawn:
            sequence.served_at = self._num_steps
        if chunk.end - chunk.start > num_drawn:
            self._charge_prompt(sequence, chunk)
        else:
            sequence.num_uncharged += num_drawn
            if sequence.num_uncharged >= CHARGE_EVERY:
                self._charge_draws(sequence)
        has_become_long = sequence.transcript.is_long and not was_long  # its keys were rotated for a short sequence
        if has_become_long or (chunk.drafts and not self.cache.can_go_on_from(sequence.allocation, chunk.end)):
            self._running.release(sequence)
        return self._output(sequence, chunk, result)

    def _charge_prompt(self, sequence: Sequence, chunk: Chunk) -> None:
        """Charge a sequence's share for the tokens of a chunk that it had not had before. Cached tokens are free."""
        first_new = min(max(chunk.start, sequence.num_reached), chunk.end)
        if first_new > chunk.start:
            self.order.charge_repeated(sequence, first_new - chunk.start)
        self.order.charge(sequence, chunk.end - first_new, is_prompt=True)

    def _charge_draws(self, sequence: Sequence) -> None:
        self.order.charge(sequence, sequence.num_uncharged)
        sequence.num_uncharged = 0

    def _output(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> pb.Output | None:
        """Build the output of a committed chunk, if it yields anything, and finish its sequence if that is all."""
        is_at_end = chunk.end >= sequence.num_prompt and (result.tokens or not sequence.spec.max_new_tokens)
        reason = sequence.finish_reason() if is_at_end else None
        if reason:
            output = self.finish(sequence, reason)
        elif result.tokens or result.prompt_tokens or result.hidden_states or result.pooled:
            output = pb.Output(id=sequence.spec.id, cached_tokens=sequence.cached_tokens)
        else:
            return None
        output.tokens.extend(result.tokens)
        if result.prompt_tokens:
            output.prompt_tokens.extend(result.prompt_tokens)
        if result.hidden_states or result.pooled:
            output.hidden_states = result.hidden_states
            output.pooled = result.pooled
        return output
