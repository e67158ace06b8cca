"""Decides which sequences are let in, and when each goes where. It counts sequences and tokens, never pages."""

import asyncio
import bisect
import contextlib
import heapq
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from tokenloom_proto import rules
from tokenloom_proto.errors import GenerationFailed, Overloaded, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.courier import Courier
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.load_balancer import Lane, best_lane
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.ticket import ALLOWANCE_TOKENS, Delivery, Ticket
from tokenloom_router.request import Route

LOST = "The model's shard stopped"
BYTES_PER_TURN = 2**20  # of sequences that are sent; the rest go in the event loop's next turn
ENTRIES_PER_TOKEN = 32  # so many biases or bad words count as a prompt token, which bounds their copies in flight
OLDEST_EVERY = 8  # one in so many sequences that leave the queue is its oldest, whatever its priority


class Queue:
    def __init__(self, fleet: Fleet, capacity: int) -> None:
        self.capacity = capacity
        self.tickets: set[Ticket] = set()  # every one that was added and not yet removed
        self.reserved: set[object] = set()  # a place for each request that is being prepared
        self._fleet = fleet
        self._waiting: list[Ticket] = []  # by rank: priority, then age
        self._lanes: dict[Replica, Lane] = {}
        self._lane_of: dict[int, Lane] = {}  # by id, until its final output
        self._arrivals = itertools.count()
        self._turn = 0
        self._courier = Courier()
        self._unsplit: set[str] = set()  # adapters
        self._is_flush_due = False

    @property
    def room(self) -> int:
        return self.capacity - len(self.tickets) - len(self.reserved)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def check_room(self) -> None:
        if self.room <= 0:
            raise Overloaded(f"Model is overloaded: {self.capacity} sequences are queued or running")

    def add(
        self, sequence: pb.Sequence, route: Route, deliver: Callable[[Delivery], None], bulk: Sequence[pb.Sequence] = ()
    ) -> Ticket:
        sequence.priority = max(sequence.priority, rules.LOWEST_ROUTER_PRIORITY)
        ticket = Ticket(sequence, route, deliver, (-sequence.priority, next(self._arrivals)), bulk)
        self.tickets.add(ticket)
        self._wait(ticket)
        return ticket

    def remove(self, ticket: Ticket) -> None:
        """The one way out, whether the sequence has finished, is running or still waits."""
        if ticket in self.tickets:
            self.tickets.remove(ticket)
            ticket.deliver = lambda _: None  # or it and its call would be a cycle, and await the collector
            self._release(ticket)
            if not ticket.id and ticket in self._waiting:
                self._waiting.remove(ticket)

    def mark_read(self, ticket: Ticket, num_tokens: int) -> None:
        if ticket.allowance - num_tokens <= ALLOWANCE_TOKENS // 2:
            ticket.allowance = num_tokens + ALLOWANCE_TOKENS
            if lane := self._lane_of.get(ticket.id):
                lane.allowances[ticket.id] = ticket.allowance
                lane.paused.discard(ticket.id)
                self._flush_soon()

    def fail_all(self, cause: str) -> None:
        for ticket in self.tickets:
            if not ticket.id or ticket.id in self._lane_of:
                self._courier.send(ticket.deliver, Unavailable(cause))

    @contextlib.asynccontextmanager
    async def unsplit(self, adapter: str) -> AsyncIterator[None]:
        """Within this, none of the adapter's sequences is between two groups, where it would lose its weights."""

        def is_between(ticket: Ticket) -> bool:
            lane = self._lane_of.get(ticket.id)
            return bool(ticket.handover) and (lane.is_prefill if lane else ticket in self._waiting)

        self._unsplit.add(adapter)
        try:
            while any(is_between(one) for one in self.tickets if one.sequence.adapter == adapter):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            yield
        finally:
            self._unsplit.remove(adapter)

    def is_using(self, replica: Replica) -> bool:
        return replica in self._lanes and bool(self._lanes[replica].sent)

    def on_joined(self, replica: Replica) -> None:
        self._lanes[replica] = Lane(replica)
        self._flush_soon()

    def on_outputs(self, replica: Replica, outputs: Iterable[pb.Output]) -> None:
        lane = self._lanes[replica]
        for output in outputs:
            id_, reason = output.id, output.finish.reason
            ticket = lane.sent[id_]
            lane.num_uncomputed -= lane.uncomputed.pop(id_, 0)
            lane.paused.discard(id_)
            if reason:
                del lane.sent[id_], self._lane_of[id_]
            if ticket.id != id_ or ticket not in self.tickets:
                continue
            if reason == pb.FINISH_REASON_UNAVAILABLE:  # it never started there
                replica.is_serving = False
                ticket.fingerprint = ticket.fingerprint if ticket.outputs else None
                ticket.handover = None if lane.is_prefill else ticket.handover
                self._wait(ticket)
            elif reason == pb.FINISH_REASON_OVERLOADED:
                self._courier.send(ticket.deliver, Overloaded(f"Model is overloaded: {output.finish.message}"))
            else:
                ticket.receive(output)
                self._courier.send(ticket.deliver, output)
                if ticket.handover and lane.is_prefill and output.tokens and not reason:
                    self._wait(ticket)
                elif ticket.num_received >= ticket.allowance and not reason:
                    lane.paused.add(id_)
        if self._waiting:
            self._flush_soon()

    def on_lost(self, replica: Replica) -> None:
        """Each of its sequences goes on elsewhere, but only once: it may be what felled the replica."""
        lane = self._lanes.pop(replica, None)
        for id_, ticket in lane.sent.items() if lane else ():
            del self._lane_of[id_]
            if ticket.id == id_ and ticket in self.tickets:
                if ticket.has_failed_over or ticket.sequence.transfer.room:
                    self._courier.send(ticket.deliver, GenerationFailed(LOST))
                else:
                    self._release(ticket)
                    ticket.has_failed_over, ticket.handover = True, None
                    self._wait(ticket)
        self._flush_soon()

    def _wait(self, ticket: Ticket) -> None:
        ticket.id = 0
        bisect.insort(self._waiting, ticket, key=lambda t: t.rank)
        self._flush_soon()

    def _release(self, ticket: Ticket) -> None:
        for id_ in ticket.ids:
            if lane := self._lane_of.get(id_):
                lane.releases.append(id_)
                self._flush_soon()

    def _flush_soon(self) -> None:
        """What happens in one turn of the event loop goes out together."""
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        batches = self._next_batches()
        for replica, lane in self._lanes.items():
            if lane.releases:
                replica.release(lane.releases)
            if lane.allowances:
                replica.allow(lane.allowances)
            lane.releases, lane.allowances = [], {}
            if lane in batches:
                replica.prefill(batches[lane])

    def _next_batches(self) -> dict[Lane, list[pb.Sequence]]:
        lanes = [self._lanes[replica] for replica in self._fleet.serving if replica in self._lanes]
        stuck = self._fleet.stuck
        batches: dict[Lane, list[pb.Sequence]] = defaultdict(list)
        passed_over, size, count = [], 0, 0
        for ticket in self._waiting:
            if lanes and not any(lane.has_room for lane in lanes):
                break
            if size > BYTES_PER_TURN:
                self._flush_soon()
                break
            count += 1
            eligible, is_split = _eligible(lanes, ticket, ticket.sequence.adapter not in self._unsplit)
            if not eligible:
                self._courier.send(ticket.deliver, GenerationFailed(LOST))
            elif lane := best_lane([one for one in eligible if one.replica not in stuck] or eligible, ticket):
                batches[lane].append(sequence := self._send(ticket, lane, is_split))
                size += sequence.ByteSize()
            else:
                passed_over.append(ticket)
        self._waiting[:count] = passed_over
        self._age(count - len(passed_over))
        return batches

    def _age(self, num_sent: int) -> None:
        """By turns and not by the clock, or a long queue would be all old, and priorities would mean nothing."""
        due, self._turn = divmod(self._turn + num_sent, OLDEST_EVERY) if self._waiting else (0, 0)
        if due:
            for ticket in heapq.nsmallest(due, self._waiting, key=lambda t: t.rank[1]):
                ticket.rank = (-(2**63), ticket.rank[1])
            self._waiting.sort(key=lambda t: t.rank)

    def _send(self, ticket: Ticket, lane: Lane, is_split: bool) -> pb.Sequence:
        sequence = ticket.remainder()
        if is_split:
            sequence.transfer.room = secrets.token_hex(16)
            ticket.handover = pb.Transfer(room=sequence.transfer.room, source=lane.replica.address)
        elif ticket.handover and lane.is_prefill:  # no decode group is left
            self._release(ticket)
            ticket.handover = None
        elif ticket.handover:
            sequence.transfer.CopyFrom(ticket.handover)
        ticket.id = sequence.id = next(lane.ids)
        ticket.ids.append(ticket.id)
        ticket.sent_at = ticket.sent_at or time.monotonic()
        ticket.fingerprint = lane.replica.fingerprint(sequence.adapter)
        sequence.allowance = ticket.allowance
        lane.sent[ticket.id], self._lane_of[ticket.id] = ticket, lane
        lane.uncomputed[ticket.id] = 0 if sequence.transfer.source else len(sequence.prompt_ids)
        lane.uncomputed[ticket.id] += (
            len(sequence.sampling.logit_bias) + len(sequence.sampling.bad_words)
        ) // ENTRIES_PER_TOKEN
        lane.num_uncomputed += lane.uncomputed[ticket.id]
        if ticket.num_received >= ticket.allowance or ticket.sequence.transfer.source:
            lane.paused.add(ticket.id)
        if len(self._fleet.replicas) > 1:
            lane.remember(ticket)
        return sequence


def _eligible(lanes: list[Lane], ticket: Ticket, may_split: bool) -> tuple[list[Lane], bool]:
    """The lanes that it may take, and whether they are only to compute its prompt."""
    sequence, pinned = ticket.sequence, ticket.route.replica
    if ticket.fingerprint:
        lanes = [lane for lane in lanes if lane.replica.fingerprint(sequence.adapter) == ticket.fingerprint]
    whole = [lane for lane in lanes if not lane.is_prefill] or lanes
    whole = [lane for lane in whole if lane.replica.address == pinned] or whole
    if ticket.ids or len(whole) == len(lanes) or sequence.transfer.room or not may_split:
        return whole, False
    fingerprints = {lane.replica.info.fingerprint for lane in whole if not lane.is_prefill}
    first = [lane for lane in lanes if lane.is_prefill and lane.replica.info.fingerprint in fingerprints]
    if not first:
        return whole, False
    return first, rules.max_new_tokens(ticket.prompted, first[0].replica.info.limits) > 1
