"""Drafts with a small model, which draws as the sequence itself does: same settings, seed and position.

It reads a sequence only when it is to draft for it, so it costs nothing while the batch is large.
"""

import math
from collections.abc import Container

from torch.nn import functional

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.runner.warm_up import warm_up
from tokenloom_shard.scheduler.cache_manager import Allocation, CacheManager
from tokenloom_shard.scheduler.chunk import Chunk
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript
from tokenloom_shard.speculation.acceptance import HIGHEST_COST, AcceptanceRate
from tokenloom_shard.speculation.drafts import Drafts, draw_guesses
from tokenloom_shard.speculation.speculator import Drafter

UNREAD_PER_TOKEN = 16  # a text is not worth reading if it is this much longer than what may still be generated


class DraftState:
    """A sequence as the draft model has it: plain text, with no adapter, and with placeholders for media."""

    def __init__(self, sequence: Sequence) -> None:
        self.transcript = Transcript(sequence.transcript.tokens, PromptLayout(sequence.num_prompt))
        self.rate = AcceptanceRate()
        self.allocation: Allocation | None = None
        self.num_computed = 0  # tokens of the sequence whose keys and values the allocation holds
        self.drafts: Drafts | None = None  # the last ones, if they followed the computed tokens
        self.num_drafts_computed = 0

    @property
    def length(self) -> int:
        return len(self.transcript.tokens)

    def learn(self) -> None:
        """See what became of the last drafts."""
        if self.drafts:
            came = self.transcript.tokens[self.num_computed : self.num_computed + len(self.drafts.tokens)]
            self.num_computed += min(self.rate.record(self.drafts, came), self.num_drafts_computed)
        self.drafts = None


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

    def draft(self, wanted: dict[Sequence, Drafts]) -> None:
        """Read what is new, and then draw guess after guess. A sequence with more to read than a step holds waits."""
        chunks = self._plan_reading(wanted)
        readers = [self._states[sequence] for sequence in chunks]
        while chunks:
            guessed_for = self._step(chunks, wanted)
            chunks = {}
            for sequence in guessed_for:
                state = self._states[sequence]
                drafts = wanted[sequence]
                if drafts.wants_guess and self._make_room(state, drafts, wanted):
                    start = state.num_computed + state.num_drafts_computed
                    chunks[sequence] = self._take_chunk(state, start, state.length + len(drafts.tokens), drafts)
        for state in readers:
            if state.allocation:
                self._commit(state)

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._states:
            self._free(self._states.pop(sequence))

    def _plan_reading(self, wanted: dict[Sequence, Drafts]) -> dict[Sequence, Chunk]:
        chunks = {}
        prompt_tokens_left = self._limits.max_batch_prefill_tokens
        for sequence, drafts in wanted.items():
            state = self._states[sequence]
            assert state.allocation
            start = self._commit(state)
            if not self._make_room(state, drafts, wanted):
                continue
            end = min(state.length + len(drafts.tokens), start + 1 + prompt_tokens_left)
            chunk = self._take_chunk(state, start, self._cache.next_cut(state.allocation, start, end), drafts)
            prompt_tokens_left -= chunk.num_tokens - 1
            chunks[sequence] = chunk
        return chunks

    def _commit(self, state: DraftState) -> int:
        """Commit what is computed, and give the position from which it goes on. The last token is read to draw from."""
        assert state.allocation
        position = min(state.num_computed, state.length - 1)
        self._cache.commit(state.allocation, position)
        return position

    def _make_room(self, state: DraftState, drafts: Drafts, drafted_for: Container[Sequence]) -> bool:
        """Say whether a sequence and its drafts so far can be read. If its pages cannot be had, it loses the rest."""
        assert state.allocation
        end = state.length + len(drafts.tokens)
        replay_room = self._cache.layout.replay_room  # a recurrent model must be able to undo its last token and those
        if end > self._limits.max_total_tokens or 0 < replay_room <= len(drafts.tokens):
            return False
        if self._reserve(state.allocation, end, drafted_for):
            return True
        self._free(state)
        return False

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

    def _take_chunk(self, state: DraftState, start: int, end: int, drafts: Drafts) -> Chunk:
        """Give a chunk that draws the next guess if it reaches the last draft so far. If not, it reads no draft."""
        assert state.allocation
        chunk = Chunk(state.transcript, state.allocation.tables, start, min(end, state.length))
        state.num_computed = chunk.end
        if end == state.length + len(drafts.tokens):
            chunk.end = end
            chunk.drafts = drafts.tokens[max(0, start - state.length) :]
            chunk.num_draws = 1
            state.drafts = drafts
            state.num_drafts_computed = len(drafts.tokens)
        self._cache.move_state(state.allocation, chunk, num_settled=min(chunk.end, state.length - 1))
        return chunk

    def _step(self, chunks: dict[Sequence, Chunk], wanted: dict[Sequence, Drafts]) -> list[Sequence]:
        """Run the chunks, and give the sequences that have got another guess."""
        hidden = self._runner.forward(list(chunks.values()))
        self._cache.release_sources()
        drawing = {sequence: wanted[sequence] for sequence, chunk in chunks.items() if chunk.num_draws}
        if not drawing:
            return []
        logits = self._runner.network.logits(hidden)
        if self._missing_logits:
            logits = functional.pad(logits, (0, self._missing_logits), value=-math.inf).contiguous()
        return draw_guesses(self._runner.kernels, self._target_sampler, logits, drawing)
