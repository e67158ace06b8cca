"""The files of the prefix cache on disk. An entry is one page's frames, from all ranks, followed by a checksum.

A page is named after its prefix, so finding it takes no index, and a conversation that grows only adds entries. A page
that is larger than a batch, as a recurrent state may be, is cut into several entries.

A replica that is found to be wrong revokes its model's entries: it removes them, and leaves an empty file whose time
says when. By that file, others learn that what they have read is in doubt, and that they must not write it back.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tokenloom_shard.disk.checksums import CHECKSUM_BYTES, DamagedEntry, checksum, hash_piece
from tokenloom_shard.disk.folder import Entries, EntryFolder, OverLimit, UntrustedFolder, WritersTurn
from tokenloom_shard.scheduler.page_names import PageName

SCOPE_BYTES = 8  # an entry's key starts with so much of its model's hash, by which a flush finds it
NAME_BYTES = 16
UNREADABLE = (errno.EIO, errno.EACCES, errno.EBADMSG)  # these errors are the entry's own, so it is replaced


class Revoked(Exception):
    """The model's entries have been revoked since the store began to trust them."""

    def __init__(self, at_ns: int) -> None:
        super().__init__(at_ns)
        self.at_ns = at_ns


class Piece(NamedTuple):
    """What one entry holds: a page's frames from `start` up to `end`. Mostly that is all of them."""

    page: PageName
    start: int
    end: int

    @property
    def num_frames(self) -> int:
        return self.end - self.start


class ReadPieces(NamedTuple):
    num_sound: int  # leading pieces that were there, and not damaged
    data: memoryview  # their frames
    is_next_damaged: bool


def open_folder(named: Path, most_bytes: int) -> EntryFolder:
    """Give our own folder within the one that the operator has named, which may be open to others or hold anything."""
    path = named / f"prefixes-{os.geteuid()}"
    return EntryFolder(path, 2 * (SCOPE_BYTES + NAME_BYTES), ".page", most_bytes, is_private=True)


