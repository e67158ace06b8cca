"""The cache's folder, which any number of processes share.

An entry appears only by a rename and is never changed, so readers take no lock. One that is removed stays whole for
those who have mapped it. Writers take turns, and so whatever half-written file one finds is a dead process's.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tokenloom_shard.hardware.memory import gigabytes
from tokenloom_shard.weight_cache.entry_file import DamagedEntry, read_entry, write_entry
from tokenloom_shard.weight_cache.packed import PackedWeights

log = logging.getLogger(__name__)

ENTRY_PATTERN = "[0-9a-f]" * 32 + ".packed"  # we remove nothing else, since the folder may be one of the user's
HALF_WRITTEN = "half-written.packed"
LOCK = "writer.lock"
# The cache leaves this share of its disk free, or these bytes if they are fewer.
FREE_SHARE = 0.1
FREE_BYTES = 20 * 10**9
# In memory, an entry is a second copy that nobody has planned for. On a network it counts against a quota, and another
# host's eviction takes it from under those who have mapped it.
NOT_LOCAL_DISKS = {"tmpfs", "ramfs", "nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "fuse.sshfs"}


class _NoRoom(Exception):
    """The cache or its disk is too small for an entry."""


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
            with path.open("rb") as file:
                contents = read_entry(file, key, num_threads, may_copy)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (DamagedEntry, OSError) as error:
            problem = f"cannot be read ({error})" if isinstance(error, OSError) else "is damaged"
            log.warning(f"{path} {problem}, so the weights are packed again")
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            _mark_as_used(path)
        weights = PackedWeights.of_entry(contents)
        log.info(f"The packed weights are {weights.origin} from {path}")
        return weights

    def store(self, key: str, weights: PackedWeights, num_ranks: int, is_unchanged: Callable[[], bool]) -> None:
        """Write an entry, which takes a while. It is kept only if `is_unchanged()` still holds at the end.

        The group's `num_ranks` entries must fit together, or else each start would evict what the next one needs.
        """
        path = self._path(key)
        data, index = weights.lay_out()
        size = sum(map(len, data)) + len(index)
        try:
            if size * num_ranks > self.most_bytes:
                raise _NoRoom(f"they take {gigabytes(size * num_ranks)}, which is above --weight-cache-gb")
            if self.needs_local_disk and (kind := _file_system_of(self.folder)) in NOT_LOCAL_DISKS:
                raise _NoRoom(f"{self.folder} is on {kind}; name a folder on a local disk with --weight-cache-dir")
            with self._turn_to_write() as half_written:
                if path.exists():  # another replica was first
                    return
                self._make_room(size)
                with open(half_written, "xb", opener=_open_privately) as file:
                    write_entry(file, key, data, index)
                if is_unchanged():
                    _mark_as_used(half_written)
                    half_written.replace(path)
                    log.info(f"The packed weights are saved for the next start, in {path}")
        except (_NoRoom, OSError) as error:
            log.info(f"The packed weights are not saved for the next start: {error}")

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.packed"

    @contextlib.contextmanager
    def _turn_to_write(self) -> Iterator[Path]:
        """Wait for other writers, and give the path to write to. Whatever is left there is removed."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        half_written = self.folder / HALF_WRITTEN
        with (self.folder / LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            half_written.unlink(missing_ok=True)
            try:
                yield half_written
            finally:
                half_written.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Evict the least recently used entries until one of this size fits, or none if that would not be enough.

        Those of this start stay, such as another replica's or the draft model's. Or each start would evict the other.
        """
        entries = {path: path.stat() for path in self.folder.glob(ENTRY_PATTERN)}
        older = [path for path, status in entries.items() if status.st_mtime_ns < self.opened_ns]
        over_limit = sum(status.st_size for status in entries.values()) + size - self.most_bytes
        missing = max(over_limit, size - self._spare_bytes())
        evictable = sum(entries[path].st_size for path in older)
        if over_limit > evictable:
            raise _NoRoom(f"they take {gigabytes(size)}, and this start's other entries fill --weight-cache-gb")
        if missing <= evictable:
            for path in sorted(older, key=lambda path: entries[path].st_mtime_ns):
                if missing > 0:
                    path.unlink(missing_ok=True)
                    missing -= entries[path].st_size
        if size > self._spare_bytes():  # asked again, since an entry frees nothing while a server has it mapped
            raise _NoRoom(f"they take {gigabytes(size)}, and the disk of {self.folder} is nearly full")

    def _spare_bytes(self) -> int:
        disk = shutil.disk_usage(self.folder)
        return disk.free - min(int(FREE_SHARE * disk.total), FREE_BYTES)


def _mark_as_used(path: Path) -> None:
    now_ns = time.time_ns()  # the clock of `opened_ns`, which the file system's lags behind
    os.utime(path, ns=(now_ns, now_ns))


def _open_privately(path: str, flags: int) -> int:
    """The weights may be gated, and the folder one that others can read."""
    return os.open(path, flags, 0o600)


def _file_system_of(folder: Path) -> str:
    """Give the type of the innermost mount, where the folder is or would be."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "")
