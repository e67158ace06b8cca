"""The one rule by which the router's queue and a shard's planner share a model among those who want it.

Whoever has been served the fewest tokens goes first: among owners, then among an owner's clients, then among a client's
requests. A request's own sequences go oldest first. A newcomer starts level with those present, so idling earns
nothing. Priority orders one client's requests, or everybody's if it may cross owners, and background work is below
every priority. But a priority that has long been passed over sends one sequence ahead for a while, so nobody waits for
ever. It goes by tokens and never by the clock, so it is the same on any machine.
"""

import itertools
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Set
from functools import partial
from typing import Any, Generic, NamedTuple

from tokenloom_proto.share_tree import BACKGROUND, Branch, Peers, Priorities, Request, Requests, T
from tokenloom_proto.v1 import shard_pb2 as pb


class Share(NamedTuple):
    """Whose turn a sequence takes: the message `Share`, with the sequence's priority."""

    owner: str = ""
    client: str = ""
    priority: int = 0
    request: int = 0  # 0: it is a request by itself
    crosses_priority: bool = False
    is_background: bool = False
    num_sequences: int = 0  # of the whole request, if they may not all be present
    most_tokens: float = math.inf  # of its prompt and its reply

    @classmethod
    def of(cls, sequence: pb.Sequence, prompt_part: pb.Sequence | None = None) -> "Share":
        """`prompt_part` has the prompt and the bound on new tokens, if the sequence is kept in parts."""
        share = sequence.share
        part = sequence if prompt_part is None else prompt_part
        is_bounded = part.stopping.HasField("max_new_tokens") or part.HasField("pooling")
        max_new_tokens = part.stopping.max_new_tokens if is_bounded else math.inf
        return cls(
            owner=share.owner,
            client=share.client,
            priority=sequence.priority,
            request=share.request,
            crosses_priority=share.crosses_priority,
            is_background=share.background,
            num_sequences=share.num_sequences,
            most_tokens=len(part.prompt_ids) + max_new_tokens,
        )

    @property
    def lane(self) -> float:
        """Its priority as other owners see it."""
        if self.is_background:
            return BACKGROUND
        return self.priority if self.crosses_priority else 0


class Path(NamedTuple, Generic[T]):
    """The branches that an item is in, from the root down. Each is named for whose it is, and orders the next."""

    root: Priorities[T]
    lane: Peers[T]
    owner: Peers[T]
    client: Priorities[T]
    priority: Requests[T]
    request: Request[T]


class Lead(NamedTuple, Generic[T]):
    """An owner, a client or a request that has been served more than an item's own has."""

    running: Collection[T]  # its items
    num_own: int  # that the item's own runs


