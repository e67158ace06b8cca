"""Times how long sequences wait for their first step. The scheduler, which plans that step, has no clock."""

import time

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.scheduler.step_budget import Plan


class FirstWaits:
    """Follows a sequence that asks for its wait from its arrival until its first output, which gets the figure."""

    def __init__(self) -> None:
        self.waited_s: dict[Sequence, float] = {}  # of all that it follows; 0 until the first step
        self._arrived_at: dict[Sequence, float] = {}  # of those that have had no step

    def follow(self, sequence: Sequence) -> None:
        self.waited_s[sequence] = 0
        self._arrived_at[sequence] = time.monotonic()

    def on_launched(self, plan: Plan, launched_at: float) -> None:
        if self._arrived_at:
            for sequence in self._arrived_at.keys() & plan.keys():  # this walks the smaller of the two
                self.waited_s[sequence] = launched_at - self._arrived_at.pop(sequence)

    def stamp(self, sequence: Sequence, first_output: pb.Output) -> None:
        first_output.waited_s = self.waited_s.pop(sequence)
        self._arrived_at.pop(sequence, None)
