"""The memory nodes of this machine, which of them a rank should keep to, and the system calls that keep it there."""

import contextlib
import ctypes
import os
import platform
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.machine import ROOT, Core

NODES = "sys/devices/system/node"
MAIN_NODE_SHARE = 3 / 4  # a rank with this share of its cores on one node keeps all its memory there

# Memory policies. Under each of these a full node spills over to the others, where MPOL_BIND would kill the process.
MPOL_DEFAULT = 0
MPOL_PREFERRED = 1
MPOL_INTERLEAVE = 3

# The C library has no functions for these.
_SYSTEM_CALLS = {
    "x86_64": {"set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"set_mempolicy": 237, "get_mempolicy": 236},
}
_MASK_WORD_BITS = 64


@dataclass(frozen=True)
class Node:
    """What this process may use of one memory node."""

    number: int
    cores: list[Core]
    has_memory: bool


@dataclass(frozen=True)
class Pinning:
    """Where one rank runs, and where it keeps its memory."""

    cores: list[Core]
    memory_nodes: list[int]  # with none, the system takes the nearest that it may

    @property
    def cpus(self) -> set[int]:
        return {cpu for core in self.cores for cpu in core}


def usable_nodes(root: Path = ROOT) -> list[Node]:
    """Give the nodes on which this process may run, within its affinity and its cpuset."""
    allowed_cpus = machine.allowed_cpus()
    with_memory = _allowed_memory_nodes(root)
    nodes = []
    for number, cpus in _cpus_by_node(root).items():
        cores = machine.cores_of(cpus & allowed_cpus, root)
        if cores:
            nodes.append(Node(number, cores, has_memory=number in with_memory))
    return nodes


def own_nodes(root: Path = ROOT) -> list[int]:
    """Give the numbers of the nodes that this process runs on now, whoever has pinned it."""
    return [node.number for node in usable_nodes(root)]


def node_of_card(pci_address: str, root: Path = ROOT) -> int | None:
    """Give the node that a PCI device is attached to, if the firmware says."""
    words = machine.read_words(root / "sys/bus/pci/devices" / pci_address / "numa_node")
    return int(words[0]) if words and words[0].isdigit() else None


def plan_for_cpu(nodes: Sequence[Node], index: int, num_ranks: int) -> Pinning:
    """Line the cores up node by node, and give each of the host's ranks an equal run of them.

    So no core is left idle, and a rank lies within one node whenever the numbers allow.
    """
    lined_up = [(node.number, core) for node in nodes for core in node.cores]
    start = len(lined_up) * index // num_ranks
    end = len(lined_up) * (index + 1) // num_ranks
    run = lined_up[start : max(end, start + 1)]  # ranks that outnumber the cores share them

    cores_by_node = Counter(number for number, _ in run)
    [(main_node, main_cores)] = cores_by_node.most_common(1)
    wanted = {main_node} if main_cores >= MAIN_NODE_SHARE * len(run) else set(cores_by_node)
    memory_nodes = [node.number for node in nodes if node.number in wanted and node.has_memory]
    return Pinning([core for _, core in run], memory_nodes)


def plan_for_gpu(nodes: Sequence[Node], card_node: int | None, num_ranks: int) -> Pinning | None:
    """Give a rank the whole node of its card, unless too few cores there are ours.

    Every rank keeps a core busy while it waits for its card, and all the host's cards may be on this one node.
    """
    for node in nodes:
        if node.number == card_node and len(node.cores) > num_ranks:
            return Pinning(node.cores, [node.number] if node.has_memory else [])
    return None


def pin_threads(cpus: Collection[int]) -> None:
    """Keep every thread of this process on these CPUs. Later threads inherit that from the ones that start them."""
    pinned: set[int] = set()
    while unpinned := _thread_ids() - pinned:  # a thread may start another before its own turn comes
        for thread_id in unpinned:
            with contextlib.suppress(ProcessLookupError):  # it has ended
                os.sched_setaffinity(thread_id, cpus)
        pinned |= unpinned


def memory_policy() -> int:
    """Give the calling thread's policy. Raises `OSError` where the call is forbidden."""
    policy = ctypes.c_int()
    _system_call("get_mempolicy", ctypes.addressof(policy), 0, 0, 0, 0)
    return policy.value


def prefer_memory(nodes: Collection[int]) -> None:
    """Take new pages from this node, or from these in turn. Raises `OSError` where the call is forbidden.

    This holds for the calling thread and those that it starts. Older threads take from the node that they run on.
    """
    mask = (ctypes.c_uint64 * (max(nodes) // _MASK_WORD_BITS + 1))()
    for node in nodes:
        word, bit = divmod(node, _MASK_WORD_BITS)
        mask[word] |= 1 << bit
    policy = MPOL_PREFERRED if len(nodes) == 1 else MPOL_INTERLEAVE
    num_bits = len(mask) * _MASK_WORD_BITS + 1  # Linux reads one bit fewer than it is told
    _system_call("set_mempolicy", policy, ctypes.addressof(mask), num_bits)


def _system_call(name: str, *arguments: int) -> None:
    numbers = _SYSTEM_CALLS.get(platform.machine())
    if not numbers:
        raise OSError(f"{name} is not known on {platform.machine()}")
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (numbers[name], *arguments))) < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), name)


def _thread_ids() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


def _cpus_by_node(root: Path) -> dict[int, set[int]]:
    online = machine.read_list(root / NODES / "online")
    return {number: machine.read_list(root / NODES / f"node{number}/cpulist") for number in sorted(online)}


def _allowed_memory_nodes(root: Path) -> set[int]:
    nodes = machine.read_list(root / NODES / "has_memory")
    status = machine.read_words(root / "proc/self/status")
    if "Mems_allowed_list:" in status:  # only a system with cpusets has it
        nodes &= machine.parse_list(status[status.index("Mems_allowed_list:") + 1])
    return nodes
