"""The launcher's handle on one child. `child.py` is the other end."""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tokenloom_proto.errors import StartupError


class ChildProcess:
    """Runs a module's `main` with these arguments in a new process, and keeps track of what that reports.

    `ended` finishes once the process has exited, with a sentence that says why.
    """

    def __init__(
        self,
        name: str,
        module: str,
        run_folder: Path,
        arguments: Mapping[str, object],
        *,
        pass_fds: Sequence[int] = (),
        variables: Mapping[str, str] = {},
    ) -> None:
        self.name = name
        self.accepting = asyncio.Event()
        self.ready = asyncio.Event()
        self.ready_at: float | None = None
        self.failed_at = math.inf
        self.error = ""
        self._silent_s = 0
        ours, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, a terminal's Ctrl-C reaches only the launcher, which then stops things in order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenloom_launcher.processes.child", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *pass_fds],
                env={**os.environ, **variables},
                start_new_session=True,
            )
        start = json.dumps({"run_folder": run_folder, "arguments": arguments}, default=str)
        self.ended = asyncio.create_task(self._listen(ours, start))

    async def wait_until_ready(self) -> None:
        waiting = asyncio.create_task(self.ready.wait())
        try:
            await asyncio.wait([waiting, self.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        if not self.ready.is_set():
            raise StartupError(self.ended.result())

    async def kill_if_frozen(self, timeout_s: int) -> None:
        """Kill the child once its heartbeat has stopped for this long.

        It counts its own ticks, so that a pause of the whole machine is not held against the child.
        """
        while self._silent_s <= timeout_s:
            await asyncio.sleep(1)
            # Loading holds the GIL for long stretches, so until it is over only a stopped process counts.
            if self.ready.is_set() or self._is_stopped():
                self._silent_s += 1
            else:
                self._silent_s = 0
        self.error = f"The {self.name} was frozen for {timeout_s} s"
        self.failed_at = time.monotonic()
        self._process.kill()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    async def stop(self, grace_s: float = 0) -> None:
        """Give the child this long to exit after SIGTERM, then kill it, and wait until it is gone."""
        try:
            if grace_s:
                self.terminate()
                await asyncio.wait([self.ended], timeout=grace_s)
        finally:
            self._process.kill()
            await asyncio.wait([self.ended])

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    async def _listen(self, control: socket.socket, start: str) -> str:
        reader, writer = await asyncio.open_connection(sock=control)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(start.encode() + b"\n")
            async for line in reader:
                self._receive(json.loads(line))
        self.failed_at = min(self.failed_at, time.monotonic())
        status = await asyncio.to_thread(self._process.wait)
        return self.error or self._describe_exit(status)

    def _receive(self, message: dict[str, object]) -> None:
        self._silent_s = 0
        if "error" in message:
            self.failed_at = time.monotonic()
            self.error = str(message["error"])
            if self.ready.is_set():  # the error of a start speaks for itself
                self.error = f"The {self.name} failed: {self.error}"
        if message.get("accepting"):
            self.accepting.set()
        if message.get("ready"):
            self.ready_at = time.monotonic()
            self.ready.set()

    def _describe_exit(self, status: int) -> str:
        if status == -signal.SIGKILL:
            return f"The {self.name} was killed; if nobody killed it, there is not enough memory"
        ending = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        return f"The {self.name} ended with {ending}"
