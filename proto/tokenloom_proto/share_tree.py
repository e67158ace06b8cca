"""The accounts behind `shares.py`: a branch for each owner, client, priority and request that is present."""

import bisect
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Set
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

BACKGROUND = -math.inf  # the priority of background work
MOST_LEAD = 8192  # tokens by which a peer may be ahead of an even split; what it gets beyond that is forgotten
FEW = 8  # a request with more sequences than this is wide

CROWD = 32  # requests
SHORT_RATIO = 8  # a request is short if it fits one turn, and the others may ask for this many times as much
SHORT_SHARE = 1 / 16

GUEST_TOKENS = 128  # that a sequence draws when it goes first for a priority that was passed over
SEARCH_EVERY_TOKENS = 256  # how often to look for such a priority

T = TypeVar("T", bound=Hashable)

_by_place = attrgetter("level", "arrival")


class Patience(NamedTuple):
    """How long a priority is passed over, in tokens that go to the others."""

    at_first: int
    per_token: int  # for each token that it had when it last went first


LOW_PATIENCE = Patience(8192, 16)
BACKGROUND_PATIENCE = Patience(2048, 100)


class Branch(Generic[T]):
    """The items that have a part of their share in common. It lasts for as long as it has any."""

    def __init__(self, key: Any = None, arrival: int = 0) -> None:
        self.key = key  # within its parent
        self.arrival = arrival
        self.size = 0
        self.most_tokens = math.inf  # a request's: all that it may ask for, going by its first item
        self.width = 0  # a request's: the most items that it has had at once, or has announced
        self.running: dict[T, int] = {}  # each with a number that is higher the later it started
        # Its parent keeps these.
        self.level: float = 0  # the lowest among siblings goes first
        self.turn_tokens = 0  # those of its present turn, which `level` does not count yet
        self.served_at = 0  # a priority's: how many tokens its parent had counted when it last had any

    def __iter__(self) -> Iterator[T]:
        """Give the items in the order in which they are to be served."""
        raise NotImplementedError

    def next_waiting(self, passed_over: Container["Branch[T]"]) -> T | None:
        """Give the first item that does not run, and is in none of those branches."""
        raise NotImplementedError

    def weakest(self, among: Set[T]) -> T:
        """Choose which of these running items, all its own, is to give way."""
        raise NotImplementedError


class Request(Branch[T]):
    """A request's sequences, of which the oldest goes first."""

    def __init__(self, key: Any, arrival: int, most_tokens: float) -> None:
        super().__init__(key, arrival)
        self.most_tokens = most_tokens
        self.items: dict[T, None] = {}  # the oldest is first

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def next_waiting(self, passed_over: Container[Branch[T]]) -> T | None:
        return next(itertools.filterfalse(self.running.__contains__, self.items), None)

    def weakest(self, among: Set[T]) -> T:
        return max(among, key=self.running.__getitem__)


class Fork(Branch[T]):
    """A branch that has others under it, and keeps them in order."""

    guest: T | None = None  # an item that goes ahead of all of them for a while

    def __init__(self, key: Any = None, arrival: int = 0) -> None:
        super().__init__(key, arrival)
        self.children: dict[Hashable, Branch[T]] = {}
        self.order: list[Branch[T]] = []

    def __iter__(self) -> Iterator[T]:
        items = itertools.chain.from_iterable(self.order)
        guest = self.guest
        return items if guest is None else itertools.chain([guest], (item for item in items if item != guest))

    def next_waiting(self, passed_over: Container[Branch[T]]) -> T | None:
        for child in self.order:
            has_waiting = child.size > len(child.running)
            if has_waiting and child not in passed_over and (item := child.next_waiting(passed_over)) is not None:
                return item
        return None

    def join(self, child: Branch[T]) -> None:
        self.children[child.key] = child
        bisect.insort(self.order, child, key=_by_place)

    def leave(self, child: Branch[T]) -> None:
        del self.children[child.key]
        del self.order[bisect.bisect_left(self.order, _by_place(child), key=_by_place)]

    def charge(self, child: Branch[T], item: T, num_tokens: int, is_prompt: bool) -> None:
        raise NotImplementedError

    def beyond(self, level: float) -> list[Branch[T]]:
        """List the children that have a higher level than that, and items that run."""
        start = bisect.bisect_right(self.order, (level, math.inf), key=_by_place)
        return [child for child in self.order[start:] if child.running]


class Peers(Fork[T]):
    """Owners, or one owner's clients. The one that has been served the fewest tokens goes first.

    A level moves only by whole turns, so that the order does not change with every token.
    """

    turn = 128
    most_credit = 8192  # tokens by which a peer that is served may stay behind an even split

    def __init__(self, key: Any = None, arrival: int = 0) -> None:
        super().__init__(key, arrival)
        self._even: float = 0  # the level that all would have if each token were split among those present

    def join(self, child: Branch[T]) -> None:
        child.level = self._starting_level(child)
        super().join(child)

    def charge(self, child: Branch[T], item: T, num_tokens: int, is_prompt: bool) -> None:
        self._even += num_tokens / len(self.order)
        child.turn_tokens += num_tokens
        if child.turn_tokens >= self.turn:
            self._end_turn(child)

    def weakest(self, among: Set[T]) -> T:
        """Take the item that started last, and so loses least. But spare the peers that run far fewer than another.

        Levels play no part. They change all the time, so peers would undo each other's work in turn.
        """
        groups = {child: items for child in self.order if child.running and (items := child.running.keys() & among)}
        most = max(map(self._bulk, groups))
        weakest = [child.weakest(items) for child, items in groups.items() if 2 * self._bulk(child) > most]
        return max(weakest, key=self.running.__getitem__)

    def _starting_level(self, child: Branch[T]) -> float:
        """Start it level with the least served. That level keeps rising, or newcomers could starve the others."""
        least = self.order[0].level if self.order else self._even
        return max(least, self._even - self.most_credit)

    def _bulk(self, child: Branch[T]) -> int:
        return len(child.running)

    def _end_turn(self, child: Branch[T]) -> None:
        del self.order[bisect.bisect_left(self.order, _by_place(child), key=_by_place)]
        child.level = max(child.level + child.turn_tokens, self._even - self.most_credit)
        child.turn_tokens = 0
        self._even = max(self._even, child.level - MOST_LEAD)
        bisect.insort(self.order, child, key=_by_place)


