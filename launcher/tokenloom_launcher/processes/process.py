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
from typing import Any

import psutil

from tokenloom_launcher.processes.calls import CallServer
from tokenloom_launcher.processes.channel import Message, encode
from tokenloom_proto.errors import StartupError
from tokenloom_proto.logged_model import logged_model

MAX_LINE_BYTES = sys.maxsize  # a call may hold a request's body, whose size the router has limited
MAX_NAME_CHARACTERS = 200
EXIT_POLL_S = 0.005


class ChildProcess:
    """Runs a module's `main` with these arguments in a new process, and keeps track of what that reports.

    Without arguments, the child imports the module and waits for `begin`.
    `ended` finishes once the process has exited, with a sentence that says why.
    """

    def __init__(
        self,
        name: str,
        module: str,
        run_folder: Path | None,
        arguments: Mapping[str, object] | None,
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
        self.wants_restart = False  # it has ended because it was told to, and has not crashed
        self.result: Any = None  # what it gave to `on_ready`
        self._silent_s = 0
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._calls: CallServer | None = None
        model = "".join(filter(str.isprintable, logged_model.get()[:MAX_NAME_CHARACTERS]))
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            words = [module, str(theirs.fileno()), *([model] if model else [])]
            # In a group of its own, a terminal's Ctrl-C reaches only the launcher, which then stops things in order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenloom_launcher.processes.child", *words],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *pass_fds],
                env={**os.environ, **variables},
                start_new_session=True,
            )
            on_error.pop_all()
        self._send({"run_folder": run_folder})
        if arguments is not None:
            self.begin(arguments)
        self.ended = asyncio.create_task(self._listen(ours))

    def begin(self, arguments: Mapping[str, object], launcher: object = None) -> None:
        """Send the arguments. If the child may make calls, `launcher` has the methods that answer them."""
        if launcher is not None:
            self._calls = CallServer(launcher, self._send)
        self._send({"arguments": arguments})

    @property
    def has_died_of_signal(self) -> bool:
        """Tell whether a signal has ended it, with no error of its own and none that we found."""
        return not self.error and (self._process.returncode or 0) < 0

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
        self._kill_for(f"The {self.name} was frozen for {timeout_s} s")

    async def kill_if_slow_to_load(self, timeout_s: int) -> None:
        """Kill the child unless it is ready within this many ticks. A read that hangs leaves its heartbeat going."""
        for _ in range(timeout_s):
            await asyncio.sleep(1)
            if self.ready.is_set():
                return
        self._kill_for(f"The {self.name} has taken more than {timeout_s} s; if it needs longer, raise --load-timeout")

    def descendants(self) -> list[psutil.Process]:
        """List the processes that the child has started, and theirs."""
        if self._process.returncode is None:  # or else its id may be another's by now
            with contextlib.suppress(psutil.Error):
                return psutil.Process(self._process.pid).children(recursive=True)
        return []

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

    def _kill_for(self, error: str) -> None:
        self.error = error
        self.failed_at = time.monotonic()
        self._process.kill()

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def _send(self, message: Message) -> None:
        self._outbox.put_nowait(encode(message))

    async def _write(self, writer: asyncio.StreamWriter) -> None:
        while True:
            writer.write(await self._outbox.get())

    async def _listen(self, control: socket.socket) -> str:
        reader, writer = await asyncio.open_connection(sock=control, limit=MAX_LINE_BYTES)
        writing = asyncio.create_task(self._write(writer))
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            async for line in reader:
                if line.endswith(b"\n"):  # or else the child has died in the middle of it
                    self._receive(json.loads(line))
        writing.cancel()
        self.failed_at = min(self.failed_at, time.monotonic())
        if self._calls:
            await self._calls.close()
        while (status := self._process.poll()) is None:  # noqa: ASYNC110 (no thread pool works within `atexit`)
            await asyncio.sleep(EXIT_POLL_S)
        return self.error or self._describe_exit(status)

    def _receive(self, message: Message) -> None:
        self._silent_s = 0
        if self._calls and ("call" in message or "cancel" in message):
            self._calls.receive(message)
        if "error" in message:
            self.failed_at = time.monotonic()
            self.error = str(message["error"])
            if self.ready.is_set():  # the error of a start speaks for itself
                self.error = f"The {self.name} failed: {self.error}"
        if "restart" in message:
            self.wants_restart = True
            self.failed_at = time.monotonic()
            self.error = f"The {self.name} was told to restart: {message['restart']}"
        if message.get("accepting"):
            self.accepting.set()
        if message.get("ready"):
            self.ready_at = time.monotonic()
            self.result = message["result"]
            self.ready.set()

    def _describe_exit(self, status: int) -> str:
        if status == -signal.SIGKILL:
            return f"The {self.name} was killed; if nobody killed it, there is not enough memory"
        ending = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        return f"The {self.name} ended with {ending}"


async def run_job(
    name: str,
    module: str,
    run_folder: Path,
    arguments: Mapping[str, object],
    variables: Mapping[str, str] = {},
    timeout_s: int | None = None,
) -> Any:
    """Run a child that has one job to do, such as one that needs torch. Give its result, or raise its error."""
    child = ChildProcess(name, module, run_folder, arguments, variables=variables)
    watchdog = asyncio.create_task(child.kill_if_slow_to_load(timeout_s)) if timeout_s else None
    try:
        await child.wait_until_ready()
    finally:
        if watchdog:
            watchdog.cancel()
        await child.stop()
    return child.result