@dataclass(frozen=True)
class PageStore:
    """One model's view of the folder. Methods that are not marked otherwise wait for the disk, and raise `OSError`."""

    folder: EntryFolder
    format: str  # names all that decides a page's bytes, beside the fingerprint and the page's name
    fingerprint: str
    frames_per_page: tuple[int, ...]  # for each kind of page
    frame_bytes: int  # over all ranks
    batch_frames: int  # the most that are read or written at once
    trusted_since_ns: int = field(default_factory=time.time_ns)  # after a later revocation, it raises `Revoked`

    # These do not touch the disk.

    def for_weights(self, fingerprint: str) -> "PageStore":
        return replace(self, fingerprint=fingerprint)

    def pieces(self, pages: Iterable[PageName]) -> Iterator[Piece]:
        for page in pages:
            num_frames = self.frames_per_page[page.kind]
            for start in range(0, num_frames, self.batch_frames):
                yield Piece(page, start, min(start + self.batch_frames, num_frames))

    # Reading.

    @contextlib.contextmanager
    def looking_up(self) -> Iterator[Callable[[PageName], bool]]:
        """Yield a function that says whether all of a page is there, without reading it."""
        with self.folder.opened() as entries:
            self._check_not_revoked(entries)
            yield partial(self._has, entries)

    def read(self, pieces: list[Piece]) -> ReadPieces:
        """Read pieces up to the first that is missing or damaged. It raises nothing."""
        data = memoryview(bytearray(self.frame_bytes * sum(piece.num_frames for piece in pieces)))
        filled = 0
        num_sound = 0
        is_next_damaged = False
        try:
            with self.folder.opened() as entries:
                for piece in pieces:
                    end = filled + piece.num_frames * self.frame_bytes
                    _read_entry(entries, self._key(piece), data[filled:end])
                    filled = end
                    num_sound += 1
        except (DamagedEntry, OSError) as error:
            is_next_damaged = isinstance(error, DamagedEntry)
        return ReadPieces(num_sound, data[:filled], is_next_damaged)

    # Writing.

    def tidy(self, now_ns: int) -> None:
        """Make the folder, remove what a crash has left, and come down to the limit, which may have been lowered."""
        with self._turn_to_write() as turn, contextlib.suppress(OverLimit):
            turn.make_room(0, now_ns)

    def mark_as_used(self, used_ns: Mapping[Piece, int]) -> dict[Piece, int]:
        """Note when pieces were used, unless they have been since. Give those that are missing, with their times."""
        missing = {}
        try:
            with self.folder.opened() as entries:
                for piece, ours_ns in used_ns.items():
                    if not _mark_if_there(entries, self._key(piece), ours_ns):
                        missing[piece] = ours_ns
        except FileNotFoundError:  # the folder has been deleted
            return dict(used_ns)
        return missing

    def write(self, used_ns: Mapping[Piece, int], data: memoryview) -> int:
        """Write pieces, whose frames `data` has in their order, and give the bytes that this took.

        A piece evicts only entries that were used before it. If those are too few, it is left out.
        """
        written_bytes = 0
        with self._turn_to_write() as turn:
            self._check_not_revoked(turn)
            for piece, piece_ns in used_ns.items():
                frames = data[: piece.num_frames * self.frame_bytes]
                data = data[len(frames) :]
                key = self._key(piece)
                if _mark_if_there(turn, key, piece_ns):  # another sequence or replica was first
                    continue
                size = len(frames) + CHECKSUM_BYTES
                with contextlib.suppress(OverLimit):
                    turn.make_room(size, keep_from_ns=piece_ns)
                    turn.publish(key, size, partial(_write_entry, key, frames, piece_ns))
                    written_bytes += size
        return written_bytes

    def remove(self, pieces: Iterable[Piece]) -> None:
        with self._turn_to_write() as turn:
            for piece in pieces:
                turn.remove(self._key(piece))

    def remove_all(self) -> None:
        """Remove this model's entries, and leave those of others."""
        try:
            with self.folder.opened():
                pass
        except (FileNotFoundError, NotADirectoryError, UntrustedFolder):  # so nothing is read from there either
            return
        with self._turn_to_write() as turn:
            self._remove_ours(turn)

    def revoke(self) -> None:
        """Remove this model's entries, and tell all who have read any. The note comes last, after any such read."""
        with self._turn_to_write() as turn:
            self._remove_ours(turn)
            turn.publish(self._revocation_key, 0, lambda _: time.time_ns())

    def _remove_ours(self, turn: WritersTurn) -> None:
        scope = self._scope[:SCOPE_BYTES].hex()
        for entry in turn.list_entries():
            if entry.key.startswith(scope):
                turn.remove(entry.key)

    def _check_not_revoked(self, entries: Entries) -> None:
        revoked_ns = entries.last_used_ns(self._revocation_key)
        if revoked_ns is not None and revoked_ns > self.trusted_since_ns:
            raise Revoked(revoked_ns)

    def _turn_to_write(self) -> contextlib.AbstractContextManager[WritersTurn]:
        self.folder.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.folder.turn_to_write()

    def _has(self, entries: Entries, page: PageName) -> bool:
        return all(entries.last_used_ns(self._key(piece)) is not None for piece in self.pieces([page]))

    @cached_property
    def _scope(self) -> bytes:
        return blake2b(f"{self.fingerprint} {self.format}".encode()).digest()

    @property
    def _revocation_key(self) -> str:
        return f"revoked-{self._scope[:SCOPE_BYTES].hex()}"  # which is no entry's, so it is never evicted

    def _key(self, piece: Piece) -> str:
        place = f"{piece.page.kind} {piece.start} {piece.end}".encode()
        name = blake2b(piece.page.key + place, key=self._scope, digest_size=NAME_BYTES)
        return self._scope[:SCOPE_BYTES].hex() + name.hexdigest()


def _mark_if_there(entries: Entries, key: str, used_ns: int) -> bool:
    """Say whether there is such an entry. If so, note this use of it, unless it has had a later one."""
    last_ns = entries.last_used_ns(key)
    if last_ns is not None and last_ns < used_ns:
        entries.mark_as_used(key, used_ns)
    return last_ns is not None


def _write_entry(key: str, frames: memoryview, used_ns: int, file: BinaryIO) -> int:
    file.write(frames)
    file.write(checksum(key, [hash_piece(frames)]))
    return used_ns


def _read_entry(entries: Entries, key: str, frames: memoryview) -> None:
    """Fill `frames`, and check them there: the file may change once it has been read, and they cannot."""
    try:
        with entries.open(key) as file:
            file.readinto(frames)
            ending = file.read(CHECKSUM_BYTES + 1)  # a file that is too long or too short has no checksum here
    except OSError as error:
        if error.errno in UNREADABLE:
            raise DamagedEntry from error
        raise
    if ending != checksum(key, [hash_piece(frames)]):
        raise DamagedEntry
