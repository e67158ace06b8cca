"""What a waiting sequence may take from those that run: a place in the step, or their pages."""

from tokenloom_proto.shares import FairQueue
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.sequence import Sequence, State

LEAD_TOKENS = 512  # by which a peer must be ahead before it loses pages for fairness' sake
TOKENS_PER_LOST_TOKEN = 50  # so that at most 2% of all tokens are computed again for fairness' sake
MOST_SAVED_TOKENS = 4096  # of that allowance. Half of it is kept for those who run nothing yet


class Claims:
    """Judges a waiting sequence's claims, and keeps account of the work that they have cost.

    Being first in the order only gives a sequence what comes free. To displace another it needs a higher priority, or
    a peer that has been served more and also runs more. The order changes all the time, but that seldom does.
    """

    def __init__(self, order: FairQueue[Sequence], limits: pb.Limits) -> None:
        self._order = order
        self._half_step = limits.max_batch_size / 2
        self._saved: float = MOST_SAVED_TOKENS  # tokens that may yet be lost
        self._lost: dict[Sequence, int] = {}  # by each victim that has not resumed

    def to_place(self, taker: Sequence) -> bool:
        """Say whether it may start although the running sequences fill the step. Those left out keep their pages."""
        for lead in self._order.leads_over(taker, 0):
            num_running = len(lead.running)
            if _runs_far_more(num_running, lead.num_own) or num_running >= self._half_step > lead.num_own:
                return True
        return bool(self.by_priority(taker) or self.by_share(taker))

    def by_priority(self, taker: Sequence) -> set[Sequence]:
        """Give the running sequences whose pages it may take because it outranks them."""
        return set() if taker.spec.share.is_background else self._order.outranked_by(taker)

    def by_share(self, taker: Sequence) -> set[Sequence]:
        """Give the running sequences whose pages it may take for fairness' sake. Each must then be `paid_for`."""
        victims: set[Sequence] = set()
        if self._saved <= 0 or taker.spec.share.is_background:
            return victims
        may_even_out = self._saved > MOST_SAVED_TOKENS / 2
        for lead in self._order.leads_over(taker, LEAD_TOKENS):
            if not lead.num_own or (may_even_out and _runs_far_more(len(lead.running), lead.num_own)):
                victims.update(filter(_is_decoding, lead.running))
        return {victim for victim in victims if not self._order.outranks(victim, taker)}

    def paid_for(self, victim: Sequence) -> None:
        """Count all that a victim has computed as lost, until `settle` knows better."""
        self._lost[victim] = victim.num_planned
        self._saved -= victim.num_planned

    def settle(self, sequence: Sequence, num_kept: int) -> None:
        """Note that a sequence has resumed with so many tokens from the prefix cache, or has ended."""
        self._save(min(num_kept, self._lost.pop(sequence, 0)))

    def earn(self, num_computed: int) -> None:
        if self._saved < MOST_SAVED_TOKENS:
            self._save(num_computed / TOKENS_PER_LOST_TOKEN)

    def _save(self, num_tokens: float) -> None:
        self._saved = min(self._saved + num_tokens, MOST_SAVED_TOKENS)


def _runs_far_more(num_running: int, num_own: int) -> bool:
    return num_running >= 2 * (num_own + 1)


def _is_decoding(sequence: Sequence) -> bool:
    """A prompt is left to end, or two long ones could undo each other for ever. So is a transfer."""
    return sequence.state is State.RUNNING and sequence.num_wanted == 1 and sequence.num_generated > 0
