"""Sends the queue's sequences to replicas, hands their outputs back, and moves a sequence on when it must."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterable

from tokenloom_proto.allowances import raised_allowance
from tokenloom_proto.errors import GenerationFailed, Overloaded, TokenloomError, Unavailable
from tokenloom_proto.share_tree import Branch
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.courier import Courier
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.flow_control import Traffic
from tokenloom_router.dispatch.load_balancer import LoadBalancer
from tokenloom_router.dispatch.notifier import Notifier
from tokenloom_router.dispatch.placement import find_destinations
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.ticket import Delivery, Ticket

LOST = "The model's shard stopped"
BYTES_PER_FLUSH = 2**20  # of sequences; the rest go in the event loop's next iteration
GATHER_S = 0.1  # the longest that a ticket waits to be sent with others, when no step is short of its like


class Dispatcher:
    """Owns the runs of all tickets.

    The `Queue` says which ticket is next, `find_destinations` where it may go, the `LoadBalancer` which of those is
    best, and each replica's `Traffic` whether it has room. Failover and the split of prefill from decode are one move:
    the ticket goes back to the queue, and its next run starts from the tokens that it has received.

    Nothing here waits for a shard. What happens in one iteration of the event loop is sent together, in the next.
    """

    def __init__(self, fleet: Fleet, queue: Queue) -> None:
        self.queue = queue
        self._fleet = fleet
        self._balancer = LoadBalancer()
        self._courier = Courier()
        self._traffic: dict[Replica, Traffic] = {}  # of those whose stream is open
        self._traffic_of_run: dict[int, Traffic] = {}  # by the run's id, until its final output
        self._unsplit_adapters: set[str] = set()
        self._is_flush_due = False
        self._late_flush: asyncio.TimerHandle | None = None
        self._runs_changed = Notifier()

    # What a sequence's reader calls.

    def add(self, ticket: Ticket) -> None:
        """A call for each sequence costs both processes much, so in a flood tickets go together, after a step."""
        self.queue.admit(ticket)
        key_and_priority = ticket.holder[:2]
        traffics = self._traffic.values()
        if not traffics or not all(traffic.is_stocked_with(key_and_priority) for traffic in traffics):
            self._flush_soon()
        elif not self._late_flush:
            self._late_flush = asyncio.get_running_loop().call_later(GATHER_S, self._flush_soon)

    def remove(self, ticket: Ticket) -> None:
        """Lets a ticket out, whether it has finished, runs or still waits. There is no other way out."""
        if ticket in self.queue.tickets:
            self.queue.remove(ticket)
            ticket.deliver = _discard  # or it and its reader would be a cycle, and await the garbage collector
            self._release_runs(ticket)
            self._runs_changed.notify()

    def mark_read(self, ticket: Ticket, num_tokens: int) -> None:
        """Lets a sequence run further ahead, once its reader has used up half of its allowance."""
        allowance = raised_allowance(ticket.allowance, num_tokens)
        if allowance is None:
            return
        ticket.allow(allowance)
        self.queue.charge(ticket)
        if traffic := self._traffic_of_run.get(ticket.run_id):
            traffic.allow(ticket.run_id, ticket.allowance)
            self._flush_soon()

    # What the server and its administration call.

    def fail_all(self, cause: str) -> None:
        """Gives an error to every sequence that waits or runs."""
        for ticket in self.queue.tickets:
            if not ticket.run_id or ticket.run_id in self._traffic_of_run:
                self._fail(ticket, Unavailable(cause))

    @contextlib.asynccontextmanager
    async def without_splits(self, adapter: str) -> AsyncIterator[None]:
        """Within this, none of the adapter's sequences is between two groups, where it would lose its weights."""

        def have_all_arrived() -> bool:
            return not any(self._is_between_groups(t) and t.sequence.adapter == adapter for t in self.queue.tickets)

        self._unsplit_adapters.add(adapter)
        try:
            await self._runs_changed.wait_until(have_all_arrived)
            yield
        finally:
            self._unsplit_adapters.remove(adapter)

    # What the supervisor of the replicas calls.

    def is_using(self, replica: Replica) -> bool:
        return replica in self._traffic and bool(self._traffic[replica].runs)

    async def wait_until_unused(self, replica: Replica) -> None:
        await self._runs_changed.wait_until(lambda: not self.is_using(replica))

    def on_joined(self, replica: Replica) -> None:
        self._traffic[replica] = Traffic(replica)
        self._balancer.add(replica)
        self._flush_soon()

    def on_unloaded(self) -> None:
        """Takes note that no replica will come, so that sequences which wait for a restart get an error."""
        self._flush_soon()

    def on_outputs(self, replica: Replica, outputs: Iterable[pb.Output]) -> None:
        """Takes in the outputs of one step."""
        traffic = self._traffic[replica]
        for output in outputs:
            run_id = output.id
            reason = output.finish.reason
            ticket = traffic.receive(run_id)
            if reason:
                traffic.end_run(run_id)
                del self._traffic_of_run[run_id]
                self._runs_changed.notify()
            if ticket.run_id != run_id or ticket not in self.queue.tickets:  # it has moved on, or been removed
                continue
            if reason:
                self._on_final_output(ticket, replica, output)
                continue
            ticket.receive(output)
            self._courier.send(ticket.deliver, output)
            if ticket.handover and replica.is_prefill and output.tokens:  # the first token: now a decode group goes on
                self._requeue(ticket)
            elif ticket.is_paused:
                traffic.mark_paused(run_id)
        if self.queue.waiting:
            self._flush_soon()

    def on_lost(self, replica: Replica) -> None:
        """Takes note that a replica's stream has ended, or that it has failed to join."""
        if traffic := self._traffic.pop(replica, None):
            self._balancer.remove(replica)
            for run_id, ticket in traffic.runs.items():
                del self._traffic_of_run[run_id]
                if ticket.run_id == run_id and ticket in self.queue.tickets:
                    self._fail_over(ticket, may_be_the_cause=not replica.is_condemned)
        self._flush_soon()

    # Ending a run.

    def _on_final_output(self, ticket: Ticket, replica: Replica, output: pb.Output) -> None:
        if output.finish.reason == pb.FINISH_REASON_UNAVAILABLE:  # the shard is stopping, and never started the run
            replica.stop_serving()
            if not ticket.has_output:
                ticket.fingerprints = None
            if replica.is_prefill:
                ticket.handover = None
            self._requeue(ticket)
        elif output.finish.reason == pb.FINISH_REASON_OVERLOADED:
            self._fail(ticket, Overloaded(f"Model is overloaded: {output.finish.message}"))
        else:
            ticket.receive(output, is_final=True)
            self._courier.send(ticket.deliver, output)

    def _fail_over(self, ticket: Ticket, may_be_the_cause: bool) -> None:
        """Has a sequence go on elsewhere, but only once if it may be what felled the replica."""
        is_split_by_client = bool(ticket.sequence.transfer.room)
        if (ticket.has_failed_over and may_be_the_cause) or is_split_by_client:
            self._fail(ticket, GenerationFailed(LOST))
            return
        self._release_runs(ticket)
        ticket.has_failed_over |= may_be_the_cause
        ticket.handover = None
        self._requeue(ticket)

    def _fail(self, ticket: Ticket, error: TokenloomError) -> None:
        self._courier.send(ticket.deliver, error)

    def _requeue(self, ticket: Ticket) -> None:
        ticket.run_id = 0
        self.queue.put_back(ticket)
        self._flush_soon()

    def _release_runs(self, ticket: Ticket) -> None:
        """Has the shards end the ticket's runs. There are two while a prefill group holds its pages."""
        for run_id in ticket.run_ids:
            if traffic := self._traffic_of_run.get(run_id):
                traffic.release(run_id)
                self._flush_soon()

    def _is_between_groups(self, ticket: Ticket) -> bool:
        """Says whether a split sequence has yet to be sent to its decode group."""
        if not ticket.handover:
            return False
        if not ticket.run_id:
            return True
        traffic = self._traffic_of_run.get(ticket.run_id)
        return traffic is not None and traffic.replica.is_prefill

    # Starting runs.

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        if self._late_flush:
            self._late_flush.cancel()
            self._late_flush = None
        self._start_waiting()
        for traffic in self._traffic.values():
            traffic.flush()
        self._runs_changed.notify()

    def _start_waiting(self) -> None:
        """Starts tickets in the queue's order, passing over those for which their own replicas have no room."""
        replicas = [replica for replica in self._fleet.serving if replica in self._traffic]
        if not replicas and self._fleet.expects_replica:
            return
        passed_over: set[Branch[Ticket]] = set()
        num_bytes = 0
        for ticket in self.queue.walk(passed_over):
            if num_bytes > BYTES_PER_FLUSH:
                self._flush_soon()
                break
            may_split = ticket.sequence.adapter not in self._unsplit_adapters
            destinations = find_destinations(ticket, replicas, may_split)
            candidates = [self._traffic[replica] for replica in destinations.replicas]
            if not candidates:
                self.queue.take(ticket)
                ticket.handover = None
                self._fail(ticket, GenerationFailed(LOST))
            elif traffic := self._balancer.choose(candidates, ticket):
                self.queue.take(ticket)
                num_bytes += self._start_run(ticket, traffic, destinations.is_split).ByteSize()
            else:
                passed_over.add(self._waits_with(ticket, [self._traffic[replica] for replica in replicas]))

    def _waits_with(self, ticket: Ticket, traffics: list[Traffic]) -> Branch[Ticket]:
        """Returns the tickets that need not be tried, since this one has found no room.

        If even a request with nothing in flight has no share left, nor have its peers. So a flood costs one try a step.
        """
        path = self.queue.path(ticket)
        if any(traffic.has_room or traffic.has_runs_of(ticket.holder) for traffic in traffics):
            return path.request
        if any(traffic.has_runs_of(ticket.holder[:2]) for traffic in traffics):
            return path.priority
        return path.owner

    def _start_run(self, ticket: Ticket, traffic: Traffic, is_split: bool) -> pb.Sequence:
        replica = traffic.replica
        sequence = ticket.remainder()
        if is_split:  # the prefill half, whose pages the decode half will ask for by this name
            sequence.transfer.room = secrets.token_hex(16)
            ticket.handover = pb.Transfer(room=sequence.transfer.room, source=replica.address)
        elif ticket.handover and replica.is_prefill:  # no decode group is left, so a prefill group does it all
            self._release_runs(ticket)
            ticket.handover = None
        elif ticket.handover:  # the decode half
            sequence.transfer.CopyFrom(ticket.handover)

        run_id = traffic.send(ticket, sequence)
        ticket.start_run(run_id, replica.fingerprints(sequence.adapter))
        ticket.note_author(replica)
        self._traffic_of_run[run_id] = traffic
        if len(self._fleet.replicas) > 1:  # with one there is nothing to choose, and no prompt is hashed
            self._balancer.remember(replica, ticket)
        return sequence


def _discard(delivery: Delivery) -> None:
    """Stands in for the reader of a ticket that was removed."""
