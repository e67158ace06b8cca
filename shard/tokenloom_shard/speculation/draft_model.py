"""Drafts with a small model, which draws as the sequence itself does: same settings, seed and position.

It reads a sequence only when it is to draft for it, so it costs nothing while the batch is large.
"""

import math
from array import array
from collections.abc import Container

from torch.nn import functional

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.runner.warm_up import warm_up
from tokenloom_shard.sampling.draws import draw_tokens
from tokenloom_shard.sampling.state import Draw
from tokenloom_shard.scheduler.cache_manager import Allocation, CacheManager
from tokenloom_shard.scheduler.chunk import Chunk
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript
from tokenloom_shard.speculation.speculator import Drafter

FIRST_HITS = 3.2  # what is assumed of a sequence at first, and after each rest
FIRST_TRIES = 4
MEMORY = 0.9  # what a step's outcome still counts after the next
SHORTEST_REST = 8  # tokens
LONGEST_REST = 512
HIGHEST_COST = 0.5  # a model that is named gets its chance, however large
UNREAD_PER_TOKEN = 16  # a text is not worth reading if it is this much longer than what may still be generated


class AcceptanceRate:
    """Estimates how often one sequence's drafts are accepted, and rests the drafter while that is too seldom."""

    def __init__(self) -> None:
        self._hits: float = FIRST_HITS
        self._tries: float = FIRST_TRIES
        self._next_rest = SHORTEST_REST
        self._rests_until = 0  # a length of the sequence

    def record(self, num_hits: int, num_tries: int) -> None:
        self._hits = MEMORY * self._hits + num_hits
        self._tries = MEMORY * self._tries + num_tries
        self._next_rest = max(SHORTEST_REST, self._next_rest - num_hits)

    def num_likely(self, length: int, most: int, least_chance: float) -> int:
        if length < self._rests_until:
            return 0
        chance = self._hits / self._tries
        if chance >= least_chance:
            return sum(chance**count >= least_chance for count in range(1, most + 1))
        is_batch_to_blame = least_chance > FIRST_HITS / FIRST_TRIES
        if not is_batch_to_blame:
            self._rest(length)
        return 0

    def _rest(self, length: int) -> None:
        """Each rest is longer than the last, unless hits come between."""
        self._rests_until = length + self._next_rest
        self._next_rest = min(2 * self._next_rest, LONGEST_REST)
        self._hits = FIRST_HITS
        self._tries = FIRST_TRIES


class DraftState:
    """A sequence as the draft model has it: plain text, with no adapter, and with placeholders for media."""

    def __init__(self, sequence: Sequence) -> None:
        self.transcript = Transcript(sequence.transcript.tokens, PromptLayout(sequence.num_prompt))
        self.rate = AcceptanceRate()
        self.allocation: Allocation | None = None
        self.num_computed = 0  # tokens of the sequence whose keys and values the allocation holds
        self.drafts = array("i")  # the last ones, which followed the computed tokens

    def learn(self) -> None:
        """See what became of the last drafts."""
        came = self.transcript.tokens[self.num_computed : self.num_computed + len(self.drafts)]
        if came:
            num_hits = next((index for index, token in enumerate(came) if token != self.drafts[index]), len(came))
            self.rate.record(num_hits, min(num_hits + 1, len(came)))
            self.num_computed += min(num_hits, len(self.drafts) - 1)  # the last draft was never computed
        self.drafts = array("i")


