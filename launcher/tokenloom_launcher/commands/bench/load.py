"""Sends a round of requests. It may share cores with the server, so it notes what arrives when, and parses later."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import httptools
import httpx

from tokenloom_launcher.commands.bench.workloads import Body, RoundPlan
from tokenloom_launcher.commands.remote import Remote, ReplyReader, refusal
from tokenloom_proto.errors import TokenloomError


@dataclass
class Measurement:
    """What became of one request. Times are in seconds from the request's start."""

    status: int
    error: str = ""
    token_times: list[float] = field(default_factory=list)
    latency: float = 0
    prompt_tokens: int = 0
    new_tokens: int = 0
    is_short: bool = False  # the server did not honour ignore_eos
    has_usage: bool = True


class TimedRequest(asyncio.Protocol):
    """Sends one request on a connection of its own, and notes when each piece of the reply arrives."""

    def __init__(self, remote: Remote, body: Body) -> None:
        path = "chat/completions" if "messages" in body else "completions"
        self._url = httpx.URL(f"{remote.url}/v1/{path}")
        self._tls = remote.tls
        self._request = _http_request(self._url, remote, body)
        self._due_tokens = 0  # that the reply must have, if the server honours ignore_eos
        if body.get("ignore_eos"):
            self._due_tokens = body.get("max_tokens") or 0
        self._parser = httptools.HttpResponseParser(self)  # which calls the `on_` methods
        self._arrivals: list[tuple[float, bytes]] = []
        self._ended = asyncio.Event()
        self._error = ""
        self._started = 0.0

    async def run(self, timeout_s: float) -> None:
        host = self._url.host
        port = self._url.port or (443 if self._tls else 80)
        transport = None
        self._started = time.perf_counter()
        try:
            async with asyncio.timeout(timeout_s):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: self, host, port, ssl=self._tls
                )
                await self._ended.wait()
        except OSError as error:
            self._error = f"Cannot connect: {error}" if error.args else f"No whole reply within --timeout {timeout_s:g}"
        finally:
            if transport:
                transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._request)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._error = f"The reply is not HTTP: {error}"
            self._ended.set()

    def on_body(self, data: bytes) -> None:
        self._arrivals.append((time.perf_counter() - self._started, data))

    def on_message_complete(self) -> None:
        self._ended.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()

    def measurement(self) -> Measurement:
        """Parse what has arrived."""
        status = self._parser.get_status_code()
        reply = ReplyReader()
        if self._error or not status:
            return Measurement(status, self._error or "The connection closed without a reply")
        if status != 200:
            return Measurement(status, refusal(status, b"".join(data for _, data in self._arrivals)))
        try:
            times = [at for at, data in self._arrivals for _ in reply.feed(data)]
            reply.check_finished()
        except TokenloomError as error:
            return Measurement(status, str(error))
        latency = self._arrivals[-1][0]
        new_tokens = reply.usage.get("completion_tokens", len(times))
        return Measurement(
            status,
            token_times=times or [latency],
            latency=latency,
            prompt_tokens=reply.usage.get("prompt_tokens", 0),
            new_tokens=new_tokens,
            is_short=new_tokens < self._due_tokens,
            has_usage=bool(reply.usage),
        )


def _http_request(url: httpx.URL, remote: Remote, body: Body) -> bytes:
    """Write out the whole request ahead of time. Null fields are left out."""
    body = body | {"model": remote.model, "stream": True, "stream_options": {"include_usage": True}}
    content = json.dumps({name: value for name, value in body.items() if value is not None}).encode()
    request = httpx.Request("POST", url, headers=remote.headers | {"content-type": "application/json"})
    request.headers.update({"content-length": str(len(content)), "connection": "close"})
    header_lines = [b": ".join(header) for header in request.headers.raw]
    return b"\r\n".join([b"POST %s HTTP/1.1" % url.raw_path, *header_lines, b"", content])


async def run_round(
    remote: Remote, plan: RoundPlan, timeout_s: float, on_reply: Callable[[], None]
) -> tuple[float, list[Measurement]]:
    """Send the round's requests, and give the seconds that all took and what became of each."""
    requests = [TimedRequest(remote, body) for body in plan.bodies]
    clients = asyncio.Semaphore(plan.max_open)

    async def send(request: TimedRequest, start_s: float) -> None:
        await asyncio.sleep(start_s)
        async with clients:
            await request.run(timeout_s)
        on_reply()

    began = time.perf_counter()
    await asyncio.gather(*map(send, requests, plan.starts_s))
    seconds = time.perf_counter() - began
    return seconds, [request.measurement() for request in requests]
