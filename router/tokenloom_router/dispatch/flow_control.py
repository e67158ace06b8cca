"""Flow control: what the router has in flight on one replica, and whether it may send more."""

import itertools
import secrets

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.ticket import Ticket

BATCHES_IN_FLIGHT = 2  # so that the shard never waits for the router to fill a step
CONTEXTS_IN_FLIGHT = 4  # of prompt tokens; many are found in the prefix cache, and cost nothing
ENTRIES_PER_TOKEN = 32  # so many biases or bad words count as a prompt token, which bounds their copies in flight


class Traffic:
    """The runs on one replica's Decode stream, and the messages that are yet to go to it. It lasts as the stream does.

    The calls have TGI's names, and nothing to do with prefill and decode groups: `Prefill` only hands sequences to a
    shard, and `Decode` only streams their outputs back.

    It keeps two budgets: sequences in flight, and prompt tokens not yet computed. It never counts pages, which are the
    shard's concern. A run is in `runs` from `send` until its final output, even if it was released before that.
    """

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.runs: dict[int, Ticket] = {}  # by id
        # A stream needs ids without gaps. The random start keeps them apart from those of other streams.
        self._ids = itertools.count(1 + secrets.randbits(63))
        self._uncomputed: dict[int, int] = {}  # each run's prompt tokens, until its first output
        self._num_uncomputed = 0
        self._paused: set[int] = set()  # runs that take no room: they wait for their reader or for another server
        self._new_sequences: list[pb.Sequence] = []
        self._releases: list[int] = []
        self._allowances: dict[int, int] = {}

    @property
    def has_room(self) -> bool:
        limits = self.replica.info.limits
        max_runs = min(BATCHES_IN_FLIGHT * limits.max_batch_size + len(self._paused), limits.max_stream_sequences)
        max_uncomputed = CONTEXTS_IN_FLIGHT * max(limits.max_total_tokens, limits.max_batch_prefill_tokens)
        return len(self.runs) < max_runs and self._num_uncomputed < max_uncomputed

    def send(self, ticket: Ticket, sequence: pb.Sequence) -> int:
        """Adds a run of the ticket to the next batch, and returns the run's id."""
        run_id = next(self._ids)
        sequence.id = run_id
        self.runs[run_id] = ticket
        self._new_sequences.append(sequence)
        self._uncomputed[run_id] = _prompt_cost(sequence)
        self._num_uncomputed += self._uncomputed[run_id]
        if ticket.is_paused or ticket.sequence.transfer.source:
            self._paused.add(run_id)
        return run_id

    def receive(self, run_id: int) -> Ticket:
        """Notes that a run has given an output, and returns its ticket."""
        if run_id in self._uncomputed:
            self._num_uncomputed -= self._uncomputed.pop(run_id)
        self._paused.discard(run_id)
        return self.runs[run_id]

    def end_run(self, run_id: int) -> None:
        """Forgets a run whose final output was received."""
        del self.runs[run_id]

    def mark_paused(self, run_id: int) -> None:
        self._paused.add(run_id)

    def allow(self, run_id: int, allowance: int) -> None:
        self._allowances[run_id] = allowance
        self._paused.discard(run_id)

    def release(self, run_id: int) -> None:
        self._releases.append(run_id)

    def flush(self) -> None:
        """Sends what has gathered since the last flush, without waiting for replies."""
        client = self.replica.client
        if self._releases:
            client.release(self._releases)
            self._releases = []
        if self._allowances:
            client.allow(self._allowances)
            self._allowances = {}
        if self._new_sequences:
            client.prefill(self._new_sequences)
            self._new_sequences = []


def _prompt_cost(sequence: pb.Sequence) -> int:
    """Returns what a run takes of the budget of prompt tokens. A prompt that a prefill group computes is free."""
    num_tokens = 0 if sequence.transfer.source else len(sequence.prompt_ids)
    num_entries = len(sequence.sampling.logit_bias) + len(sequence.sampling.bad_words)
    return num_tokens + num_entries // ENTRIES_PER_TOKEN
