"""Admission and order: which sequences are let in, and which of those that wait goes next."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter

from tokenloom_proto import rules
from tokenloom_proto.errors import Overloaded
from tokenloom_router.dispatch.notifier import Notifier
from tokenloom_router.dispatch.ticket import Ticket

OLDEST_EVERY = 8  # one in so many sequences that leave the queue is its oldest, whatever its priority
AHEAD_OF_ALL = -(2**63)  # as the first part of a ticket's `order`

_by_order = attrgetter("order")


class Place:
    """Room in the queue for a request that is being prepared, so that no request is prepared only to be refused.

    Whoever holds a place must release it, or hand it to someone who will.
    """

    def __init__(self, on_release: Callable[["Place"], None]) -> None:
        self._on_release = on_release

    def release(self) -> None:
        """Gives the room back. A second call does nothing."""
        self._on_release(self)


class Queue:
    """Holds the sequences that are let in, and keeps those that wait in order of priority and then of age.

    It counts sequences, and knows nothing of replicas. Each ticket and each `Place` takes one unit of the capacity,
    and a ticket keeps its unit while it runs and until its reader is done with it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tickets: set[Ticket] = set()  # all that were admitted and not yet removed
        self.waiting: list[Ticket] = []  # the next to go is first
        self._places: set[Place] = set()
        self._arrivals = itertools.count()
        self._num_taken_since_promotion = 0
        self._freed = Notifier()

    @property
    def room(self) -> int:
        return self.capacity - len(self.tickets) - len(self._places)

    def reserve(self) -> Place:
        if self.room <= 0:
            raise Overloaded(f"Model is overloaded: {self.capacity} sequences are queued or running")
        place = Place(self._release)
        self._places.add(place)
        return place

    def admit(self, ticket: Ticket) -> None:
        """Lets a ticket in to wait. The caller has seen to it that there is room."""
        sequence = ticket.sequence
        sequence.priority = max(sequence.priority, rules.LOWEST_ROUTER_PRIORITY)
        ticket.order = (-sequence.priority, next(self._arrivals))
        self.tickets.add(ticket)
        self.put_back(ticket)

    def put_back(self, ticket: Ticket) -> None:
        """Has an admitted ticket wait, with the priority and age that it had."""
        bisect.insort(self.waiting, ticket, key=_by_order)

    def take(self, tickets: Sequence[Ticket]) -> None:
        """Ends the wait of these tickets, which are given in the order of `waiting`."""
        if tickets:
            taken = set(tickets)
            end = self.waiting.index(tickets[-1]) + 1
            self.waiting[:end] = [ticket for ticket in self.waiting[:end] if ticket not in taken]
        self._promote_oldest(len(tickets))

    def remove(self, ticket: Ticket) -> None:
        self.tickets.remove(ticket)
        if not ticket.run_id and ticket in self.waiting:
            self.waiting.remove(ticket)
        self._freed.notify()

    async def wait_for_room(self) -> None:
        await self._freed.wait_until(lambda: self.room > 0)

    async def wait_until_empty(self) -> None:
        await self._freed.wait_until(lambda: not self.tickets)

    def _release(self, place: Place) -> None:
        self._places.discard(place)
        self._freed.notify()

    def _promote_oldest(self, num_taken: int) -> None:
        """Moves the oldest tickets to the front, so that priorities starve nobody.

        It goes by the number taken and not by the clock, or a long queue would be all old, and priorities would mean
        nothing.
        """
        if not self.waiting:
            self._num_taken_since_promotion = 0
            return
        num_due, self._num_taken_since_promotion = divmod(self._num_taken_since_promotion + num_taken, OLDEST_EVERY)
        if num_due:
            for ticket in heapq.nsmallest(num_due, self.waiting, key=_arrival):
                ticket.order = (AHEAD_OF_ALL, _arrival(ticket))
            self.waiting.sort(key=_by_order)


def _arrival(ticket: Ticket) -> int:
    return ticket.order[1]
