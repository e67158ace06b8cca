"""What the load benchmarks share: a client that leaves the cores to the server, and a report."""

import asyncio
import json
import resource
import sys
from typing import Any
from urllib.parse import urlsplit


class Reply(asyncio.Protocol):
    """It parses only the status, and counts the events."""

    def __init__(self, request: bytes) -> None:
        self.status = self.num_events = 0
        self.ended = asyncio.get_running_loop().create_future()
        self._request = request

    def connection_made(self, transport: Any) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.status = self.status or int(data[9:12])
        self.num_events += data.count(b"data: {")

    def connection_lost(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(None)


def encode(path: str, **body: object) -> bytes:
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


async def send(url: str, request: bytes) -> Reply:
    """On a connection of its own."""
    address = urlsplit(url)
    loop = asyncio.get_running_loop()
    transport, reply = await loop.create_connection(lambda: Reply(request), address.hostname, address.port)
    try:
        await reply.ended
    finally:
        transport.close()
    return reply


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))


class Report:
    def __init__(self) -> None:
        self._has_missed = False

    def add(self, name: str, figure: object, is_met: bool = True) -> None:
        print(f"{name:52} {figure}{'' if is_met else '   MISSED'}", flush=True)
        self._has_missed |= not is_met

    def exit(self) -> None:
        sys.exit(int(self._has_missed))
