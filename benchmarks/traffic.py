"""What the load benchmarks share: a client that leaves the cores to the server, and a report."""

import asyncio
import json
import resource
import sys
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httptools
import psutil


@dataclass
class Reply:
    status: int = 0  # stays 0 if the connection is lost first
    num_events: int = 0


class Connection(asyncio.Protocol):
    """Sends one request at a time, and reads of each reply only its status and how many events it has."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type]
        self._ended: asyncio.Future[Reply] = asyncio.Future()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def ask(self, request: bytes) -> asyncio.Future[Reply]:
        self.reply = Reply()
        self._ended = asyncio.Future()
        self.transport.write(request)
        return self._ended

    def data_received(self, data: bytes) -> None:
        self.reply.num_events += data.count(b"data: {")
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self.reply.status = self._parser.get_status_code()
        if not self._ended.cancelled():
            self._ended.set_result(self.reply)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._ended.done():
            self._ended.set_result(Reply())


class Client:
    """It keeps connections alive, as the SDKs do, and opens another when all are in use."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()

    @property
    def num_open_events(self) -> int:
        """The events so far of the replies that have not been returned."""
        return sum(connection.reply.num_events for connection in self._busy)

    async def send(self, request: bytes) -> Reply:
        if self._idle:
            connection = self._idle.pop()
        else:
            loop = asyncio.get_running_loop()
            _, connection = await loop.create_connection(Connection, self._address.hostname, self._address.port)
        self._busy.add(connection)
        reply = await connection.ask(request)
        self._busy.remove(connection)
        if reply.status:
            self._idle.append(connection)
        return reply

    def close(self) -> None:
        """Also gives up the requests whose senders were cancelled."""
        for connection in (*self._idle, *self._busy):
            connection.transport.close()
        self._idle.clear()


def encode(path: str, headers: dict[str, str] | None = None, /, **body: object) -> bytes:
    data = json.dumps(body).encode()
    fields = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    return f"POST {path} HTTP/1.1\r\nHost: x\r\n{fields}Content-Length: {len(data)}\r\n\r\n".encode() + data


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))


def cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


class Report:
    """Prints each figure as it comes, and exits with status 1 if any has missed its target."""

    def __init__(self) -> None:
        self.missed: list[str] = []

    def add(self, name: str, figure: object, is_met: bool = True) -> None:
        print(f"{name:52} {figure}{'' if is_met else '   MISSED'}", flush=True)
        if not is_met:
            self.missed.append(name)

    def exit(self) -> None:
        sys.exit(1 if self.missed else 0)
