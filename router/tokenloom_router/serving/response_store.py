"""The stored responses of OpenAI's Responses API: in memory, bounded in bytes, and expiring.

A response holds its whole conversation, and the next turn's holds it again. So that a long one costs no more than its
length, conversations are paths in a tree of items, and share the steps with which they begin. That holds whether a
client names the earlier response or sends the history again.
"""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pydantic_core

OVERHEAD_BYTES = 400  # what Python spends on a response, an item or a step, beside its JSON
SWEEP_S = 10  # the longest that an expired response stays in memory


def to_stored_json(value: object) -> bytes:
    """A body's number that is too large for a float was read as infinity, which could not be read back."""
    return pydantic_core.to_json(value, inf_nan_mode="null")


class Item(NamedTuple):
    """One item of a conversation."""

    json: bytes
    id: str = ""  # by which it can be found, if this server wrote it


@dataclass(frozen=True)
class Record:
    """A response, as it goes into the store and as it comes out."""

    outcome: bytes  # the fields that are its own, such as its status
    settings: bytes  # the fields that it repeats from its request, which most turns have in common
    input: Sequence[Item]  # from the conversation's start
    output: Sequence[Item]


@dataclass(eq=False, slots=True)
class _SharedItem:
    """The one copy of an item that an owner has, however many conversations have it."""

    owner: str
    item: Item
    num_holders: int = 0  # steps


@dataclass(eq=False, slots=True)
class _Step:
    """An item at one place in a conversation."""

    previous: "_Step | None"
    shared: _SharedItem
    num_holders: int = 0  # the steps that follow it, and the responses that end with it


@dataclass(slots=True)
class _Entry:
    outcome: bytes
    settings: _Step
    last_step: _Step
    num_output_items: int
    used_at: float


