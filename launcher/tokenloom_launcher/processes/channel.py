"""A child's end of its socket to the launcher, which carries lines of JSON. `process.py` has the other end.

| To the child | Means |
|---|---|
| `{"run_folder": ...}` | Comes first. The child removes that folder if the launcher is killed |
| `{"arguments": ...}` | Those of its `main`. They may come later, so that the child imports meanwhile |
| `{"reply": id, ...}` | The outcome of a call; see `calls.py` |

| To the launcher | Means |
|---|---|
| `{}` | A heartbeat |
| `{"accepting": true}` | The router answers on its port |
| `{"ready": true, "result": ...}` | The child serves, or has done its job |
| `{"error": ...}` | It has failed, and is about to exit |
| `{"restart": reason}` | The shard has been told to restart, and is about to exit |
| `{"call": id, "method": ..., "arguments": ...}`, `{"cancel": id}` | The router asks for something, or ceases to |
"""

import contextlib
import itertools
import json
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

HEARTBEAT_S = 0.5

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    return json.dumps(message, default=str).encode() + b"\n"


class Channel:
    """Reads on one thread and writes on another, so that lines never mix and no caller waits for the launcher."""

    def __init__(self, control: socket.socket) -> None:
        self.arguments: Future[dict[str, Any]] = Future()
        self._control = control
        self._lines = control.makefile("rb")
        self._outbox: queue.Queue[bytes] = queue.Queue()
        self._call_ids = itertools.count()
        self._replies: dict[int, Future[Message]] = {}

    def receive(self) -> Message | None:
        """Wait for the next message. None means that the launcher has gone. After `start`, only our thread reads."""
        with contextlib.suppress(OSError):
            line = self._lines.readline()
            if line.endswith(b"\n"):
                message: Message = json.loads(line)
                return message
        return None

    def start(self, on_closed: Callable[[], None]) -> None:
        threading.Thread(target=self._read, args=[on_closed], daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, **message: object) -> None:
        self._outbox.put(encode(message))

    def flush(self) -> None:
        self._outbox.join()

    def call(self, method: str, arguments: dict[str, object]) -> tuple[int, Future[Message]]:
        """Give the call's id and its reply. The reply always comes, also to a call that is cancelled."""
        call_id = next(self._call_ids)
        reply: Future[Message] = Future()
        reply.set_running_or_notify_cancel()  # from here on, cancelling it has no effect
        self._replies[call_id] = reply
        self.send(call=call_id, method=method, arguments=arguments)
        return call_id, reply

    def _read(self, on_closed: Callable[[], None]) -> None:
        while message := self.receive():
            if "reply" in message:
                self._replies.pop(message["reply"]).set_result(message)
            else:
                self.arguments.set_result(message["arguments"])
        on_closed()

    def _write(self) -> None:
        while True:
            try:
                line = self._outbox.get(timeout=HEARTBEAT_S)
            except queue.Empty:
                self.send()
                continue
            with contextlib.suppress(OSError):  # the reader sees that the launcher has gone
                self._control.sendall(line)
            self._outbox.task_done()
