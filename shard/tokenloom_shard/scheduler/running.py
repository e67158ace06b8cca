"""Who gets pages when they are short, and who gives them up."""

from collections.abc import Container, Iterator

from tokenloom_proto.shares import FairQueue
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_manager import Allocation, CacheManager
from tokenloom_shard.scheduler.claims import Claims
from tokenloom_shard.scheduler.sequence import Sequence, State

SEQUENCES_PER_SPARE_PAGE = 4  # running ones, for each page that a start leaves free for their growth


class RunningSet:
    """The sequences that hold pages. Nothing else gives a sequence an allocation or takes it away.

    Paused sequences give their pages up first. After them, one that starts may take only those on which it has a claim,
    and one that grows takes the weakest's. A preempted sequence keeps its place, so it resumes before newer equals
    start. No sequence loses its pages while it is in the step that is being planned.
    """

    def __init__(self, order: FairQueue[Sequence], cache: CacheManager, limits: pb.Limits, has_disk: bool) -> None:
        self.num_preemptions = 0
        self.num_prefix_hit_tokens = 0
        self.claims = Claims(order, limits)
        self._order = order
        self._cache = cache
        self._has_disk = has_disk
        self._sequences = order.running
        self._num_spare_pages = limits.num_pages  # that would be left if all grew to their greatest length
        self._stalled: list[Sequence] = []  # they could not grow, since the weakest was already in the step

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def can_spare_pages_for(self, sequence: Sequence) -> bool:
        """Say whether it could run to its end beside all the others, and nobody be preempted."""
        return self._most_pages(sequence) <= self._num_spare_pages

    def admit(self, sequence: Sequence, planned: Container[Sequence], must_displace: bool = False) -> bool:
        """Give a waiting sequence its cached prefix and the pages for the rest, or say that it does not fit.

        It `must_displace` another if the free pages are awaited by somebody ahead of it.
        If that prefix is shorter than expected, the pages are only freed for it, and it is FETCHING.
        """
        victims = self._victims(sequence, planned) if must_displace else []
        if must_displace and not victims:
            return False
        is_reserving = sequence.state is State.RESERVING
        resume_at = sequence.num_prompt if is_reserving else 0
        may_be_continued = sequence.spec.max_new_tokens > 0
        match = self._cache.match_prefix(sequence.prefix_keys, sequence.num_reusable, resume_at, may_be_continued)
        if not self._cache.could_fit(match, sequence.length):
            victims = victims or self._victims(sequence, planned)
            given_up = [victim.allocation for victim in victims if victim.allocation]
            if not given_up or not self._cache.could_fit(match, sequence.length, given_up):
                return False
        elif not victims and self._would_crowd(sequence, match):
            return False

        self._cache.hold(match)
        sequence.allocation = match
        if must_displace:
            self._displace(sequence, victims)
        while not self._cache.reserve(match, sequence.length):
            # Those first found stay its victims, or it could preempt some and still not fit.
            victims = [victim for victim in victims if victim.allocation] or self._victims(sequence, planned)
            if not victims:
                self.release(sequence)
                return False
            self._displace(sequence, victims)
        if match.num_hit_tokens < sequence.num_expected:
            self.release(sequence)
            sequence.state = State.FETCHING
            return True

        self._order.start(sequence)
        self._num_spare_pages -= self._most_pages(sequence)
        self.claims.settle(sequence, match.num_hit_tokens)
        sequence.state = State.RESERVED if is_reserving else State.RUNNING
        sequence.num_expected = 0
        sequence.num_planned = match.num_hit_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(match.num_hit_tokens, sequence.num_prompt)
        self.num_prefix_hit_tokens += match.num_hit_tokens
        return True

    def grow(self, sequence: Sequence, planned: Container[Sequence]) -> bool:
        """Give a running sequence the pages for its next chunk, or say no. If it is the weakest, it is preempted."""
        assert sequence.allocation
        while not self._cache.reserve(sequence.allocation, sequence.length):
            if sequence.spec.share.is_background:
                victim = self._order.weakest({other for other in self._sequences if other.spec.share.is_background})
                if victim is sequence:  # it waits for what comes free; if it began again, it might never get further
                    return False
            else:
                victim = self._order.weakest(self._paused() or self._sequences)
            if victim in planned:
                self._stalled.append(sequence)
                return False
            self.preempt(victim)
            if victim is sequence:
                return False
        return True

    def grow_stalled(self) -> None:
        """Before a step is planned, make room for the sequences that had to sit out the last one."""
        while self._stalled:
            sequence = self._stalled.pop()
            if sequence.allocation and sequence.num_wanted:
                self.grow(sequence, planned=())

    def preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self.release(sequence)
        if self._has_disk:  # which may still have what the prefix cache loses until it resumes
            sequence.num_expected = self._cache.match_prefix(sequence.prefix_keys, sequence.num_reusable).num_hit_tokens

    def release(self, sequence: Sequence) -> None:
        """Take away its pages, if it has any. What it had computed is lost, unless the prefix cache keeps it."""
        if not sequence.allocation:
            return
        self._cache.free(sequence.allocation)
        if sequence in self._sequences:
            self._order.stop(sequence)
            self._num_spare_pages += self._most_pages(sequence)
        sequence.allocation = None
        sequence.num_reached = max(sequence.num_reached, sequence.num_planned)
        sequence.set_back(0)
        if sequence.state is State.RUNNING:
            sequence.state = State.WAITING
        elif sequence.state is State.RESERVED:
            sequence.state = State.BLOCKED  # until its transfer notices

    def _most_pages(self, sequence: Sequence) -> int:
        return self._cache.most_pages(sequence.num_prompt + sequence.spec.max_new_tokens)

    def _would_crowd(self, taker: Sequence, match: Allocation) -> bool:
        """Say whether a sequence fits so narrowly that the others' growth would soon cost one of them its pages."""
        margin = len(self._sequences) // SEQUENCES_PER_SPARE_PAGE
        if self.can_spare_pages_for(taker) or self._cache.could_fit(match, taker.length, margin=margin):
            return False
        return not (self._paused() or self.claims.to_place(taker))

    def _paused(self) -> set[Sequence]:
        return {sequence for sequence in self._sequences if sequence.is_paused}

    def _victims(self, taker: Sequence, planned: Container[Sequence]) -> list[Sequence]:
        """List all that would give way to a sequence that starts."""
        if taker.spec.share.is_background:
            return []
        victims = self._paused() | self.claims.by_priority(taker) | self.claims.by_share(taker)
        return [victim for victim in victims if victim not in planned]

    def _displace(self, taker: Sequence, victims: list[Sequence]) -> None:
        """Preempt one of a sequence's victims: a paused one, or else one that it outranks, or else a peer's."""
        paused = {victim for victim in victims if victim.is_paused}
        unpaid = paused or {victim for victim in victims if self._order.outranks(taker, victim)}
        victim = self._order.weakest(unpaid or set(victims))
        if not unpaid:
            self.claims.paid_for(victim)
        self.preempt(victim)
