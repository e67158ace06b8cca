"""Keeps the group of ranks running. If one dies the others cannot go on, so all are killed and started again."""

import asyncio
import ctypes
import itertools
import logging
import time
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from tokenloom_launcher.process import Process
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError, TokenloomError
from tokenloom_shard.settings import GrpcSettings, ShardSettings

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.5
MAX_BACK_OFF_S = 30
HEALTHY_S = 300  # a group that served this long starts the count of restarts anew


def settle_devices(settings: Settings) -> Settings:
    """Fill in `device` and `num_shard`."""
    gpus = 0 if settings.device == "cpu" else count_gpus()
    if gpus and settings.device == "auto" and version("torch").endswith("+cpu"):
        log.warning("There is a GPU, but this build of torch is for CPUs only, so the model runs on the CPU")
        gpus = 0
    device, num_shard = "cuda" if gpus or settings.device == "cuda" else "cpu", settings.num_shard or gpus or 1
    if settings.sharded is False:
        num_shard = settings.num_shard or 1
    if settings.sharded not in (None, num_shard > 1):
        raise StartupError(f"--sharded is {str(settings.sharded).lower()}, but the number of shards is {num_shard}")
    if 0 < gpus < num_shard:
        log.warning(f"{num_shard} shards share {gpus} GPUs, so they exchange through the host: for testing only")
    return settings.model_copy(update={"device": device, "num_shard": num_shard})


def count_gpus(driver_name: str = "libcuda.so.1") -> int:
    """Asks the driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver, count = ctypes.CDLL(driver_name), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


async def keep_shards_running(settings: Settings, run_folder: Path, model: Mapping[str, Any]) -> NoReturn:
    restarts, size = 0, settings.num_shard or 1
    attempts = itertools.count()
    while True:
        attempt = next(attempts)
        rendezvous = run_folder / f"ranks-{attempt}" if size > 1 else ""
        ranks = [
            Process(
                f"shard of rank {rank}",
                "tokenloom_shard.main",
                run_folder,
                **model,
                settings=settings.part(ShardSettings),
                grpc=settings.part(GrpcSettings),
                placement={"rank": rank, "size": size, "rendezvous": rendezvous},
            )
            for rank in range(size)
        ]
        cause = await _run_until_one_fails(ranks, settings.shard_timeout)
        if attempt == 0 and ranks[0].ready_at is None:
            raise StartupError(cause)
        if ranks[0].ready_at is not None and time.monotonic() - ranks[0].ready_at > HEALTHY_S:
            restarts = 0
        if restarts == settings.max_restarts:
            raise TokenloomError(f"Giving up after {restarts} restarts. {cause}")
        delay_s = min(FIRST_BACK_OFF_S * 2**restarts, MAX_BACK_OFF_S)
        restarts += 1
        log.error(f"{cause}. Restart {restarts} of {settings.max_restarts} in {delay_s:g} s")
        await asyncio.sleep(delay_s)


async def _run_until_one_fails(ranks: list[Process], timeout_s: int) -> str:
    """Why the first to fail did. The others' errors follow from it."""
    watchdogs = [asyncio.create_task(rank.kill_if_frozen(timeout_s)) for rank in ranks]
    try:
        await asyncio.wait([rank.ended for rank in ranks], return_when=asyncio.FIRST_COMPLETED)
        culprit = min(ranks, key=lambda rank: rank.failed_at)
    finally:
        for watchdog in watchdogs:
            watchdog.cancel()
        for rank in ranks:
            rank.kill()
        await asyncio.wait([rank.ended for rank in ranks])
    return culprit.ended.result()
