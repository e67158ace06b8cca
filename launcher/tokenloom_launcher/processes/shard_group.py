"""Keeps a group of ranks running. If one dies the others cannot go on, so all are killed and started again."""

import asyncio
import contextlib
import logging
import math
import time
from pathlib import Path
from typing import NoReturn

from tokenloom_launcher.processes.layout import GroupLayout
from tokenloom_launcher.processes.process import ChildProcess
from tokenloom_proto.errors import StartupError, TokenloomError
from tokenloom_proto.tracing import FLUSH_S
from tokenloom_shard.rpc.run_folder import restore_run_folder
from tokenloom_shard.settings import DISK_CACHE_STOP_S, GrpcSettings, ShardSettings

log = logging.getLogger(__name__)

SHARD_MODULE = "tokenloom_shard.main"
FIRST_BACK_OFF_S = 0.5
MAX_BACK_OFF_S = 30
HEALTHY_S = 300  # a group that served this long starts the count of restarts anew
# Restarts that the audit asks for are no crashes. But a group that is wrong again and again has bad hardware.
MOST_WANTED_RESTARTS = 3
WANTED_RESTARTS_WINDOW_S = 3600
SAVE_PREFIXES_S = DISK_CACHE_STOP_S + 2  # for a group that is stopped to write its prefix cache to disk, and exit


