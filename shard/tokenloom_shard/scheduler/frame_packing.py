"""Chooses the size of a frame, and packs the pieces of a page into frames. All sizes are in bytes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ALIGNMENT = 64  # of every piece
# A state is many frames, all of which each step must list. So larger frames are worth this share of padding in it.
STATE_PADDING = 1 / 16


class Place(NamedTuple):
    frame: int  # which of its page's frames
    offset: int


class Packing(NamedTuple):
    places: list[Place]  # one for each piece
    used_bytes: list[int]  # at the start of each frame; the rest is padding

    @property
    def num_frames(self) -> int:
        return len(self.used_bytes)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(pieces: Sequence[int], frame_bytes: int) -> Packing:
    """Put each piece, the largest first, into the first frame that has room for it. No piece is ever split."""
    places = [Place(0, 0)] * len(pieces)
    used: list[int] = []
    largest_first = sorted(range(len(pieces)), key=pieces.__getitem__, reverse=True)
    for size, indices in itertools.groupby(largest_first, key=pieces.__getitem__):
        frame = 0
        for index in indices:
            while frame < len(used) and used[frame] + size > frame_bytes:
                frame += 1
            if frame == len(used):
                used.append(0)
            places[index] = Place(frame, used[frame])
            used[frame] += size
    return Packing(places, used)


def best_frame_bytes(pages: list[list[int]], state: list[int], least: int) -> int:
    """Give the largest of the sizes that waste least. `pages` has the pieces of one page of each cache group."""
    candidates = {least}
    for pieces in pages:
        candidates.update(itertools.accumulate(sorted(pieces, reverse=True)))
    if state:
        candidates.update([-(-size // max(state)) * max(state) for size in candidates])

    def padding(pieces: list[int], frame_bytes: int) -> float:
        return 1 - sum(pieces) / (pack(pieces, frame_bytes).num_frames * frame_bytes) if pieces else 0

    def waste(frame_bytes: int) -> float:
        state_waste = max(0, padding(state, frame_bytes) - STATE_PADDING)
        return state_waste + sum(padding(pieces, frame_bytes) for pieces in pages)

    wastes = {}
    for size in sorted((size for size in candidates if size >= least), reverse=True):
        wastes[size] = waste(size)
        if not wastes[size]:
            break
    return min(wastes, key=wastes.__getitem__)


def least_frame_bytes(pages: Iterable[tuple[list[int], int]], least: int) -> int:
    """Give a size, as small as a search finds, with which the pieces of each page fit in its number of frames."""
    pages = list(pages)
    too_small = least - ALIGNMENT
    enough = max(least, *(sum(pieces) for pieces, _ in pages))
    while enough - too_small > ALIGNMENT:
        size = aligned((too_small + enough) // 2)
        if all(pack(pieces, size).num_frames <= num_frames for pieces, num_frames in pages):
            enough = size
        else:
            too_small = size
    return enough
