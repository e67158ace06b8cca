"""The unfinished sequences by their callers' names for them, and the outputs that are still to be sent."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.first_waits import FirstWaits
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.scheduler.sequence import Sequence, State

Outputs = Mapping[Hashable, list[pb.Output]]  # by owner
Listener = Callable[[pb.Output], None]


class Outbox:
    """Every output passes through here, so this is where others hear that a sequence has drawn a token or ended.

    Each sequence gets exactly one output with a `finish`, and none after it.
    """

    def __init__(self, planner: Planner) -> None:
        self.first_waits = FirstWaits()
        self._planner = planner
        self._sequences: dict[tuple[Hashable, int], Sequence] = {}  # by owner and id
        self._listeners: dict[Sequence, list[Listener]] = {}
        self._outputs: defaultdict[Hashable, list[pb.Output]] = defaultdict(list)

    def open(self, sequence: Sequence) -> None:
        self._sequences[sequence.spec.owner, sequence.spec.id] = sequence

    def find(self, owner: Hashable, id_: int) -> Sequence | None:
        return self._sequences.get((owner, id_))

    def listen(self, sequence: Sequence, listener: Listener) -> None:
        """Have the listener called with each of the sequence's outputs, the last one included."""
        self._listeners.setdefault(sequence, []).append(listener)

    def at_finish(self, sequence: Sequence, action: Callable[[], object]) -> None:
        def act_if_last(output: pb.Output) -> None:
            if output.HasField("finish"):
                action()

        self.listen(sequence, act_if_last)

    def put(self, sequence: Sequence, output: pb.Output) -> None:
        owner = sequence.spec.owner
        if sequence in self.first_waits.waited_s:
            self.first_waits.stamp(sequence, output)
        self._outputs[owner].append(output)
        for listener in self._listeners.get(sequence, ()):
            listener(output)
        if sequence.state is State.FINISHED:
            self._sequences.pop((owner, sequence.spec.id), None)
            self._listeners.pop(sequence, None)

    def end(self, sequence: Sequence, reason: pb.FinishReason, message: str = "") -> None:
        """Finish a sequence from outside a step, unless it has finished already."""
        if sequence.state is not State.FINISHED:
            self.put(sequence, self._planner.finish(sequence, reason, message))

    def refuse(self, owner: Hashable, id_: int, message: str) -> None:
        """Answer a request that never became a sequence."""
        finish = pb.Finish(reason=pb.FINISH_REASON_INVALID, message=message)
        self._outputs[owner].append(pb.Output(id=id_, finish=finish))

    def take(self) -> Outputs:
        outputs = self._outputs
        self._outputs = defaultdict(list)
        return outputs