class ShardGroup:
    """Owns the processes of one group's ranks, and restarts them. Under torchrun it has only the rank that is ours.

    `ended` finishes only when the group is given up, and raises the reason. `ready` is set once it first serves.
    Until then it is restarted only if a signal has killed a rank, and at most `load_retries` times.
    Restarts that a group was told to make are counted apart from its crashes.
    """

    def __init__(self, layout: GroupLayout, folder: Path, load_timeout_s: int | None, load_retries: int = 0) -> None:
        self.address = f"unix:{layout.socket}"
        self.settings = layout.settings
        self._layout = layout
        self._folder = folder
        self._load_timeout_s = load_timeout_s
        self._load_retries = min(load_retries, layout.settings.max_restarts)
        self._is_stopping = False
        self._wanted_restarts: list[float] = []  # the times of the recent ones
        self.ranks = self._start(attempt=0)
        self.ready = asyncio.Event()
        self.ended = asyncio.create_task(self._keep_running())

    async def drain(self, deadline: float) -> None:
        """Rank 0 finishes what is open and exits. The others must last until then, even if it is not ours."""
        self._is_stopping = True
        if self.settings.has_disk_cache:
            deadline += SAVE_PREFIXES_S
        first = self.ranks[0]
        if first.ready.is_set():
            if not self.settings.torchrun or self.settings.torchrun.rank == 0:
                first.terminate()
            await asyncio.wait([first.ended], timeout=deadline - time.monotonic())

    async def stop(self) -> None:
        """Return once nothing of the group is left. It first gets a moment to send its spans and save its prefixes."""
        sending_s = FLUSH_S + 1 if self.settings.otlp_endpoint else 0
        try:
            if (sending_s or self.settings.has_disk_cache) and not self._is_stopping:
                await self.drain(time.monotonic() + sending_s)
        finally:
            self.kill()
            await asyncio.gather(self.ended, *(rank.ended for rank in self.ranks), return_exceptions=True)
            self._remove_files()

    def kill(self) -> None:
        self.ended.cancel()
        for rank in self.ranks:
            rank.kill()

    def _remove_files(self) -> None:
        """Remove the socket, and the files in which the ranks have met. The next load would take them for its own."""
        socket = self._layout.socket
        with contextlib.suppress(OSError):
            for path in [socket, *socket.parent.glob(f"{socket.name}-ranks-*")]:
                path.unlink(missing_ok=True)

    def _start(self, attempt: int) -> list[ChildProcess]:
        run_folder = self._layout.socket.parent
        restore_run_folder(run_folder)
        shard_settings = self.settings.part(ShardSettings)
        if self.settings.audit_rate:
            shard_settings["weight_checksums"] = True
        arguments = {
            "model_id": self.settings.model_id,
            "folder": self._folder,
            "address": self.address,
            "settings": shard_settings,
            "grpc": self.settings.part(GrpcSettings),
        }
        ranks = []
        with contextlib.ExitStack() as on_error:  # the system may refuse a process
            for placement in self._placements(attempt):
                rank = ChildProcess(
                    f"shard of rank {placement['rank']}{self._layout.label}",
                    SHARD_MODULE,
                    run_folder,
                    arguments | {"placement": placement},
                    variables=self._layout.variables,
                )
                on_error.callback(rank.kill)
                ranks.append(rank)
            on_error.pop_all()
        return ranks

    def _placements(self, attempt: int) -> list[dict[str, object]]:
        """Tell each of our ranks which it is, and where it meets the others. Each attempt has a new file for that."""
        size = self.settings.num_shard or 1
        if self.settings.torchrun:
            return [{"rendezvous": "env://" if size > 1 else "", **self.settings.torchrun.model_dump()}]
        rendezvous = f"{self._layout.socket}-ranks-{attempt}" if size > 1 else ""
        shared = {
            "rendezvous": rendezvous,
            "size": size,
            **self._layout.memory_placement(),
            "group_index": self._layout.index,
            "num_groups": self.settings.num_groups,
        }
        return [{"rank": rank, **shared} for rank in range(size)]

    async def _keep_running(self) -> NoReturn:
        settings = self.settings
        attempt = 0
        restarts = 0  # in a row
        while True:
            culprit = await self._run_until_one_fails()
            cause = culprit.ended.result()
            ready_at = self.ranks[0].ready_at
            most_restarts = settings.max_restarts if self.ready.is_set() else self._load_retries
            if not self.ready.is_set() and (restarts == most_restarts or not culprit.has_died_of_signal):
                raise StartupError(cause)
            if self._is_stopping or settings.torchrun:  # only torchrun can start the other ranks again
                raise TokenloomError(cause)
            if ready_at is not None and time.monotonic() - ready_at > HEALTHY_S:
                restarts = 0
            if culprit.wants_restart:
                self._count_wanted_restart(cause)
            elif restarts == most_restarts:
                raise TokenloomError(f"Giving up after {restarts} restarts{self._layout.label}. {cause}")
            else:
                delay_s = min(FIRST_BACK_OFF_S * 2**restarts, MAX_BACK_OFF_S)
                restarts += 1
                log.error(f"{cause}. Restart {restarts} of {most_restarts} in {delay_s:g} s")
                await asyncio.sleep(delay_s)
            attempt += 1
            self.ranks = self._start(attempt)

    def _count_wanted_restart(self, cause: str) -> None:
        """Raise if there have been so many of late that another would not help."""
        now = time.monotonic()
        recent = [then for then in self._wanted_restarts if now - then < WANTED_RESTARTS_WINDOW_S]
        if len(recent) == MOST_WANTED_RESTARTS:
            raise TokenloomError(
                f"Giving up{self._layout.label}, since {len(recent)} restarts within an hour have not kept its "
                f"answers right; check the machine's memory. {cause}"
            )
        self._wanted_restarts = [*recent, now]
        log.warning(f"{cause}. Restarting it now")

    async def _run_until_one_fails(self) -> ChildProcess:
        """Wait until a rank ends, kill the rest, and give the first to fail. The others' errors follow from it."""
        ranks = self.ranks
        watches = [self._note_when_ready(), *(rank.kill_if_frozen(self.settings.shard_timeout) for rank in ranks)]
        if self._load_timeout_s:
            watches += [rank.kill_if_slow_to_load(self._load_timeout_s) for rank in ranks]
        watchers = list(map(asyncio.create_task, watches))
        try:
            await asyncio.wait([rank.ended for rank in ranks], return_when=asyncio.FIRST_COMPLETED)
            # A rank's complaint about a death may be read before the death itself.
            failed = [rank for rank in ranks if rank.failed_at < math.inf]
            return min(failed, key=lambda rank: (not rank.wants_restart, bool(rank.error), rank.failed_at))
        finally:
            for watcher in watchers:
                watcher.cancel()
            for rank in ranks:
                rank.kill()
            await asyncio.wait([rank.ended for rank in ranks])

    async def _note_when_ready(self) -> None:
        await self.ranks[0].ready.wait()
        self.ready.set()


async def watch(groups: list[ShardGroup]) -> NoReturn:
    """Raise when a group cannot start, or when the last group of a role is given up."""
    while True:
        await asyncio.wait([group.ended for group in groups], return_when=asyncio.FIRST_COMPLETED)
        lost = next(group for group in groups if group.ended.done())
        groups = [group for group in groups if group is not lost]
        error = lost.ended.exception()
        assert error
        is_needed = all(group.settings.role != lost.settings.role for group in groups)
        was_given_up = type(error) is TokenloomError  # rather than failing its first start, or on a bug of ours
        if is_needed or not was_given_up:
            raise error
        log.error(f"{error}. The other replicas go on")
