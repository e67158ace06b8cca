"""The launcher's handle on one child. `child.py` is the other end."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tokenloom_proto.errors import StartupError


class Process:
    def __init__(self, name: str, module: str, run_folder: Path, pass_fds: Sequence[int] = (), **arguments: object):
        self.name = name
        self.ready = asyncio.Event()
        ours, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, a terminal's Ctrl-C reaches only the launcher, which then stops things in order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenloom_launcher.child", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=True,
            )
        start = json.dumps({"run_folder": run_folder, "arguments": arguments}, default=str)
        self.ended = asyncio.create_task(self._listen(ours, start))
        """Its result says why."""

    async def wait_until_ready(self) -> None:
        waiting = asyncio.create_task(self.ready.wait())
        try:
            await asyncio.wait([waiting, self.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        if not self.ready.is_set():
            raise StartupError(self.ended.result())

    async def stop(self, grace_s: float = 0) -> None:
        try:
            if grace_s:
                self._process.terminate()
                await asyncio.wait([self.ended], timeout=grace_s)
        finally:
            self._process.kill()
            await asyncio.wait([self.ended])

    async def _listen(self, control: socket.socket, start: str) -> str:
        reader, writer = await asyncio.open_connection(sock=control)
        error = ""
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(start.encode() + b"\n")
            async for line in reader:
                message = json.loads(line)
                error = message.get("error", error)
                if message.get("ready"):
                    self.ready.set()
        status = await asyncio.to_thread(self._process.wait)
        if status == -signal.SIGKILL:
            return f"The {self.name} was killed; if nobody killed it, there is not enough memory"
        ending = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
        return error or f"The {self.name} ended with {ending}"
