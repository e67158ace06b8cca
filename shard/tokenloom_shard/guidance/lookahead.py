"""Follows a grammar past a sequence's last token, to give each draft the mask that it would have had as a token.

This happens before the step, and only with quick masks. So a chunk that has drafts is never late, and a slow grammar
costs the other sequences no more than it does without drafts.
"""

import time
from array import array
from dataclasses import dataclass

from tokenloom_shard.guidance.grammars import Constraint, Mask
from tokenloom_shard.guidance.guide import Guide
from tokenloom_shard.guidance.masks import QUICK_S

LOOKAHEAD_S = 0.02  # of CPU time, that a step spends on masks before it is launched
REPAID_S = 0.001  # a draft's slow mask is paid off at this rate by the tokens that then go without drafts


@dataclass
class MaskBudget:
    """The time that is left for all of one step's lookaheads."""

    left_s: float

    def advance(self, constraint: Constraint, tokens: "array[int]") -> float:
        """Advance the constraint at this budget's expense, and give the seconds that it took."""
        start = time.thread_time()
        constraint.advance(tokens)
        cost_s = time.thread_time() - start
        self.left_s -= cost_s
        return cost_s


class Lookahead:
    """Walks a copy of one sequence's constraint along its drafts, and leaves their masks with its guide."""

    def __init__(self, guide: Guide, constraint: Constraint, budget: MaskBudget) -> None:
        self.mask: Mask = constraint.next_mask  # of the next draft
        self._guide = guide
        self._constraint = constraint
        self._branch: Constraint | None = None  # made for the first draft, since most steps have none
        self._budget = budget
        guide.draft_masks.clear()

    def take(self, token: int) -> bool:
        """Go on by a draft. Say no if the grammar forbids it or has ended, or if the next mask cannot be had."""
        if self.mask.is_complete or not self.mask.allows(token) or self._budget.left_s <= 0:
            return False
        self._branch = self._branch or self._constraint.branch()
        cost_s = self._budget.advance(self._branch, array("i", [token]))
        if cost_s >= QUICK_S:  # a wrong guess could lead here at every step, which the sequence itself never pays for
            self._guide.looks_ahead_from = self._constraint.num_read + round(cost_s / REPAID_S)
        if self._branch.problem:
            return False
        self.mask = self._branch.next_mask
        self._guide.draft_masks.append(self.mask)
        return True


def look_ahead(guide: Guide, tokens: "array[int]", num_prompt: int, budget: MaskBudget) -> Lookahead | None:
    """Bring a grammar up to its sequence's last token, and start from there. Give None if it is to have no drafts."""
    constraint = guide.constraint
    assert constraint
    is_slow = constraint.advancing is not None or constraint.last_cost_s >= QUICK_S
    if is_slow or budget.left_s <= 0 or len(tokens) - num_prompt < guide.looks_ahead_from:
        return None
    if unread := tokens[num_prompt + constraint.num_read :]:
        budget.advance(constraint, unread)
    if constraint.problem or constraint.last_cost_s >= QUICK_S:
        return None
    return Lookahead(guide, constraint, budget)


def is_being_forced(guide: Guide) -> bool:
    """Say whether the grammar forced the token that is being drawn. Forced tokens come in runs."""
    constraint = guide.constraint
    return constraint is not None and not guide.is_late and constraint.next_mask.forced_token is not None
