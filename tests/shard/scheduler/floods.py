"""Clients that keep a planner busy, and counts of what each gets."""

import itertools
import random
from collections import Counter

from tests.shard.scheduler.support import make_sequence
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.chunk import ChunkResult

TOKEN = pb.Token(id=5)

_numbers = itertools.count(10)


class Flood:
    """Keeps `width` sequences open, in requests of `n` samples. Lengths vary by half around `prompt` and `new`."""

    def __init__(self, owner, width, prompt, new, n=1, declared=None, **options):
        self.options = {"owner": owner, **options}
        self.width = width
        self.prompt = prompt
        self.new = new
        self.n = n
        self.declared = declared  # max_new_tokens, if replies end earlier than they say
        self.num_open = 0
        self.num_ended = 0
        self.num_tokens = 0  # of prompts and replies, each counted once

    def next_request(self, rng):
        number = next(_numbers)
        prompt = [number] * rng.randint(-(-self.prompt // 2), self.prompt * 3 // 2)
        for _ in range(self.n):
            new = rng.randint(-(-self.new // 2), self.new * 3 // 2)
            yield make_sequence(prompt, self.declared or new, request=number, **self.options), new


class Traffic:
    def __init__(self, planner, *floods, seed=0, overlaps=False):
        self.planner = planner
        self.floods = list(floods)
        self.num_steps = 0
        self._rng = random.Random(seed)
        self._overlaps = overlaps
        self._open = {}
        self._reached = Counter()
        self._under_way = []

    @property
    def num_tokens(self):
        return sum(flood.num_tokens for flood in self.floods)

    def run(self, num_tokens):
        """Go on until the floods have had that many more tokens, and give each one's."""
        before = [flood.num_tokens for flood in self.floods]
        while self.num_tokens < sum(before) + num_tokens:
            self.step()
        return [flood.num_tokens - earlier for flood, earlier in zip(self.floods, before, strict=True)]

    def steps_until(self, is_done, most):
        for count in range(most):
            if is_done():
                return count
            self.step()
        raise AssertionError(f"It has not happened in {most} steps")

    def step(self):
        for flood in self.floods:
            while flood.num_open + flood.n <= flood.width:
                for sequence, new in flood.next_request(self._rng):
                    self.planner.add(sequence)
                    self._open[sequence] = (flood, new)
                    flood.num_open += 1
        plan = self.planner.plan()
        self._under_way.append(plan)
        if len(self._under_way) > self._overlaps:
            self._commit(self._under_way.pop(0))
        self.num_steps += 1
        return plan

    def _commit(self, plan):
        counted = [
            (sequence, chunk) for sequence, chunk in plan.items() if not chunk.is_void and sequence in self._open
        ]
        outputs = self.planner.commit(plan, [ChunkResult([TOKEN] * chunk.num_draws) for chunk in plan.values()])
        finished = {sequence for sequence, output in outputs if output.finish.reason}
        for sequence, chunk in counted:
            flood, new = self._open[sequence]
            flood.num_tokens += max(0, chunk.end - max(chunk.start, self._reached[sequence]))
            self._reached[sequence] = max(chunk.end, self._reached[sequence])
            if sequence not in finished and 0 < new <= sequence.num_generated:
                self.planner.finish(sequence, pb.FINISH_REASON_EOS)
                finished.add(sequence)
            if sequence in finished:
                del self._open[sequence], self._reached[sequence]
                flood.num_open -= 1
                flood.num_ended += 1
