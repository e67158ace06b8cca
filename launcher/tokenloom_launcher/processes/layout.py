"""Which groups of ranks this launcher runs, and how they divide the host's GPUs, cores, memory and ports."""

import ctypes
import logging
import os
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError
from tokenloom_shard.hardware import machine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replica:
    label: str  # follows a process's name; empty for an only group
    socket: Path
    settings: Settings
    variables: dict[str, str]
    memory_bytes: int | None  # its share of the host's


def settle_devices(settings: Settings) -> Settings:
    """Fill in `device` and `num_shard`."""
    gpus = 0 if settings.device == "cpu" else count_gpus()
    if gpus and settings.device == "auto" and version("torch").endswith("+cpu"):
        log.warning("There is a GPU, but this build of torch is for CPUs only, so the model runs on the CPU")
        gpus = 0
    device = "cuda" if gpus or settings.device == "cuda" else "cpu"
    num_shard = settings.num_shard or (settings.sharded is not False and gpus // settings.num_groups) or 1
    if settings.sharded not in (None, num_shard > 1):
        raise StartupError(f"--sharded is {str(settings.sharded).lower()}, but the number of shards is {num_shard}")
    if 0 < gpus < (here := settings.torchrun.local_size if settings.torchrun else num_shard):
        log.warning(f"{here} shards share {gpus} GPUs, so they exchange through the host: for testing only")
    return settings.model_copy(update={"device": device, "num_shard": num_shard})


def count_gpus(driver_name: str = "libcuda.so.1") -> int:
    """Asks the driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver, count = ctypes.CDLL(driver_name), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def lay_out(settings: Settings, run_folder: Path) -> list[Replica]:
    """Prefill groups come last."""
    count, size = settings.num_groups, settings.num_shard or 1
    sockets = [run_folder / f"shard-{index}" for index in range(count)]
    if count == 1:
        return [Replica("", sockets[0], settings, {}, None)]
    gpus = count_gpus() if settings.device == "cuda" else 0
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    cards = [[names[(index * size + rank) % gpus] for rank in range(min(size, gpus))] for index in range(count)]
    memory_bytes = machine.free_bytes() // count  # now, since later it depends on who has loaded first
    replicas = []
    for index, mine in enumerate(cards):
        sharers = max((sum(card in theirs for theirs in cards) for card in mine), default=1)
        changes: dict[str, object] = {name: ports[index] for name, ports in settings.grpc_ports().items()}
        changes["num_threads"] = max(1, (settings.num_threads or machine.usable_cores()) // count)
        changes["cuda_memory_fraction"] = settings.cuda_memory_fraction / sharers
        if index >= settings.replicas:
            changes |= {"role": "prefill", "prefill_peers": []}
        elif settings.prefill_replicas:
            peers = [f"unix:{socket}" for socket in sockets[settings.replicas :]]
            changes |= {"role": "decode", "prefill_peers": peers + settings.prefill_peers}
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(mine)} if mine else {}
        own = settings.model_copy(update=changes)
        replicas.append(Replica(f" in replica {index}", sockets[index], own, variables, memory_bytes))
    return replicas
