"""Admission: which requests are let in, under --max-concurrent-requests."""

import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from tokenloom_proto.errors import Overloaded
from tokenloom_proto.holdings import Holdings
from tokenloom_router.dispatch.notifier import Notifier

SEQUENCES_PER_PLACE = 64  # the memory of so many is covered by a request's place; a request with more is large
MIN_LARGE_SEQUENCES = 2**14  # that large requests may have together, however few places there are


@dataclass(eq=False, slots=True)
class Place:
    """One request's room, from before it is prepared until its last sequence has ended.

    Whoever holds a place must release it, or hand it to someone who will.
    """

    key_name: str
    number: int  # tells its request from all others at a shard
    _on_release: Callable[["Place"], None]

    def release(self) -> None:
        """Gives the room back. A second call does nothing."""
        self._on_release(self)


class Places:
    """Counts the requests that are open on one model, and refuses those for which there is no room.

    A request takes one place however many sequences it has, so its samples never keep another request out. One key
    alone may take all the places, and another then still gets its share of them.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._taken: dict[Place, int] = {}  # each with what it has of `_large_sequences`
        self._places = Holdings()
        self._large_sequences = Holdings()
        self._numbers = itertools.count(1 + secrets.randbits(63))  # several routers may feed one shard
        self._freed = Notifier()

    @property
    def room(self) -> int:
        """How many more requests would be let in, whatever their keys."""
        return max(0, self.capacity - len(self._taken))

    def reserve(self, key_name: str) -> Place:
        if not self._has_room_for(key_name):
            raise Overloaded(f"Model is overloaded: {len(self._taken)} requests are queued or running")
        place = Place(key_name, next(self._numbers), self._release)
        self._taken[place] = 0
        self._places.add((key_name,))
        return place

    def count_sequences(self, place: Place, num_sequences: int) -> None:
        """Refuses a large request if too many are open. Each sequence takes memory, even before it is queued."""
        if num_sequences <= SEQUENCES_PER_PLACE:
            return
        limit = max(SEQUENCES_PER_PLACE * self.capacity, MIN_LARGE_SEQUENCES)
        if not self._large_sequences.allows((place.key_name,), limit, num_sequences):
            raise Overloaded(
                f"Model is overloaded: open requests of more than {SEQUENCES_PER_PLACE} sequences "
                f"have {self._large_sequences.total} together"
            )
        self._taken[place] = num_sequences
        self._large_sequences.add((place.key_name,), num_sequences)

    async def wait_for_room(self, key_name: str) -> None:
        await self._freed.wait_until(lambda: self._has_room_for(key_name))

    def _has_room_for(self, key_name: str) -> bool:
        return self._places.allows((key_name,), self.capacity)

    def _release(self, place: Place) -> None:
        if place in self._taken:
            self._places.remove((place.key_name,))
            self._large_sequences.remove((place.key_name,), self._taken.pop(place))
            self._freed.notify()
