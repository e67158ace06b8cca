"""Decides which sequences are let in, and when each goes to the shard. It counts sequences and tokens, never pages."""

import asyncio
import bisect
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tokenloom_proto.errors import GenerationFailed, Overloaded, TokenloomError
from tokenloom_proto.transport import MAX_MESSAGE_BYTES
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.shard_link import ShardLink

ALLOWANCE_TOKENS = 256  # how far a sequence may run ahead of its reader
BATCHES_IN_FLIGHT = 2  # so that the shard never waits for the router to fill a step
CONTEXTS_IN_FLIGHT = 4  # of prompt tokens; many are found in the prefix cache, and cost nothing

Delivery = pb.Output | TokenloomError


@dataclass(eq=False, slots=True)
class Ticket:
    """A sequence's place in the queue, and later on the shard."""

    sequence: pb.Sequence
    deliver: Callable[[Delivery], None]
    rank: tuple[int, int]
    allowance: int = ALLOWANCE_TOKENS
    sent_at: float | None = None
    num_received: int = 0
    num_uncomputed: int = 0


class Queue:
    def __init__(self, link: ShardLink, capacity: int) -> None:
        self.capacity = capacity
        self.tickets: set[Ticket] = set()  # every one that was added and not yet removed
        self._link = link
        self._waiting: list[Ticket] = []  # by rank: priority, then age
        self._sent: dict[int, Ticket] = {}  # until their final output
        self._paused: set[Ticket] = set()
        self._num_uncomputed = 0
        self._ids = itertools.count(1)
        self._arrivals = itertools.count()
        self._releases: list[int] = []
        self._allowances: dict[int, int] = {}
        self._is_flush_due = False

    @property
    def room(self) -> int:
        return self.capacity - len(self.tickets)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    async def run(self) -> None:
        await self._link.run(self._on_outputs, self._on_lost)

    def check_room(self) -> None:
        if self.room <= 0:
            raise Overloaded(f"Model is overloaded: {self.capacity} sequences are queued or running")

    def add(self, sequence: pb.Sequence, deliver: Callable[[Delivery], None]) -> Ticket:
        ticket = Ticket(sequence, deliver, (-sequence.priority, next(self._arrivals)))
        self.tickets.add(ticket)
        bisect.insort(self._waiting, ticket, key=lambda t: t.rank)
        self._flush_soon()
        return ticket

    def remove(self, ticket: Ticket) -> None:
        """The one way out, whether the sequence has finished, is running or still waits."""
        if ticket not in self.tickets:
            return
        self.tickets.remove(ticket)
        if ticket.sequence.id in self._sent:
            self._releases.append(ticket.sequence.id)
            self._flush_soon()
        elif not ticket.sequence.id and ticket in self._waiting:
            self._waiting.remove(ticket)

    def mark_read(self, ticket: Ticket, num_tokens: int) -> None:
        if ticket.allowance - num_tokens <= ALLOWANCE_TOKENS // 2 and ticket.sequence.id in self._sent:
            ticket.allowance = self._allowances[ticket.sequence.id] = num_tokens + ALLOWANCE_TOKENS
            self._paused.discard(ticket)
            self._flush_soon()

    def fail_all(self, cause: str) -> None:
        for ticket in self.tickets.intersection([*self._waiting, *self._sent.values()]):
            ticket.deliver(GenerationFailed(cause))

    def _on_outputs(self, outputs: Iterable[pb.Output]) -> None:
        for output in outputs:
            ticket = self._sent[output.id]
            self._num_uncomputed -= ticket.num_uncomputed
            ticket.num_uncomputed = 0
            ticket.num_received += len(output.tokens)
            if output.finish.reason:
                del self._sent[output.id]
                self._paused.discard(ticket)
            elif ticket.num_received >= ticket.allowance:
                self._paused.add(ticket)
            if ticket in self.tickets:
                ticket.deliver(output)
        if self._waiting:
            self._flush_soon()

    def _on_lost(self) -> None:
        self.fail_all("The model's shard stopped")
        self._waiting, self._sent, self._paused, self._releases, self._allowances = [], {}, set(), [], {}
        self._num_uncomputed = 0

    def _flush_soon(self) -> None:
        """What happens in one turn of the event loop goes out together."""
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        if not self._link.connected.is_set():
            self._on_lost()
            return
        if self._releases:
            self._link.release(self._releases)
        if self._allowances:
            self._link.allow(self._allowances)
        self._releases, self._allowances = [], {}
        while batch := self._next_batch():
            self._link.prefill(batch)

    def _next_batch(self) -> list[pb.Sequence]:
        limits, batch, size = self._link.info.limits, [], 0
        max_sent = min(BATCHES_IN_FLIGHT * limits.max_batch_size + len(self._paused), limits.max_stream_sequences)
        max_uncomputed = CONTEXTS_IN_FLIGHT * max(limits.max_total_tokens, limits.max_batch_prefill_tokens)
        for ticket in self._waiting:
            if len(self._sent) >= max_sent or self._num_uncomputed >= max_uncomputed or size > MAX_MESSAGE_BYTES // 4:
                break
            sequence = ticket.sequence
            sequence.id, sequence.allowance = next(self._ids), ticket.allowance
            self._sent[sequence.id] = ticket
            ticket.sent_at = time.monotonic()
            ticket.num_uncomputed = len(sequence.prompt_ids)
            self._num_uncomputed += ticket.num_uncomputed
            size += sequence.ByteSize()
            batch.append(sequence)
        del self._waiting[: len(batch)]
        return batch