class ResponseStore:
    """Owns all stored responses. Each has an owner, and does not exist for any other. Use it on the event loop only.

    A response lasts `lifetime_s` from its last use. When memory is short, the least recently used goes first. An item
    lasts as long as any response has it in its conversation.

    With `evicts_by_owner` it is the least recently used of the owner that holds most, so a busy key pushes out its own.
    """

    def __init__(
        self,
        max_bytes: int,
        lifetime_s: float,
        clock: Callable[[], float] = time.monotonic,
        evicts_by_owner: bool = False,
    ) -> None:
        self.max_bytes = max_bytes
        self.lifetime_s = lifetime_s
        self.num_bytes = 0
        self.num_evicted = 0  # responses that went for want of room
        self._clock = clock
        self._evicts_by_owner = evicts_by_owner
        self._bytes_by_owner = Counter[str]()
        self._ids_by_owner: dict[str, OrderedDict[str, None]] = {}  # in the order of `_entries`
        self._entries = OrderedDict[tuple[str, str], _Entry]()  # by owner and id; the least recently used is first
        self._steps: dict[tuple[_Step | None, _SharedItem], _Step] = {}
        self._items: dict[tuple[str, Item], _SharedItem] = {}
        self._items_by_id: dict[tuple[str, str], Item] = {}

    @property
    def num_responses(self) -> int:
        return len(self._entries)

    async def run(self) -> None:
        """Frees what expires while the store is not used, until it is cancelled."""
        while True:
            await asyncio.sleep(SWEEP_S)
            self._expire()

    def add(self, owner: str, id_: str, record: Record) -> bool:
        """Stores a response under a new id, and says whether it did. One that could never fit pushes no other out."""
        items = [*record.input, *record.output]
        if _bytes_alone(record, items) > self.max_bytes:
            return False
        self._expire()
        self._entries[owner, id_] = _Entry(
            outcome=record.outcome,
            settings=self._hold(owner, [Item(record.settings)]),
            last_step=self._hold(owner, items),
            num_output_items=len(record.output),
            used_at=self._clock(),
        )
        self._ids_by_owner.setdefault(owner, OrderedDict())[id_] = None
        self._count(owner, OVERHEAD_BYTES + len(record.outcome))
        while self.num_bytes > self.max_bytes:
            self._remove(self._next_to_evict())
            self.num_evicted += 1
        return (owner, id_) in self._entries

    def get(self, owner: str, id_: str) -> Record | None:
        """Returns a response, which counts as a use of it."""
        self._expire()
        entry = self._entries.get((owner, id_))
        if entry is None:
            return None
        entry.used_at = self._clock()
        self._entries.move_to_end((owner, id_))
        self._ids_by_owner[owner].move_to_end(id_)
        items = _path_to(entry.last_step)
        num_input_items = len(items) - entry.num_output_items
        return Record(entry.outcome, entry.settings.shared.item.json, items[:num_input_items], items[num_input_items:])

    def find_items(self, owner: str, ids: Sequence[str]) -> list[Item | None]:
        self._expire()
        return [self._items_by_id.get((owner, id_)) for id_ in ids]

    def delete(self, owner: str, id_: str) -> bool:
        """Says whether there was such a response."""
        self._expire()
        if (owner, id_) not in self._entries:
            return False
        self._remove((owner, id_))
        return True

    def _count(self, owner: str, num_bytes: int) -> None:
        self.num_bytes += num_bytes
        self._bytes_by_owner[owner] += num_bytes

    def _next_to_evict(self) -> tuple[str, str]:
        if not self._evicts_by_owner:
            return next(iter(self._entries))
        owner = max(self._bytes_by_owner, key=self._bytes_by_owner.__getitem__)
        return owner, next(iter(self._ids_by_owner[owner]))

    def _expire(self) -> None:
        cutoff = self._clock() - self.lifetime_s
        while self._entries:
            key, oldest = next(iter(self._entries.items()))
            if oldest.used_at > cutoff:
                return
            self._remove(key)

    def _remove(self, key: tuple[str, str]) -> None:
        owner, id_ = key
        entry = self._entries.pop(key)
        self._count(owner, -(OVERHEAD_BYTES + len(entry.outcome)))
        self._release(entry.settings)
        self._release(entry.last_step)
        del self._ids_by_owner[owner][id_]
        if not self._ids_by_owner[owner]:
            del self._ids_by_owner[owner]
            del self._bytes_by_owner[owner]

    def _hold(self, owner: str, items: Sequence[Item]) -> _Step:
        """Returns the last step of the path with these items, of which there must be some. Pass it to `_release`."""
        step = None
        for item in items:
            shared = self._items.get((owner, item)) or self._add_item(owner, item)
            step = self._steps.get((step, shared)) or self._add_step(step, shared)
        assert step
        step.num_holders += 1
        return step

    def _add_item(self, owner: str, item: Item) -> _SharedItem:
        shared = _SharedItem(owner, item)
        self._items[owner, item] = shared
        if item.id:
            self._items_by_id[owner, item.id] = item
        self._count(owner, OVERHEAD_BYTES + len(item.json))
        return shared

    def _add_step(self, previous: _Step | None, shared: _SharedItem) -> _Step:
        step = _Step(previous, shared)
        self._steps[previous, shared] = step
        shared.num_holders += 1
        if previous:
            previous.num_holders += 1
        self._count(shared.owner, OVERHEAD_BYTES)
        return step

    def _release(self, last_step: _Step) -> None:
        """Frees a path from its end, as far back as nothing else holds it."""
        step: _Step | None = last_step
        while step:
            step.num_holders -= 1
            if step.num_holders:
                return
            del self._steps[step.previous, step.shared]
            self._count(step.shared.owner, -OVERHEAD_BYTES)
            self._release_item(step.shared)
            step = step.previous

    def _release_item(self, shared: _SharedItem) -> None:
        shared.num_holders -= 1
        if shared.num_holders:
            return
        del self._items[shared.owner, shared.item]
        self._items_by_id.pop((shared.owner, shared.item.id), None)
        self._count(shared.owner, -(OVERHEAD_BYTES + len(shared.item.json)))


def _bytes_alone(record: Record, items: Sequence[Item]) -> int:
    """Returns the most that a response would take of a store that had no other."""
    texts = [record.settings, *(item.json for item in items)]
    return OVERHEAD_BYTES + len(record.outcome) + sum(2 * OVERHEAD_BYTES + len(text) for text in texts)


def _path_to(last_step: _Step) -> list[Item]:
    items = []
    step: _Step | None = last_step
    while step:
        items.append(step.shared.item)
        step = step.previous
    return items[::-1]
