"""Flow control: what the router has in flight on one replica, and whether it may send more."""

import itertools
import secrets

from tokenloom_proto.holdings import Holder, Holdings
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.ticket import Ticket

BATCHES_IN_FLIGHT = 2  # so that the shard never waits for the router to fill a step
CONTEXTS_IN_FLIGHT = 4  # of prompt tokens; many are found in the prefix cache, and cost nothing
STOCKED_BATCHES = 1.5  # with so many in flight, a few more sequences would not be in the next step anyway
ENTRIES_PER_TOKEN = 32  # so many biases or bad words count as a prompt token, which bounds their copies in flight


class Traffic:
    """The runs on one replica's Decode stream, and the messages that are yet to go to it. It lasts as the stream does.

    The calls have TGI's names, and nothing to do with prefill and decode groups: `Prefill` only hands sequences to a
    shard, and `Decode` only streams their outputs back.

    It keeps two budgets: sequences in flight, and prompt tokens not yet computed. It never counts pages, which are the
    shard's concern. A run is in `runs` from `send` until its final output, even if it was released before that.

    Whoever has less than an equal share of a budget may go past it, so no flood keeps a newcomer from the shard.
    """

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.runs: dict[int, Ticket] = {}  # by id
        # A stream needs ids without gaps. The random start keeps them apart from those of other streams.
        self._ids = itertools.count(1 + secrets.randbits(63))
        self._uncomputed: dict[int, int] = {}  # each run's prompt tokens, until its first output
        self._run_holdings = Holdings()
        self._prompt_holdings = Holdings()
        self._paused: set[int] = set()  # runs that take no room: they wait for their reader or for another server
        self._new_sequences: list[pb.Sequence] = []
        self._releases: list[int] = []
        self._allowances: dict[int, int] = {}

    @property
    def has_room(self) -> bool:
        """Whether any ticket may be sent, whoever's it is."""
        return len(self.runs) < self._max_runs and self._prompt_holdings.total < self._max_uncomputed

    def has_room_for(self, ticket: Ticket) -> bool:
        """Says whether this ticket may be sent, within the budgets or as its holder's share of them."""
        return (
            len(self.runs) < self.replica.info.limits.max_stream_sequences
            and self._run_holdings.allows(ticket.holder, self._max_runs)
            and self._prompt_holdings.allows(ticket.holder, self._max_uncomputed, len(ticket.prompt_part.prompt_ids))
        )

    def has_runs_of(self, holder: Holder) -> bool:
        return self._run_holdings.amount_of(holder) > 0

    def is_stocked_with(self, holder: Holder) -> bool:
        """Says whether the holder has well more in flight than a step can take."""
        num_active = self._run_holdings.amount_of(holder) - len(self._paused)
        return num_active >= STOCKED_BATCHES * self.replica.info.limits.max_batch_size

    @property
    def _max_runs(self) -> int:
        """A quarter of what the stream can take is kept for those who go past this budget."""
        limits = self.replica.info.limits
        within_stream = limits.max_stream_sequences - limits.max_stream_sequences // 4
        return min(BATCHES_IN_FLIGHT * limits.max_batch_size + len(self._paused), within_stream)

    @property
    def _max_uncomputed(self) -> int:
        limits = self.replica.info.limits
        return CONTEXTS_IN_FLIGHT * max(limits.max_total_tokens, limits.max_batch_prefill_tokens)

    def send(self, ticket: Ticket, sequence: pb.Sequence) -> int:
        """Adds a run of the ticket to the next batch, and returns the run's id."""
        run_id = next(self._ids)
        sequence.id = run_id
        self.runs[run_id] = ticket
        self._new_sequences.append(sequence)
        self._uncomputed[run_id] = _prompt_cost(sequence)
        self._run_holdings.add(ticket.holder)
        self._prompt_holdings.add(ticket.holder, self._uncomputed[run_id])
        if ticket.is_paused or ticket.sequence.transfer.source:
            self._paused.add(run_id)
        return run_id

    def receive(self, run_id: int) -> Ticket:
        """Notes that a run has given an output, and returns its ticket."""
        ticket = self.runs[run_id]
        if run_id in self._uncomputed:
            self._prompt_holdings.remove(ticket.holder, self._uncomputed.pop(run_id))
        self._paused.discard(run_id)
        return ticket

    def end_run(self, run_id: int) -> None:
        """Forgets a run whose final output was received."""
        self._run_holdings.remove(self.runs.pop(run_id).holder)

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
