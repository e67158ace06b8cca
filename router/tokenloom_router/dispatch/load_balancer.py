"""Picks one of the replicas that a sequence may go to, by their load and by what their prefix caches may hold."""

import itertools

from cachetools import LRUCache

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_router.dispatch.flow_control import Traffic
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.ticket import Ticket

MOST_SAVED_PAGES = 32  # a page in the cache makes up for one more sequence, up to this many
LEAST_SAVED_SHARE = 1 / 8  # of the prompt; a template that all share should not draw them all to one replica
MAX_SESSIONS = 100_000  # that are remembered for each replica


class LoadBalancer:
    """Remembers what each replica was sent since it joined, and guesses its prefix cache from that alone."""

    def __init__(self) -> None:
        self._histories: dict[Replica, _History] = {}
        self._choices = itertools.count(1)

    def add(self, replica: Replica) -> None:
        self._histories[replica] = _History(replica)

    def remove(self, replica: Replica) -> None:
        del self._histories[replica]

    def choose(self, candidates: list[Traffic], ticket: Ticket) -> Traffic | None:
        """Returns the best of the candidates, or None if the ticket must wait for room.

        A stuck replica gets work only if all are stuck. A session waits for the replica that has had its other turns.
        A ticket goes past a replica's budgets only if no candidate has room within them.
        """
        candidates = [traffic for traffic in candidates if not traffic.replica.is_stuck] or candidates
        for traffic in candidates:
            if ticket.hint.session in self._histories[traffic.replica].sessions:
                return traffic if traffic.has_room_for(ticket) else None
        with_room = [traffic for traffic in candidates if traffic.has_room]
        with_room = with_room or [traffic for traffic in candidates if traffic.has_room_for(ticket)]
        if not with_room:
            return None
        if len(with_room) == 1:
            return with_room[0]
        return self._cheapest(with_room, ticket.page_keys())

    def remember(self, replica: Replica, ticket: Ticket) -> None:
        """Notes that the ticket was sent to the replica."""
        history = self._histories[replica]
        history.last_choice = next(self._choices)
        for key in reversed(ticket.page_keys()):  # so that a prompt's end is forgotten before its start
            history.pages[key] = None
        if ticket.hint.session:
            history.sessions[ticket.hint.session] = None

    def _cheapest(self, candidates: list[Traffic], page_keys: list[bytes]) -> Traffic:
        """Weighs each candidate's sequences against the cached pages that it lacks. Equals alternate."""
        num_cached = {traffic: self._histories[traffic.replica].count_cached(page_keys) for traffic in candidates}
        most_cached = max(num_cached.values())

        def cost(traffic: Traffic) -> tuple[int, int]:
            num_missed = most_cached - num_cached[traffic]
            if num_missed <= LEAST_SAVED_SHARE * len(page_keys):  # too small a difference to be worth a busier replica
                num_missed = 0
            load = len(traffic.runs) + min(num_missed, MOST_SAVED_PAGES)
            return load, self._histories[traffic.replica].last_choice

        return min(candidates, key=cost)


class _History:
    """What one replica has been sent lately."""

    def __init__(self, replica: Replica) -> None:
        limits = replica.info.limits
        num_pages = limits.num_pages * limits.page_size // PAGE_SIZE
        self.pages = LRUCache[bytes, None](max(1, num_pages))
        self.sessions = LRUCache[str, None](MAX_SESSIONS)
        self.last_choice = 0

    def count_cached(self, page_keys: list[bytes]) -> int:
        """Returns how many of a prompt's leading pages the replica is likely to have."""
        for count, key in enumerate(page_keys):
            if key not in self.pages:
                return count
        return len(page_keys)