class Requests(Peers[T]):
    """The requests of one priority, which are peers too.

    One that is not wide has a long turn, in which its prompts do not count. So ordinary requests run in the order of
    their arrival, and end one after the other and not all late. But a short one need not wait for the turns of a crowd
    of long ones: it may go to the front, as far as `SHORT_SHARE` of the tokens allows.
    """

    turn = 512  # for each of its sequences
    most_credit = 0

    def __init__(self, key: Any, arrival: int) -> None:
        super().__init__(key, arrival)
        self._tokens_for_short: float = self.turn

    def charge(self, child: Branch[T], item: T, num_tokens: int, is_prompt: bool) -> None:
        if self._tokens_for_short < self.turn:
            self._tokens_for_short += num_tokens * SHORT_SHARE
        self._even += num_tokens / len(self.order)
        is_wide = child.width > FEW
        if is_wide or not is_prompt:
            child.turn_tokens += num_tokens
        if is_wide or child.turn_tokens >= self.turn * child.size:
            self._end_turn(child)

    def _starting_level(self, child: Branch[T]) -> float:
        is_crowded = len(self.order) >= CROWD
        if is_crowded and child.most_tokens <= min(self._tokens_for_short, self.turn):
            typical = self.order[len(self.order) // 2]
            if child.most_tokens * SHORT_RATIO <= typical.most_tokens:
                self._tokens_for_short -= child.most_tokens
                return self.order[0].level - 2 * self.turn  # so far ahead that the others make room for it
        return super()._starting_level(child)

    def _bulk(self, child: Branch[T]) -> int:
        return len(child.running) if child.width > FEW else 1


class Priorities(Fork[T]):
    """Priorities, each a child's key. The highest goes first, but one that has long been passed over sends a guest.

    There is one guest at a time. It goes first until it has drawn `GUEST_TOKENS` or has ended.
    """

    def __init__(
        self, key: Any, arrival: int, can_be_served: Callable[[T], bool], paths: Mapping[T, Iterable[Branch[T]]]
    ) -> None:
        super().__init__(key, arrival)
        self._paths = paths
        self._can_be_served = can_be_served
        self._num_tokens = 0
        self._search_at = 0  # when to look for a guest, or to give up on one that is not being served
        self._guest_from: Branch[T] = self
        self._guest_tokens = 0
        self._guest_draws = 0

    def next_waiting(self, passed_over: Container[Branch[T]]) -> T | None:
        guest = self.guest
        if guest is None or guest in self.running or any(branch in passed_over for branch in self._paths[guest]):
            return super().next_waiting(passed_over)
        return guest

    def join(self, child: Branch[T]) -> None:
        child.level = -child.key
        child.served_at = self._num_tokens
        super().join(child)

    def charge(self, child: Branch[T], item: T, num_tokens: int, is_prompt: bool) -> None:
        self._num_tokens += num_tokens
        child.served_at = self._num_tokens
        if item == self.guest:
            self._charge_guest(num_tokens, is_prompt)
        elif self._num_tokens >= self._search_at:
            if self.guest is None:
                self._look_for_guest()
            else:
                self.end_visit()

    def end_visit(self) -> None:
        self.guest = None
        self._guest_from.served_at = self._num_tokens
        self._search_at = self._num_tokens + _patience(self._guest_from).per_token * self._guest_tokens

    def weakest(self, among: Set[T]) -> T:
        among = among - {self.guest} or among
        lowest = next(child for child in reversed(self.order) if not child.running.keys().isdisjoint(among))
        return lowest.weakest(lowest.running.keys() & among)

    def _charge_guest(self, num_tokens: int, is_prompt: bool) -> None:
        self._guest_tokens += num_tokens
        if not is_prompt:
            self._guest_draws += num_tokens
        self._search_at = self._num_tokens + _patience(self._guest_from).at_first
        if self._guest_draws >= GUEST_TOKENS:
            self.end_visit()

    def _look_for_guest(self) -> None:
        self._search_at = self._num_tokens + SEARCH_EVERY_TOKENS
        starved = [child for child in self.order[1:] if self._num_tokens - child.served_at >= _patience(child).at_first]
        for child in sorted(starved, key=attrgetter("served_at")):
            self.guest = next(filter(self._can_be_served, child), None)
            if self.guest is not None:
                self._guest_from = child
                self._guest_tokens = 0
                self._guest_draws = 0
                self._search_at = self._num_tokens + _patience(child).at_first
                return


def _patience(priority: Branch[T]) -> Patience:
    return BACKGROUND_PATIENCE if priority.key == BACKGROUND else LOW_PATIENCE
