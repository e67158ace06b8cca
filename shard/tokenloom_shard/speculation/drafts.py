"""One sequence's drafts for one step."""

from array import array
from collections.abc import Iterable

from torch import Tensor

from tokenloom_shard.guidance.lookahead import Lookahead
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.sampling.draws import draw_tokens
from tokenloom_shard.sampling.sampler import Sampler
from tokenloom_shard.sampling.state import Draw
from tokenloom_shard.scheduler.sequence import Sequence


class Drafts:
    """Collects a drafter's guesses. Under a grammar it ends at one that is forbidden, and adds the forced tokens.

    So `tokens` may have some before the first guess, and may grow by several with each.
    """

    def __init__(self, room: int, most_guesses: int, lookahead: Lookahead | None = None) -> None:
        self.tokens = array("i")
        self.guessed: list[int] = []  # the indices of the tokens that were not forced
        self.room = room  # the most tokens
        self._most_guesses = most_guesses
        self._lookahead = lookahead
        self._is_cut = False
        self._add_forced()

    @property
    def wants_guess(self) -> bool:
        return self._has_room and len(self.guessed) < self._most_guesses

    def guess(self, token: int) -> None:
        """Add a guess at what follows `tokens`, while one is wanted."""
        if self._add(token):
            self.guessed.append(len(self.tokens) - 1)
            self._add_forced()

    def follow(self, continuation: Iterable[int]) -> None:
        """Take guesses from a text that was guessed without the grammar, for as long as the two agree."""
        for index, token in enumerate(continuation):
            if index == len(self.tokens) and self.wants_guess:
                self.guess(token)
            if index == len(self.tokens) or self.tokens[index] != token:
                return

    @property
    def _has_room(self) -> bool:
        return not self._is_cut and len(self.tokens) < self.room

    def _add(self, token: int) -> bool:
        if self._lookahead and not self._lookahead.take(token):
            self._is_cut = True
            return False
        self.tokens.append(token)
        return True

    def _add_forced(self) -> None:
        while self._lookahead and self._has_room:
            token = self._lookahead.mask.forced_token
            if token is None:
                return
            self._add(token)


def draw_guesses(kernels: Kernels, sampler: Sampler, logits: Tensor, wanted: dict[Sequence, Drafts]) -> list[Sequence]:
    """Draw a guess from each row as its sequence itself would, and give the sequences for which that worked."""
    draws = [Draw(sampler.state_of(sequence.transcript), drafts.tokens) for sequence, drafts in wanted.items()]
    _, wait = draw_tokens(kernels, logits, draws, with_logprobs=False)
    guessed_for = []
    for (sequence, drafts), token in zip(wanted.items(), wait(), strict=True):
        if token is not None:
            drafts.guess(token.id)
            guessed_for.append(sequence)
    return guessed_for
