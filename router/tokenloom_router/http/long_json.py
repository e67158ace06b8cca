"""Writes JSON in small pieces, so that a long reply never exists as Python objects, or holds the GIL for long."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import pydantic_core

PIECE_BYTES = 2**16  # about how much is written at once
MAX_BATCH_GROWTH = 4  # from one batch of items to the next, since later items may be larger

T = TypeVar("T")

_MARK = secrets.token_hex(16)  # stands for a long list while what surrounds it is written; it is never sent
_WRITTEN_MARK = f'"{_MARK}"'.encode()


def long_list(items: Iterable[T]) -> list[T]:
    """Stands for a list in a reply. Its items are made only as they are written, and it can be written only once."""
    return cast(list[T], _LongList(items))


def growing_list(items: Sequence[Any], render: Callable[[Any], T]) -> list[T]:
    """Stands for a list that a stream repeats as `items` grows. Each item is rendered only once."""
    return cast(list[T], _GrowingList(items, render))


def json_pieces(value: object) -> Iterator[bytes]:
    """Yields the value as JSON. It may hold long lists, growing lists and arrays. No piece ends within a character."""
    return _filled(*_outline(value))


class _LongList:
    def __init__(self, items: Iterable[object]) -> None:
        self._items = items

    def pieces(self) -> Iterator[bytes]:
        """Yields what goes between the brackets."""
        return _item_pieces(self._items, is_first=True)


class _GrowingList(Generic[T]):
    def __init__(self, items: Sequence[Any], render: Callable[[Any], T]) -> None:
        self._items = items
        self._render = render
        self._num_written = 0
        self._written = [b""]

    def pieces(self) -> Iterator[bytes]:
        """Yields what goes between the brackets."""
        yield from self._written
        new = self._items[self._num_written :]
        for piece in _item_pieces(map(self._render, new), is_first=self._num_written == 0):
            if len(self._written[-1]) < PIECE_BYTES:
                self._written[-1] += piece
            else:
                self._written.append(piece)
            yield piece
        self._num_written += len(new)


_Lists = list[_LongList | _GrowingList[Any]]


def _outline(value: object) -> tuple[bytes, _Lists]:
    """Returns the JSON with a mark in place of each long list, and those lists."""
    lists: _Lists = []

    def stand_in(unknown: Any) -> object:
        if isinstance(unknown, _LongList | _GrowingList):
            lists.append(unknown)
            return _MARK
        return unknown.tolist()  # an array becomes Python's numbers only for as long as it takes to write them

    return pydantic_core.to_json(value, inf_nan_mode="null", fallback=stand_in), lists


def _filled(outline: bytes, lists: _Lists) -> Iterator[bytes]:
    """Yields the outline, with each list written out in its mark's place."""
    if not lists:
        yield outline
        return
    first, *others = outline.split(_WRITTEN_MARK)
    yield first
    for one, after in zip(lists, others, strict=True):
        yield b"["
        yield from one.pieces()
        yield b"]" + after


def _item_pieces(items: Iterable[object], is_first: bool) -> Iterator[bytes]:
    """Items are written in batches, whose size follows that of the items seen so far."""
    remaining = iter(items)
    count = 1  # a single item may be as long as the request's body
    while batch := list(itertools.islice(remaining, count)):
        outline, lists = _outline(batch)
        if not is_first:
            yield b","
        is_first = False
        yield from _filled(outline[1:-1], lists)  # without the batch's own brackets
        count_that_fits = count * PIECE_BYTES // len(outline)
        count = max(1, min(count_that_fits, MAX_BATCH_GROWTH * count))