class ModelDrafter(Drafter):
    """Owns the draft model's runner and its KV cache, which has as many pages as the target's and a prefix cache too.

    If those pages run out, sequences that are not being drafted for lose theirs. If that is not enough, a sequence
    gets no drafts.
    """

    def __init__(
        self, network: NativeNetwork, target: Runner, limits: pb.Limits, cost: float = 0, prefix_caching: bool = True
    ) -> None:
        """`cost` is that of one of its steps, as a share of one of the target's."""
        self._limits = pb.Limits()
        self._limits.CopyFrom(limits)
        self._limits.max_batch_adapters = 0
        self._limits.max_total_tokens = min(limits.max_total_tokens, network.context_length)
        self._runner = Runner(network, self._limits)
        if isinstance(network.kernels.device, Gpu):
            warm_up(self._runner, self._limits)
        self._cache = CacheManager(self._runner.cache.layout, self._limits, prefix_caching)
        self._target_sampler = target.sampler
        self._missing_logits = target.network.config.vocab_size - network.config.vocab_size  # either may have padding
        self._cost = min(cost, HIGHEST_COST)
        self._states: dict[Sequence, DraftState] = {}

    def num_likely(self, sequence: Sequence, most: int, least_chance: float) -> int:
        if sequence not in self._states:
            self._states[sequence] = DraftState(sequence)
        state = self._states[sequence]
        state.learn()
        length = len(sequence.transcript.tokens)
        room = self._limits.max_total_tokens - length
        if room <= 0:
            return 0
        count = state.rate.num_likely(length, min(most, room), least_chance + self._cost)
        if not count:
            return 0
        if not state.allocation:
            state.allocation = self._cache.match_prefix(sequence.prefix_keys, length - 1)
            self._cache.hold(state.allocation)
            state.num_computed = state.allocation.num_hit_tokens
        tokens_left = sequence.spec.max_new_tokens - sequence.num_generated
        return 0 if length - state.num_computed > UNREAD_PER_TOKEN * tokens_left else count

    def draft(self, counts: dict[Sequence, int]) -> "list[array[int]]":
        """Read what is new, and then draw draft after draft. A sequence with more to read than a step holds waits."""
        chunks = self._plan_reading(counts)
        readers = list(chunks)
        while chunks:
            drafted = self._step(chunks)
            chunks = {
                sequence: self._next_chunk(chunks[sequence], self._states[sequence].drafts)
                for sequence in drafted
                if len(self._states[sequence].drafts) < counts[sequence]
            }
        for sequence in readers:
            self._commit(self._states[sequence])
        return [self._states[sequence].drafts for sequence in counts]

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._states:
            self._free(self._states.pop(sequence))

    def _plan_reading(self, counts: dict[Sequence, int]) -> dict[Sequence, Chunk]:
        chunks = {}
        prompt_tokens_left = self._limits.max_batch_prefill_tokens
        for sequence, count in counts.items():
            state = self._states[sequence]
            assert state.allocation
            length = len(state.transcript.tokens)
            start = self._commit(state)
            if not self._reserve(state.allocation, length + count - 1, counts):  # the last draft is not computed
                self._free(state)
                continue
            end = min(length, start + 1 + prompt_tokens_left)
            prompt_tokens_left -= end - start - 1
            state.num_computed = end
            num_draws = 1 if end == length else 0
            chunks[sequence] = Chunk(state.transcript, state.allocation.tables, start, end, num_draws)
        return chunks

    def _commit(self, state: DraftState) -> int:
        """Commit what is computed, and give the position from which it goes on. The last token is read to draw from."""
        assert state.allocation
        position = min(state.num_computed, len(state.transcript.tokens) - 1)
        self._cache.commit(state.allocation, position)
        return position

    def _reserve(self, allocation: Allocation, length: int, drafted_for: Container[Sequence]) -> bool:
        if self._cache.reserve(allocation, length):
            return True
        for sequence, other in reversed(self._states.items()):
            if other.allocation and sequence not in drafted_for:
                self._free(other)
                if self._cache.reserve(allocation, length):
                    return True
        return False

    def _free(self, state: DraftState) -> None:
        if state.allocation:
            self._cache.free(state.allocation)
            state.allocation = None

    def _next_chunk(self, last: Chunk, drafts: "array[int]") -> Chunk:
        return Chunk(last.transcript, last.page_tables, last.end, last.end + 1, num_draws=1, drafts=drafts[-1:])

    def _step(self, chunks: dict[Sequence, Chunk]) -> list[Sequence]:
        """Run the chunks, and give the sequences that have got another draft."""
        hidden = self._runner.forward(list(chunks.values()))
        drawing = [sequence for sequence, chunk in chunks.items() if chunk.num_draws]
        if not drawing:
            return []
        logits = self._runner.network.logits(hidden)
        if self._missing_logits:
            logits = functional.pad(logits, (0, self._missing_logits), value=-math.inf).contiguous()
        draws = [
            Draw(self._target_sampler.state_of(sequence.transcript), self._states[sequence].drafts)
            for sequence in drawing
        ]
        _, wait = draw_tokens(self._runner.kernels, logits, draws, with_logprobs=False)
        drafted = []
        for sequence, token in zip(drawing, wait(), strict=True):
            if token is not None:
                self._states[sequence].drafts.append(token.id)
                drafted.append(sequence)
        return drafted
