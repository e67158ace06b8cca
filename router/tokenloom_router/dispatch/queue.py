"""The sequences of the requests that were let in, and which of those that wait goes next."""

from collections.abc import Iterator

from tokenloom_proto.holdings import Holder, Holdings
from tokenloom_proto.share_tree import Branch
from tokenloom_proto.shares import FairQueue, Path, Share
from tokenloom_router.dispatch.notifier import Notifier
from tokenloom_router.dispatch.places import Places
from tokenloom_router.dispatch.ticket import Ticket

MAX_PASSES = 32  # each search starts at the front, so after passing over so many branches, one sweep finishes a walk


class Queue:
    """Holds the tickets, from when they are admitted until their readers are done, in the order of fair shares.

    It knows nothing of replicas. `capacity` bounds the requests, in `places`, and also the tickets: at that many, a
    request's further sequences stay outside, unless it has less than its share.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.places = Places(capacity)
        self.tickets: set[Ticket] = set()  # all that were admitted and not yet removed
        self.waiting: set[Ticket] = set()
        self._order = FairQueue[Ticket](can_be_served=self.waiting.__contains__)
        self._holdings = Holdings()
        self._removals = Notifier()

    def has_room_for(self, holder: Holder) -> bool:
        """Says whether a request may have another ticket. Its first needs no room but its place."""
        return self._holdings.allows(holder, self.capacity)

    def admit(self, ticket: Ticket) -> None:
        """Lets a ticket in to wait. The caller has seen to it that there is room."""
        self.tickets.add(ticket)
        self.waiting.add(ticket)
        self._holdings.add(ticket.holder)
        self._order.add(ticket, Share.of(ticket.sequence, ticket.prompt_part))

    def take(self, ticket: Ticket) -> None:
        """Ends a ticket's wait. Its prompt is charged at once, so that the next turn may be another's."""
        self.waiting.remove(ticket)
        self._order.start(ticket)
        if not ticket.run_ids:
            self._order.charge(ticket, len(ticket.prompt_part.prompt_ids), is_prompt=True)

    def put_back(self, ticket: Ticket) -> None:
        """Has a ticket wait again, where it was in the order."""
        self.waiting.add(ticket)
        self._order.stop(ticket)

    def charge(self, ticket: Ticket) -> None:
        """Counts the tokens that a ticket has generated since it was last charged. Once in many tokens is enough."""
        num_new = len(ticket.generated_ids) - ticket.num_charged
        if num_new and ticket in self.tickets:
            ticket.num_charged += num_new
            self._order.charge(ticket, num_new)

    def remove(self, ticket: Ticket) -> None:
        self.charge(ticket)
        self.tickets.remove(ticket)
        self.waiting.discard(ticket)
        self._holdings.remove(ticket.holder)
        self._order.remove(ticket)
        self._removals.notify()

    def path(self, ticket: Ticket) -> Path[Ticket]:
        return self._order.path(ticket)

    def walk(self, passed_over: set[Branch[Ticket]]) -> Iterator[Ticket]:
        """Yields the tickets that wait, in order. The caller takes each, or passes over a branch of its `path`."""
        while len(passed_over) < MAX_PASSES:
            ticket = self._order.next_waiting(passed_over)
            if ticket is None:
                return
            yield ticket
        for ticket in list(self._order):
            if ticket in self.waiting and passed_over.isdisjoint(self.path(ticket)):
                yield ticket

    async def wait_until_empty(self) -> None:
        await self._removals.wait_until(lambda: not self.tickets)
