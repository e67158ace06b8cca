"""Sends a round of requests. It may share cores with the server, so it notes what arrives when, and parses later."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import httptools
import httpx

from tokenloom_launcher.commands.bench.workloads import Body
from tokenloom_launcher.commands.remote import Remote, Reply, refusal
from tokenloom_proto.errors import TokenloomError


@dataclass
class Outcome:
    """Times are in seconds from the request's start."""

    status: int
    error: str = ""
    token_times: list[float] = field(default_factory=list)
    latency: float = 0
    prompt_tokens: int = 0
    new_tokens: int = 0
    is_short: bool = False  # the server did not honour ignore_eos
    has_usage: bool = True


class Exchange(asyncio.Protocol):
    """One request, on a connection of its own."""

    def __init__(self, remote: Remote, body: Body) -> None:
        url = httpx.URL(f"{remote.url}/v1/{'chat/' * ('messages' in body)}completions")
        body = body | {"model": remote.model, "stream": True, "stream_options": {"include_usage": True}}
        request = httpx.Request("POST", url, headers=remote.headers | {"content-type": "application/json"})
        content = json.dumps({name: value for name, value in body.items() if value is not None}).encode()
        request.headers.update({"content-length": str(len(content)), "connection": "close"})
        head = [b"POST %s HTTP/1.1" % url.raw_path, *map(b": ".join, request.headers.raw)]
        self._request = b"\r\n".join([*head, b"", content])
        self._url, self._tls = url, remote.tls
        self._due_tokens = body.get("max_tokens") or 0 if body.get("ignore_eos") else 0
        self._parser = httptools.HttpResponseParser(self)
        self._arrivals: list[tuple[float, bytes]] = []
        self._ended, self._error, self._started = asyncio.Event(), "", 0.0

    async def run(self, timeout_s: float) -> None:
        host, port = self._url.host, self._url.port or (443 if self._tls else 80)
        self._started, transport = time.perf_counter(), None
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

    def outcome(self) -> Outcome:
        status, reply = self._parser.get_status_code(), Reply()
        if self._error or not status:
            return Outcome(status, self._error or "The connection closed without a reply")
        if status != 200:
            return Outcome(status, refusal(status, b"".join(data for _, data in self._arrivals)))
        try:
            times = [at for at, data in self._arrivals for _ in reply.feed(data)]
            reply.check_whole()
        except TokenloomError as error:
            return Outcome(status, str(error))
        latency, count = self._arrivals[-1][0], reply.usage.get("completion_tokens", len(times))
        prompt_tokens, is_short = reply.usage.get("prompt_tokens", 0), count < self._due_tokens
        return Outcome(status, "", times or [latency], latency, prompt_tokens, count, is_short, bool(reply.usage))


async def run_round(
    remote: Remote, bodies: list[Body], starts: list[float], limit: int, timeout_s: float, advance: Callable[[], None]
) -> tuple[float, list[Outcome]]:
    """Each request waits for its start, and until fewer than `limit` are open. Also gives the seconds that all took."""
    exchanges, turns = [Exchange(remote, body) for body in bodies], asyncio.Semaphore(limit)

    async def send(exchange: Exchange, start: float) -> None:
        await asyncio.sleep(start)
        async with turns:
            await exchange.run(timeout_s)
        advance()

    began = time.perf_counter()
    await asyncio.gather(*map(send, exchanges, starts))
    return time.perf_counter() - began, [exchange.outcome() for exchange in exchanges]
