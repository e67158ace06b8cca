"""The memory and cores that this process may use, container limits included."""

import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

ROOT = Path("/")

Core = frozenset[int]  # the CPUs, as the system numbers them, that are threads of one physical core

# For cgroup versions 2 and 1: the limit, the use, and the prefix of the counters in memory.stat.
_MEMORY_FILES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]


def free_bytes(root: Path = ROOT) -> int:
    """Give the memory that can still be taken, on the host and under every control group's limit."""
    free = psutil.virtual_memory().available
    for group in _control_groups("memory", root):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            limit = read_words(group / limit_file)
            if limit and limit[0].isdigit():
                used = int(read_words(group / use_file)[0]) - _reclaimable_bytes(group, prefix)
                free = min(free, int(limit[0]) - used)
    return max(0, free)


def usable_cores(root: Path = ROOT) -> int:
    """Give the physical cores that this process may run on, within every control group's quota."""
    cores = len(cores_of(allowed_cpus(), root))  # a core's second thread adds no vector units
    cores = min(cores, psutil.cpu_count(logical=False) or cores)  # where the system does not say which those are
    for group in _control_groups("cpu", root):
        quota_and_period = read_words(group / "cpu.max")
        if not quota_and_period:  # version 1 has a file for each
            quota_and_period = read_words(group / "cpu.cfs_quota_us") + read_words(group / "cpu.cfs_period_us")
        if quota_and_period and quota_and_period[0].isdigit():
            quota, period = map(int, quota_and_period)
            cores = min(cores, math.ceil(quota / period))
    return cores


def allowed_cpus() -> set[int]:
    """Give the CPUs of this process's affinity, which the system keeps within its cpuset."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores_of(cpus: set[int], root: Path = ROOT) -> list[Core]:
    """Group these CPUs by their physical cores, in order."""
    cores = set()
    for cpu in cpus:
        siblings = read_list(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(Core({cpu} | (siblings & cpus)))
    return sorted(cores, key=min)


def share_left(share_bytes: int) -> int:
    """Give what this process has not yet taken of a share of memory."""
    return max(0, share_bytes - psutil.Process().memory_info().rss)


def _reclaimable_bytes(group: Path, prefix: str) -> int:
    """Give the size of the cached files, which count as used but are dropped when memory is needed."""
    words = read_words(group / "memory.stat")
    counters = dict(zip(words[::2], words[1::2], strict=True))
    return sum(int(counters.get(prefix + name, 0)) for name in ("inactive_file", "active_file"))


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """Give this process's control group and its ancestors, any of which may hold the limit."""
    for line in read_words(root / "proc/self/cgroup"):
        if line.count(":") >= 2:
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def read_words(path: Path) -> list[str]:
    return path.read_text().split() if os.access(path, os.R_OK) else []


def read_list(path: Path) -> set[int]:
    """Give the numbers that a file of the system lists, or none if it is missing."""
    return parse_list("".join(read_words(path)))


def parse_list(text: str) -> set[int]:
    """Read a list of CPUs or nodes as Linux writes them: 0-3,8."""
    numbers: set[int] = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        numbers.update(range(int(first), int(last or first) + 1))
    return numbers


def format_list(numbers: Collection[int]) -> str:
    """Write a list as `parse_list` reads it."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    runs = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
