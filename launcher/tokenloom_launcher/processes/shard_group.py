"""Keeps a group of ranks running. If one dies the others cannot go on, so all are killed and started again."""

import asyncio
import itertools
import logging
import math
import time
from pathlib import Path
from typing import NoReturn

from tokenloom_launcher.processes.layout import Replica
from tokenloom_launcher.processes.process import Process
from tokenloom_proto.errors import StartupError, TokenloomError
from tokenloom_proto.tracing import FLUSH_S
from tokenloom_shard.rpc.run_folder import restore_run_folder
from tokenloom_shard.settings import GrpcSettings, ShardSettings

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.5
MAX_BACK_OFF_S = 30
HEALTHY_S = 300  # a group that served this long starts the count of restarts anew


class Shards:
    """One group's ranks; under torchrun, the one rank that is ours."""

    def __init__(self, replica: Replica, folder: Path) -> None:
        self.address = f"unix:{replica.socket}"
        self.settings = replica.settings
        self._replica, self._folder = replica, folder
        self._is_stopping = False
        self.ranks = self._start(0)
        self.ended = asyncio.create_task(self._keep_running())
        """Raises why."""

    async def drain(self, deadline: float) -> None:
        """Rank 0 finishes what is open and exits. The others must last until then, even if it is not ours."""
        self._is_stopping, first = True, self.ranks[0]
        if first.ready.is_set():
            if not self.settings.torchrun or self.settings.torchrun.rank == 0:
                first.terminate()
            await asyncio.wait([first.ended], timeout=deadline - time.monotonic())

    async def stop(self) -> None:
        try:
            if self.settings.otlp_endpoint and not self._is_stopping:  # so that it sends its last spans
                await self.drain(time.monotonic() + FLUSH_S + 1)
        finally:
            self.ended.cancel()
            for rank in self.ranks:
                rank.kill()
            await asyncio.gather(self.ended, *(rank.ended for rank in self.ranks), return_exceptions=True)

    def _start(self, attempt: int) -> list[Process]:
        settings, replica, size = self.settings, self._replica, self.settings.num_shard or 1
        shared = {"size": size, "memory_bytes": replica.memory_bytes}
        shared_file = f"{replica.socket}-ranks-{attempt}" if size > 1 else ""
        places = [{"rank": rank, "rendezvous": shared_file, **shared} for rank in range(size)]
        if settings.torchrun:
            places = [{"rendezvous": "env://" if size > 1 else "", **settings.torchrun.model_dump()}]
        return [
            Process(
                f"shard of rank {place['rank']}{replica.label}",
                "tokenloom_shard.main",
                replica.socket.parent,
                variables=replica.variables,
                model_id=settings.model_id,
                folder=self._folder,
                address=self.address,
                settings=settings.part(ShardSettings),
                grpc=settings.part(GrpcSettings),
                placement=place,
            )
            for place in places
        ]

    async def _keep_running(self) -> NoReturn:
        restarts, settings, attempts = 0, self.settings, itertools.count(1)
        while True:
            cause = await _run_until_one_fails(self.ranks, settings.shard_timeout)
            attempt, ready_at = next(attempts), self.ranks[0].ready_at
            if attempt == 1 and ready_at is None:
                raise StartupError(cause)
            if self._is_stopping or settings.torchrun:  # only torchrun can start the other ranks again
                raise TokenloomError(cause)
            if ready_at is not None and time.monotonic() - ready_at > HEALTHY_S:
                restarts = 0
            if restarts == settings.max_restarts:
                raise TokenloomError(f"Giving up after {restarts} restarts{self._replica.label}. {cause}")
            delay_s = min(FIRST_BACK_OFF_S * 2**restarts, MAX_BACK_OFF_S)
            restarts += 1
            log.error(f"{cause}. Restart {restarts} of {settings.max_restarts} in {delay_s:g} s")
            await asyncio.sleep(delay_s)
            restore_run_folder(self._replica.socket.parent)
            self.ranks = self._start(attempt)


async def watch(groups: list[Shards]) -> NoReturn:
    """Raises when a group cannot start, or when the last group of a role is given up."""
    while True:
        await asyncio.wait([group.ended for group in groups], return_when=asyncio.FIRST_COMPLETED)
        lost = next(group for group in groups if group.ended.done())
        groups, error = [group for group in groups if group is not lost], lost.ended.exception()
        assert error
        is_needed = all(group.settings.role != lost.settings.role for group in groups)
        if is_needed or type(error) is not TokenloomError:
            raise error
        log.error(f"{error}. The other replicas go on")


async def _run_until_one_fails(ranks: list[Process], timeout_s: int) -> str:
    """Why the first to fail did. The others' errors follow from it."""
    watchdogs = [asyncio.create_task(rank.kill_if_frozen(timeout_s)) for rank in ranks]
    try:
        await asyncio.wait([rank.ended for rank in ranks], return_when=asyncio.FIRST_COMPLETED)
        # A rank's complaint about a death may be read before the death itself.
        failed = [rank for rank in ranks if rank.failed_at < math.inf]
        culprit = min(failed, key=lambda rank: (bool(rank.error), rank.failed_at))
    finally:
        for watchdog in watchdogs:
            watchdog.cancel()
        for rank in ranks:
            rank.kill()
        await asyncio.wait([rank.ended for rank in ranks])
    return culprit.ended.result()