class FairQueue(Generic[T]):
    """Holds items, which stand for sequences, from `add` to `remove`, and keeps them in the order of the rule.

    Its user charges each item for the tokens that it is served, and says which ones run. Only `add`, `remove` and
    `charge` change the order, so they must not be called during a walk. None of them looks at all the items.
    """

    def __init__(self, can_be_served: Callable[[T], bool] = lambda _: True) -> None:
        """Only an item that `can_be_served` is sent ahead for a priority that was passed over."""
        self._paths: dict[T, Path[T]] = {}
        priorities = partial(Priorities, can_be_served=can_be_served, paths=self._paths)
        self._root: Priorities[T] = priorities(None, 0)
        self._kinds: list[Callable[[Any, int], Branch[T]]] = [Peers, Peers, priorities, Requests]
        self._arrivals = itertools.count()
        self._starts = itertools.count()

    def __len__(self) -> int:
        return len(self._paths)

    def __contains__(self, item: T) -> bool:
        return item in self._paths

    def __iter__(self) -> Iterator[T]:
        """Give all items, whether they run or wait, in the order in which they are to be served."""
        return iter(self._root)

    @property
    def running(self) -> Set[T]:
        return self._root.running.keys()

    def path(self, item: T) -> Path[T]:
        """Give an item's branches. Each has a `size`, and the items that are `running`."""
        return self._paths[item]

    def add(self, item: T, share: Share) -> None:
        arrival = next(self._arrivals)
        keys = (share.lane, share.owner, share.client, share.priority)
        branches: list[Any] = [self._root]
        for key, kind in zip(keys, self._kinds, strict=True):
            parent = branches[-1]
            if key not in parent.children:
                parent.join(kind(key, arrival))
            branches.append(parent.children[key])
        requests = branches[-1]
        number = share.request or -1 - arrival
        if number not in requests.children:
            requests.join(Request(number, arrival, share.most_tokens * max(share.num_sequences, 1)))
        branches.append(requests.children[number])
        for branch in branches:
            branch.size += 1
        path = self._paths[item] = Path(*branches)
        path.request.items[item] = None
        path.request.width = max(path.request.width, path.request.size, share.num_sequences)

    def remove(self, item: T) -> None:
        self.stop(item)
        path = self._paths.pop(item)
        del path.request.items[item]
        for priorities in (path.root, path.client):
            if priorities.guest == item:
                priorities.end_visit()
        branches: tuple[Any, ...] = path
        path.root.size -= 1
        for parent, child in itertools.pairwise(branches):
            child.size -= 1
            if not child.size:
                parent.leave(child)

    def start(self, item: T) -> None:
        """Note that an item runs. It keeps its place in the order."""
        number = next(self._starts)
        for branch in self._paths[item]:
            branch.running[item] = number

    def stop(self, item: T) -> None:
        """Note that an item waits again, if it ran."""
        if item in self._root.running:
            for branch in self._paths[item]:
                del branch.running[item]

    def charge(self, item: T, num_tokens: int, is_prompt: bool = False) -> None:
        """Count tokens that an item was served. It takes a microsecond or two, so gather a few."""
        root, lane, owner, client, priority, request = self._paths[item]
        root.charge(lane, item, num_tokens, is_prompt)
        lane.charge(owner, item, num_tokens, is_prompt)
        owner.charge(client, item, num_tokens, is_prompt)
        client.charge(priority, item, num_tokens, is_prompt)
        priority.charge(request, item, num_tokens, is_prompt)

    def charge_repeated(self, item: T, num_tokens: int) -> None:
        """Count tokens that were computed again. They serve nobody, so they only use up the turn of a low priority."""
        path = self._paths[item]
        path.root.charge(path.lane, item, num_tokens, is_prompt=True)
        path.client.charge(path.priority, item, num_tokens, is_prompt=True)

    def next_waiting(self, passed_over: Container[Branch[T]] = ()) -> T | None:
        """Give the first item that does not run, and has none of those branches in its `path`."""
        return self._root.next_waiting(passed_over)

    def lines(self) -> Iterator[tuple[Iterable[T], int]]:
        """Give all items in their order, a client at a time, each line with the number of its items that run."""
        guest = self._root.guest
        if guest is not None:
            yield [guest], int(guest in self.running)
        for client in self._clients():
            if guest is None or self._paths[guest].client is not client:
                yield client, len(client.running)
            else:
                yield (item for item in client if item != guest), len(client.running.keys() - {guest})

    def standing(self, item: T) -> tuple[float, ...]:
        """Give a key that sorts items as the order does, but is equal for a client's items of one priority."""
        root, lane, owner, client, priority, _ = self._paths[item]
        return item != root.guest, lane.level, owner.level, client.level, item != client.guest, priority.level

    def outranks(self, item: T, other: T) -> bool:
        """Say whether an item goes before another by priority. Between owners, only a crossing priority counts."""
        mine, theirs = self._paths[item], self._paths[other]
        if mine.root.guest in (item, other):
            return mine.root.guest != other
        if mine.client is not theirs.client:
            return mine.lane.level < theirs.lane.level
        if mine.client.guest in (item, other):
            return mine.client.guest != other
        return mine.priority.level < theirs.priority.level

    def outranked_by(self, item: T) -> set[T]:
        """Give the running items that an item outranks."""
        path = self._paths[item]
        lower: set[T] = set()
        for parent, own in ((path.root, path.lane), (path.client, path.priority)):
            for child in parent.beyond(BACKGROUND if parent.guest == item else own.level):
                lower.update(child.running)
        return {other for other in lower if self.outranks(item, other)}

    def leads_over(self, item: T, num_tokens: int) -> Iterator[Lead[T]]:
        """Give the peers of an item's owner, client and request that run, and are more than that many tokens ahead."""
        _, lane, owner, client, priority, request = self._paths[item]
        for parent, own in ((lane, owner), (owner, client), (priority, request)):
            for peer in parent.beyond(own.level + num_tokens):
                yield Lead(peer.running, len(own.running))

    def weakest(self, among: Set[T]) -> T:
        """Choose which of these running items gives way: of the lowest priority, the last to have started."""
        return self._root.weakest(among)

    def _clients(self) -> Iterator[Priorities[T]]:
        lanes: list[Any] = self._root.order
        return (client for lane in lanes for owner in lane.order for client in owner.order)
