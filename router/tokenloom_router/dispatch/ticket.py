"""A sequence on its way through the replicas: where it should go, and what it takes to go on elsewhere."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.metrics.token_times import Pace
from tokenloom_router.request import Route, joined

ALLOWANCE_TOKENS = 256  # how far a sequence may run ahead of its reader
PREFIX_BLOCK = 32  # tokens

Delivery = pb.Output | TokenloomError


@dataclass(eq=False, slots=True)
class Ticket:
    sequence: pb.Sequence  # has at least the priority, the adapter and the transfer
    route: Route
    deliver: Callable[[Delivery], None]
    rank: tuple[int, int]
    bulk: Sequence[pb.Sequence] = ()  # its other fields, which many tickets share; copied only as it is sent
    allowance: int = ALLOWANCE_TOKENS
    sent_at: float | None = None
    id: int = 0  # on the replica that it is running on; 0 while it waits
    ids: list[int] = field(default_factory=list)  # on every replica that it has been sent to
    fingerprint: tuple[str, str] | None = None  # of the weights and the adapter that it began with
    handover: pb.Transfer | None = None  # if the router has split it between a prefill and a decode group
    has_failed_over: bool = False
    outputs: list[pb.Output] = field(default_factory=list)
    num_received: int = 0
    pace: Pace | None = None  # if its tokens are timed
    _repeats: dict[str, int] = field(default_factory=dict)  # how much of each field a second run gives again
    _prefixes: list[int] | None = None

    @property
    def prompted(self) -> pb.Sequence:
        """The part that has the prompt, and the bounds on the number of new tokens."""
        return self.bulk[-1] if self.bulk else self.sequence

    @property
    def prefixes(self) -> list[int]:
        """A hash for each whole block of the prompt, of all up to its end."""
        if self._prefixes is None:
            sequence = self.prompted
            size = 4 * PREFIX_BLOCK
            ids = array("I", sequence.prompt_ids).tobytes()
            spans = {span.start // PREFIX_BLOCK: span for span in sequence.embeddings}
            key, self._prefixes = hash((sequence.cache_salt, sequence.adapter)), []
            for block in range(len(ids) // size):
                key = hash((key, ids[block * size : (block + 1) * size], block in spans and spans[block].values))
                self._prefixes.append(key)
        return self._prefixes

    def remainder(self) -> pb.Sequence:
        """What is left to do, as a new and whole sequence."""
        sequence = joined(*self.bulk, self.sequence)
        if not self.ids:
            return sequence
        sequence.generated_ids.extend(token.id for output in self.outputs for token in output.tokens)
        if not sequence.generated_ids:
            names = ("prompt_tokens", "hidden_states", "pooled")
            self._repeats = {name: sum(len(getattr(output, name)) for output in self.outputs) for name in names}
        elif sequence.HasField("logprobs"):
            sequence.logprobs.ClearField("prompt_from")
        return sequence

    def receive(self, output: pb.Output) -> None:
        if len(self.ids) > 1 and self.outputs:  # the client sees one run
            output.cached_tokens = self.outputs[0].cached_tokens
            for name, count in self._repeats.items():
                self._repeats[name] = max(0, count - len(given := getattr(output, name)))
                rest = given[count:]
                output.ClearField(name)
                output.MergeFrom(pb.Output(**{name: rest}))
        self.outputs.append(output)
        self.num_received += (count := len(output.tokens))
        if count and self.pace:
            self.pace.add(count, self.num_received >= self.allowance)
