"""Drafts with a small model, which draws as the sequence itself does: same settings, seed and position.

Its cache has the same page numbers as the main one. It reads a sequence only when it is to draft for it, so it costs
nothing while the batch is large.
"""

import math
from array import array

from torch.nn import functional

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.model.network import Network
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.runner.warm_up import warm_up
from tokenloom_shard.sampling import sampler
from tokenloom_shard.scheduler.pages import PAGE_SIZE, pages_for
from tokenloom_shard.scheduler.planner import Chunk
from tokenloom_shard.scheduler.sequence import Draw, Sequence
from tokenloom_shard.speculation.speculator import Drafter

FIRST_HITS, FIRST_TRIES = 3.2, 4  # what it assumes of a sequence at first, and after each rest
MEMORY = 0.9  # what a step's outcome still counts after the next
SHORTEST_REST, LONGEST_REST = 8, 512  # tokens
HIGHEST_COST = 0.5  # a model that is named gets its chance, however large
UNREAD_PER_TOKEN = 16  # a text is not worth reading if it is this much longer than what may still be generated


class Shadow:
    """A sequence as the draft model has it: plain text, with no adapter, and placeholders for media."""

    def __init__(self, sequence: Sequence) -> None:
        self.text = Sequence(None, pb.Sequence(), pb.InfoResponse())
        self.text.tokens = sequence.tokens
        self.epoch = -1
        self.num_computed = self.num_named = 0  # tokens, and leading pages that `ModelDrafter` knows by key
        self.drafts = array("i")  # the last ones, which followed the computed tokens
        self.hits: float = FIRST_HITS
        self.tries: float = FIRST_TRIES
        self.rest, self.rests_until = SHORTEST_REST, 0

    def learn(self) -> None:
        """From what became of the last drafts. The last of them was never computed."""
        if came := self.text.tokens[self.num_computed : self.num_computed + len(self.drafts)]:
            hits = next((i for i, token in enumerate(came) if token != self.drafts[i]), len(came))
            self.hits = MEMORY * self.hits + hits
            self.tries = MEMORY * self.tries + min(hits + 1, len(came))
            self.rest = max(SHORTEST_REST, self.rest - hits)
            self.num_computed += min(hits, len(self.drafts) - 1)
        self.drafts = array("i")


class ModelDrafter(Drafter):
    def __init__(self, network: NativeNetwork, target: Network, limits: pb.Limits, cost: float = 0) -> None:
        """`cost` is that of one of its steps, as a share of one of the target's."""
        self._limits = pb.Limits()
        self._limits.CopyFrom(limits)
        self._limits.max_batch_adapters = 0
        self._limits.max_total_tokens = min(limits.max_total_tokens, network.context)
        self._runner = Runner(network, self._limits)
        if isinstance(network.kernels.device, Gpu):
            warm_up(self._runner, self._limits)
        self._missing_logits = target.config.vocab_size - network.config.vocab_size  # either may have padding
        self._cost = min(cost, HIGHEST_COST)
        self._keys: dict[int, bytes] = {}  # of the pages that it has filled

    def num_likely(self, sequence: Sequence, most: int, least_chance: float) -> int:
        shadow = sequence.drafting = sequence.drafting or Shadow(sequence)
        shadow.learn()
        length, least_chance = len(sequence.tokens), least_chance + self._cost
        if length < shadow.rests_until or length >= self._limits.max_total_tokens:
            return 0
        chance = shadow.hits / shadow.tries
        if chance < least_chance <= FIRST_HITS / FIRST_TRIES:  # each rest is longer, unless hits come between
            shadow.rests_until, shadow.rest = length + shadow.rest, min(2 * shadow.rest, LONGEST_REST)
            shadow.hits, shadow.tries = FIRST_HITS, FIRST_TRIES
            return 0
        if chance < least_chance:  # the batch is to blame
            return 0
        if shadow.epoch != sequence.epoch:
            self._find_prefix(sequence, shadow)
        if length - shadow.num_computed > UNREAD_PER_TOKEN * (sequence.max_new_tokens - sequence.num_generated):
            return 0
        most = min(most, self._limits.max_total_tokens - length)
        return sum(chance**count >= least_chance for count in range(1, most + 1))

    def draft(self, counts: dict[Sequence, int]) -> "list[array[int]]":
        """One that has more left to read than a step holds gets no drafts yet."""
        chunks, budget = {}, self._limits.max_batch_prefill_tokens
        for sequence in counts:
            shadow, length = sequence.drafting, len(sequence.tokens)
            start = min(shadow.num_computed, length - 1)
            end = shadow.num_computed = min(length, start + 1 + budget)
            budget -= end - start - 1
            chunks[sequence] = Chunk(shadow.text, 0, start, end, draws=end == length)
            for page in sequence.pages[start // PAGE_SIZE : pages_for(end + counts[sequence])]:
                self._keys.pop(page, None)
            for index in range(shadow.num_named, end // PAGE_SIZE):
                self._keys[sequence.pages[index]] = sequence.page_key(index)
            shadow.num_named = end // PAGE_SIZE
        while chunks:
            chunks = {
                s: Chunk(s.drafting.text, 0, chunks[s].end, chunks[s].end + 1, 1, drafts=s.drafting.drafts[-1:])
                for s in self._step(chunks)
                if len(s.drafting.drafts) < counts[s]
            }
        return [sequence.drafting.drafts for sequence in counts]

    def _find_prefix(self, sequence: Sequence, shadow: Shadow) -> None:
        """The sequence has other pages now. Some may be from the prefix cache, and have been filled here too."""
        shadow.epoch, shadow.text.pages, count = sequence.epoch, sequence.pages, 0
        while count < sequence.num_published and self._keys.get(sequence.pages[count]) == sequence.page_key(count):
            count += 1
        shadow.num_named, shadow.num_computed = count, count * PAGE_SIZE

    def _step(self, chunks: dict[Sequence, Chunk]) -> list[Sequence]:
        """Gives those that have got another draft."""
        hidden, drafted = self._runner.forward(list(chunks.values())), []
        if draws := [Draw(sequence, sequence.drafting.drafts) for sequence, chunk in chunks.items() if chunk.draws]:
            logits = self._runner.network.logits(hidden)
            if self._missing_logits:
                logits = functional.pad(logits, (0, self._missing_logits), value=-math.inf).contiguous()
            _, drawn = sampler.sample(self._runner.kernels, logits, draws, is_scored=False)
            for (sequence, drafts), token in zip(draws, drawn(), strict=True):
                if token:
                    drafts.append(token.id)
                    drafted.append(sequence)
        return drafted
