"""Decides which chunks of a step get drafts, and how many.

A draft is kept only if the model draws the same token there, so nothing in this package can change an answer.
"""

from abc import ABC, abstractmethod
from array import array

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.planner import Chunk, Planner
from tokenloom_shard.scheduler.sequence import Sequence

STEP_TOKENS = {"cpu": 48, "cuda": 256}  # drafts fill a step up to this size
WEIGHTS_TOKENS = {"cpu": 9, "cuda": 64}  # a step costs its own tokens plus about this many, for reading the weights


class Drafter(ABC):
    """It keeps what it knows of a sequence in `Sequence.drafting`."""

    @abstractmethod
    def num_likely(self, sequence: Sequence, most: int, least_chance: float) -> int:
        """How many drafts, up to `most`, are each accepted with at least that chance, going by recent ones."""

    @abstractmethod
    def draft(self, counts: dict[Sequence, int]) -> "list[array[int]]":
        """At most that many tokens for each sequence, which has pages for them."""


class Speculator:
    def __init__(self, drafter: Drafter, most_drafts: int, limits: pb.Limits, device: str) -> None:
        self.drafter = drafter
        self._most_drafts = most_drafts
        self._step_tokens = min(STEP_TOKENS[device], limits.max_batch_prefill_tokens + limits.max_batch_size)
        self._weights_tokens = WEIGHTS_TOKENS[device]

    def draft(self, planner: Planner, chunks: list[Chunk]) -> bool:
        """Add drafts to decoding chunks. Says whether any are worth it, even if they have to wait for a commit."""
        tokens = sum([chunk.end - chunk.start for chunk in chunks])
        if (most := min(self._most_drafts, (self._step_tokens - tokens) // len(chunks))) <= 0:
            return False
        # A draft costs one token's work. If it is accepted, it saves its sequence's share of a step.
        least_chance = (len(chunks) + 1) / (tokens + 1 + self._weights_tokens)
        is_worth_it, chosen, counts = False, [], {}
        for chunk in chunks:
            is_decoding = chunk.draws and chunk.end - chunk.start == 1 and chunk.sequence.may_draft
            if is_decoding and (count := self.drafter.num_likely(chunk.sequence, most, least_chance)):
                is_worth_it = True
                if count := planner.make_room(chunk, count):
                    chosen.append(chunk)
                    counts[chunk.sequence] = count
        for chunk, drafts in zip(chosen, self.drafter.draft(counts) if counts else [], strict=True):
            planner.add_drafts(chunk, drafts)
        return is_worth_it
