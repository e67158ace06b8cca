"""Finds and stores packed weights in their folder. `disk/folder.py` says how processes share it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import psutil

from tokenloom_shard.disk.checksums import DamagedEntry
from tokenloom_shard.disk.folder import EntryFolder, OverLimit
from tokenloom_shard.hardware.memory import gigabytes
from tokenloom_shard.weight_cache.entry_file import read_entry, write_entry
from tokenloom_shard.weight_cache.packed import PackedWeights

log = logging.getLogger(__name__)

KEY_DIGITS = 32
SUFFIX = ".packed"
# In memory, an entry is a second copy that nobody has planned for. On a network it counts against a quota, and another
# host's eviction takes it from under those who have mapped it.
NOT_LOCAL_DISKS = {"tmpfs", "ramfs", "nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "fuse.sshfs"}


class _NoRoom(Exception):
    """The cache is too small for an entry, or is no place for one."""


@dataclass(frozen=True)
class WeightCache:
    """Keeps the entries that were used last, up to `most_bytes`. Whatever goes wrong with it costs only time."""

    folder: Path
    most_bytes: int
    needs_local_disk: bool = False  # if the operator has not chosen the folder
    opened_ns: int = field(default_factory=time.time_ns)  # entries that were used since then are not evicted

    def find(self, key: str, num_threads: int, may_copy: bool) -> PackedWeights | None:
        """Give the key's weights if there is a sound entry. The last two arguments are `read_entry`'s."""
        path = self._path(key)
        try:
            with self._entry_folder().opened() as entries, entries.open(key) as file:
                contents = read_entry(file, key, num_threads, may_copy)
                entries.mark_as_used(key, time.time_ns())  # the clock of `opened_ns`, which the file system's lags
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (DamagedEntry, OSError) as error:
            problem = f"cannot be read ({error})" if isinstance(error, OSError) else "is damaged"
            log.warning(f"{path} {problem}, so the weights are packed again")
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        weights = PackedWeights.of_entry(contents)
        log.info(f"The packed weights are {weights.origin} from {path}")
        return weights

    def store(self, key: str, weights: PackedWeights, num_ranks: int, is_unchanged: Callable[[], bool]) -> None:
        """Write an entry, which takes a while. It is kept only if `is_unchanged()` still holds at the end.

        The group's `num_ranks` entries must fit together, or else each start would evict what the next one needs.
        """
        data, index = weights.lay_out()
        size = sum(map(len, data)) + len(index)

        def write(file: BinaryIO) -> int | None:
            write_entry(file, key, data, index)
            return time.time_ns() if is_unchanged() else None

        not_saved = "The packed weights are not saved for the next start"
        try:
            if size * num_ranks > self.most_bytes:
                raise _NoRoom(f"they take {gigabytes(size * num_ranks)}, which is above --weight-cache-gb")
            if self.needs_local_disk and (kind := _file_system_of(self.folder)) in NOT_LOCAL_DISKS:
                raise _NoRoom(f"{self.folder} is on {kind}; name a folder on a local disk with --weight-cache-dir")
            with self._entry_folder().turn_to_write() as turn:
                if turn.last_used_ns(key) is not None:  # another replica was first
                    return
                # This start's entries stay, such as the draft model's. Or each start would evict the other.
                turn.make_room(size, keep_from_ns=self.opened_ns)
                if turn.publish(key, size, write):
                    log.info(f"The packed weights are saved for the next start, in {self._path(key)}")
        except OverLimit:
            log.info(f"{not_saved}: they take {gigabytes(size)}, and this start's other entries fill --weight-cache-gb")
        except (_NoRoom, OSError) as error:
            log.info(f"{not_saved}: {error}")

    def is_sound(self, key: str) -> bool | None:
        """Read all of an entry, and say whether it matches its checksum. None means that there is no entry."""
        try:
            with self._entry_folder().opened() as entries, entries.open(key) as file:
                read_entry(file, key, num_threads=1, may_copy=False)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (DamagedEntry, OSError):
            return False
        return True

    def remove(self, key: str) -> None:
        """It takes no turn, since another model's write may last for minutes. Those who have mapped it keep it."""
        self._path(key).unlink(missing_ok=True)

    def _entry_folder(self) -> EntryFolder:
        return EntryFolder(self.folder, KEY_DIGITS, SUFFIX, self.most_bytes)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{SUFFIX}"


@dataclass(frozen=True)
class CacheEntry:
    """The entry that one rank's packed weights came from, or that they were to be saved in."""

    cache: WeightCache
    key: str
    is_source: bool  # the weights were loaded from it
    is_doubted: threading.Event = field(default_factory=threading.Event)  # if so, they must no longer be saved

    def verify(self, has_memory_changed: bool) -> str:
        """For a replica that has answered wrongly: remove the entry unless it is cleared, and say what was done.

        A valid checksum alone clears nothing, since it may have been taken of weights that were wrong already. The
        fault must also have been found elsewhere, in memory that changed after it was loaded from this entry.
        """
        self.is_doubted.set()
        is_sound = self.cache.is_sound(self.key)
        if is_sound is None:
            return ""
        if is_sound and self.is_source and has_memory_changed:
            return "match their checksum, and are kept"
        state = "match their checksum but may have been written wrongly" if is_sound else "are damaged"
        try:
            self.cache.remove(self.key)
        except OSError as error:
            return f"{state}, and cannot be removed: {error.strerror}"
        return f"{state}, and have been removed"


def _file_system_of(folder: Path) -> str:
    """Give the type of the innermost mount, where the folder is or would be."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "")
