"""Decides which chunks of a step get drafts, and how many.

A draft is kept only if the model draws the same token there, so nothing in this package can change an answer.
"""

from abc import ABC, abstractmethod

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance import lookahead
from tokenloom_shard.sampling.sampler import Sampler
from tokenloom_shard.scheduler.cache_layout import most_step_tokens
from tokenloom_shard.scheduler.chunk import Chunk
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.scheduler.step_budget import Plan
from tokenloom_shard.speculation.drafts import Drafts

STEP_TOKENS = {"cpu": 48, "cuda": 256}  # drafts fill a step up to this size
WEIGHTS_TOKENS = {"cpu": 9, "cuda": 64}  # a step costs its own tokens plus about this many, for reading the weights


class Drafter(ABC):
    """Guesses sequences' next tokens. It reads the sequences, and keeps what it learns of them to itself."""

    @abstractmethod
    def num_likely(self, sequence: Sequence, most: int, least_chance: float) -> int:
        """Say how many drafts, up to `most`, are each accepted with at least that chance, going by recent ones."""

    @abstractmethod
    def draft(self, wanted: dict[Sequence, Drafts]) -> None:
        """Add guesses to each sequence's drafts, while they want some. `num_likely` has just been asked about each."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """Drop what is known of a sequence that has finished, if anything is."""


class Speculator:
    """Fills the spare room of small steps with a drafter's guesses, as far as they are likely to pay.

    Tokens that a grammar forces always pay, and need no drafter.
    """

    def __init__(self, drafter: Drafter, most_drafts: int, limits: pb.Limits, device: str) -> None:
        self.drafter = drafter
        self._most_drafts = most_drafts
        self._step_tokens = min(STEP_TOKENS[device], most_step_tokens(limits))
        self._weights_tokens = WEIGHTS_TOKENS[device]

    def draft(self, planner: Planner, plan: Plan, sampler: Sampler) -> bool:
        """Add drafts to decoding chunks. Say whether any are worth it, even if they have to wait for a commit."""
        num_tokens = sum(chunk.num_tokens for chunk in plan.values())
        most = min(self._most_drafts, (self._step_tokens - num_tokens) // len(plan))
        if most <= 0:
            return False
        # A draft costs one token's work. If it is accepted, it saves its sequence's share of a step.
        least_chance = (len(plan) + 1) / (num_tokens + 1 + self._weights_tokens)

        is_worth_it = False
        budget = lookahead.MaskBudget(lookahead.LOOKAHEAD_S)
        drafts: dict[Sequence, Drafts] = {}
        for sequence, chunk in plan.items():
            is_decoding = chunk.num_draws == 1 and chunk.num_tokens == 1
            if not is_decoding or not sequence.may_draft:
                continue
            num_likely = self.drafter.num_likely(sequence, most, least_chance)
            is_worth_it |= num_likely > 0
            guide = sampler.state_of(sequence.transcript).guide
            if _awaits_its_token(chunk):
                is_worth_it |= guide is not None and lookahead.is_being_forced(guide)
                continue
            ahead = None
            if guide and guide.constraint:
                ahead = lookahead.look_ahead(guide, sequence.transcript.tokens, sequence.num_prompt, budget)
                if not ahead:
                    continue
            if num_likely or (ahead and ahead.mask.forced_token is not None):
                is_worth_it = True
                room = planner.make_room_for_drafts(sequence, chunk, most if ahead else num_likely)
                drafts[sequence] = Drafts(room, num_likely, ahead)

        if wanted := {sequence: each for sequence, each in drafts.items() if each.wants_guess}:
            self.drafter.draft(wanted)
        for sequence, each in drafts.items():
            if each.tokens:
                planner.add_drafts(sequence, plan[sequence], each.tokens)
        return is_worth_it


def _awaits_its_token(chunk: Chunk) -> bool:
    """Say whether the chunk ends with a token that only the device knows yet."""
    return chunk.end > len(chunk.transcript.tokens)
