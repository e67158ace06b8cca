"""Runs a whole server as a child, for `tokenloom.serve` and `run-batch`. `owned.py` is the other end."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence

import psutil

from tokenloom_launcher.processes.process import ChildProcess

# These beat the variables and a --config file, which may be those of a public server. Later flags beat them.
PRIVATE_ADDRESS = ["--hostname=127.0.0.1", "--port=0"]
STOP_S = 30  # for the launcher to stop, beyond the time that it gives to open requests
ORPHANS_S = 2  # for its children to end by themselves, if it has not stopped them
POLL_S = 0.01


class OwnedServer:
    """A server that is ready."""

    def __init__(self, launcher: ChildProcess) -> None:
        self.url: str = launcher.result["url"]
        self._launcher = launcher

    async def wait_for_failure(self) -> str:
        """Wait until the server has ended by itself, and give a sentence that says why."""
        return await asyncio.shield(self._launcher.ended)


@contextlib.asynccontextmanager
async def owned_server(words: Sequence[str], keywords: Mapping[str, object] = {}) -> AsyncIterator[OwnedServer]:
    """Start a server, or raise `StartupError`. Afterwards none of its processes is left.

    `words` are those after `tokenloom serve`, and `keywords` are more flags, as Python values. Both travel over the
    child's socket, so no key shows in a list of processes.
    """
    arguments = {"words": words, "keywords": keywords, "owner_pid": os.getpid()}
    launcher = ChildProcess("server", "tokenloom_launcher.owned", None, arguments)
    grace_s = STOP_S
    try:
        await launcher.wait_until_ready()
        grace_s += launcher.result["drain_s"]
        yield OwnedServer(launcher)
    finally:
        descendants = launcher.descendants()
        try:
            await launcher.stop(grace_s)
        finally:
            await _see_out(descendants)


async def _see_out(processes: list[psutil.Process]) -> None:
    """Wait until they have ended. They get a moment to remove the launcher's folder, and are then killed."""
    deadline = time.monotonic() + ORPHANS_S
    while processes := [process for process in processes if _is_alive(process)]:
        if time.monotonic() > deadline:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        await asyncio.sleep(POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
