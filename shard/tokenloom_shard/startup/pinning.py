"""Keeps a rank's threads and memory on one memory node, where the machine has several."""

import logging
from pathlib import Path

from tokenloom_shard.hardware import machine, numa
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.settings import ShardSettings

log = logging.getLogger(__name__)


def pin_rank(settings: ShardSettings, placement: Placement, device: Device, root: Path = machine.ROOT) -> ShardSettings:
    """Pin this process, before it loads anything. A refusal by the system is only logged.

    The settings that it gives have `num_threads` filled in, since the group's cores cannot be counted afterwards.
    """
    nodes = numa.usable_nodes(root) if settings.numa_bind else []
    if len(nodes) < 2:
        return settings
    pinning = _plan(nodes, placement, device, root)
    if not pinning:
        return settings

    num_threads = settings.num_threads or machine.usable_cores(root)
    if isinstance(device, Gpu):  # a card's node may have fewer cores than the rank's share
        num_threads = min(num_threads, len(pinning.cores) * len(placement.neighbours))
    try:
        numa.pin_threads(pinning.cpus)
    except OSError as error:
        log.warning(f"Rank {placement.rank} is not pinned to a memory node, since the system refuses: {error}")
        return settings
    memory = _place_memory(pinning.memory_nodes)
    log.info(f"Rank {placement.rank} is pinned to CPUs {machine.format_list(pinning.cpus)}, and {memory}")
    return settings.model_copy(update={"num_threads": num_threads})


def _plan(nodes: list[numa.Node], placement: Placement, device: Device, root: Path) -> numa.Pinning | None:
    """Give None if the rank is better left where it is. Either way, log what would be faster."""
    num_ranks = placement.num_host_ranks
    if isinstance(device, Gpu):
        pinning = numa.plan_for_gpu(nodes, numa.node_of_card(device.pci_address(), root), num_ranks)
        if not pinning:
            log.info(f"Rank {placement.rank} is not pinned: its GPU's memory node is unknown, or has too few cores")
        return pinning

    if num_ranks % len(nodes) and placement.host_index == 0:
        log.warning(
            f"The cores lie on {len(nodes)} memory nodes, and a rank that spans nodes reads much of its memory from "
            f"afar. A rank for each node is usually faster: --replicas {len(nodes)} for many requests at once, or "
            f"--num-shard {len(nodes)} for one copy of a large model"
        )
    return numa.plan_for_cpu(nodes, placement.host_index, num_ranks) if num_ranks > 1 else None


def _place_memory(nodes: list[int]) -> str:
    """Set the memory policy, and give the end of a sentence that says what holds now."""
    nearest = "takes the memory nearest to them"
    if not nodes:
        return nearest
    try:
        if numa.memory_policy() != numa.MPOL_DEFAULT:
            return "keeps the memory policy that it was started with"
        numa.prefer_memory(nodes)
    except OSError as error:
        return f"{nearest}, as it may not set a policy ({error})"
    if len(nodes) == 1:
        return f"prefers the memory of node {nodes[0]}"
    return f"spreads its memory over nodes {machine.format_list(nodes)}"
