"""Whether a newcomer is served beside floods, and whether two keys that both flood get equal tokens.

usage: python -m benchmarks.fairness [--tokens 100000] [--layers 4] [--only newcomers floods]
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks.streaming import save_model
from benchmarks.traffic import Client, Report, allow_many_connections, encode
from tests.support.models import TINY
from tests.support.server import Server

CAPACITY = 1024  # the server's --max-concurrent-requests, which is the default
LONG_REPLY = 2000  # tokens; about all that the model's context holds
NUM_NEWCOMERS = 10
MAX_NEWCOMER_S = 2
MAX_DIFFERENCE = 0.1  # between two keys' tokens, as a share of the larger
SETTLE_TOKENS = 10_000  # that are served after a flood begins, and not counted
RETRY_S = 0.5
rng = random.Random(0)


@dataclass(frozen=True)
class Shape:
    """What one key keeps open: so many requests, each with so many samples."""

    requests: int
    samples: int
    prompt_tokens: int
    new_tokens: int


CHATS = Shape(requests=200, samples=1, prompt_tokens=8, new_tokens=32)
PAIRS = {
    "alike": (CHATS, CHATS),
    "one has five times the requests": (CHATS, Shape(requests=1000, samples=1, prompt_tokens=8, new_tokens=32)),
    "one has many samples": (CHATS, Shape(requests=2, samples=512, prompt_tokens=8, new_tokens=32)),
    "one has long replies": (CHATS, Shape(requests=200, samples=1, prompt_tokens=8, new_tokens=400)),
    "one has long prompts": (CHATS, Shape(requests=200, samples=1, prompt_tokens=400, new_tokens=4)),
}


def completion(key: str, shape: Shape, **fields: object) -> bytes:
    """No two prompts begin alike, so the prefix cache spares neither key any work."""
    prompt = rng.choices(range(TINY["vocab_size"]), k=shape.prompt_tokens)  # type: ignore[call-overload]
    body = {"prompt": prompt, "n": shape.samples, "max_tokens": shape.new_tokens, **fields}
    return encode("/v1/completions", {"Authorization": f"Bearer {key}-value"}, **body)


class Flood:
    """Keeps one key's streams open, and counts their tokens as they arrive."""

    def __init__(self, url: str, key: str, shape: Shape) -> None:
        self._key = key
        self._shape = shape
        self._clients = [Client(url) for _ in range(shape.requests)]
        self._num_ended_tokens = 0

    @property
    def num_tokens(self) -> int:
        return self._num_ended_tokens + sum(self._tokens_of(client.num_open_events) for client in self._clients)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            senders = [tasks.create_task(self._keep_sending(client)) for client in self._clients]
            yield
            for sender in senders:
                sender.cancel()

    async def _keep_sending(self, client: Client) -> None:
        with contextlib.closing(client):
            while True:
                reply = await client.send(completion(self._key, self._shape, stream=True))
                assert reply.status in (200, 429), reply
                self._num_ended_tokens += self._tokens_of(reply.num_events)
                if reply.status == 429:
                    await asyncio.sleep(RETRY_S)

    def _tokens_of(self, num_events: int) -> int:
        """Each event is a generated token. A prompt counts at the first, or with many samples bit by bit."""
        if self._shape.samples == 1 and num_events:
            return self._shape.prompt_tokens + num_events
        return num_events + self._shape.prompt_tokens * num_events // self._shape.new_tokens


async def serve(num_tokens: int, *floods: Flood) -> list[int]:
    """Wait until the floods have had so many more tokens together, and give each one's."""
    before = [flood.num_tokens for flood in floods]
    while True:
        await asyncio.sleep(0.1)
        served = [flood.num_tokens - earlier for flood, earlier in zip(floods, before, strict=True)]
        if sum(served) >= num_tokens:
            return served


async def time_newcomers(url: str, key: str, name: str, report: Report) -> None:
    statuses = set()
    times_s = []
    with contextlib.closing(Client(url)) as client:
        for _ in range(NUM_NEWCOMERS):
            start = time.perf_counter()
            request = completion(key, Shape(requests=1, samples=1, prompt_tokens=8, new_tokens=8))
            try:
                statuses.add((await asyncio.wait_for(client.send(request), 2 * MAX_NEWCOMER_S)).status)
            except TimeoutError:
                report.add(name, f"no answer in {2 * MAX_NEWCOMER_S} s", False)
                return
            times_s.append(time.perf_counter() - start)
    figure = f"{statuses}; median {statistics.median(times_s):.2f} s, longest {max(times_s):.2f} s"
    report.add(name, figure, statuses == {200} and max(times_s) < MAX_NEWCOMER_S)


async def newcomers(url: str, report: Report, _: int) -> None:
    wide = Flood(url, "alice", Shape(requests=2, samples=512, prompt_tokens=1, new_tokens=LONG_REPLY))
    async with wide.running():
        await serve(SETTLE_TOKENS, wide)
        await time_newcomers(url, "alice", "Beside two requests of 512 long samples", report)
        await time_newcomers(url, "bob", "  With another key", report)
    many = Flood(url, "alice", Shape(requests=CAPACITY + 8, samples=1, prompt_tokens=1, new_tokens=LONG_REPLY))
    async with many.running():
        await serve(2 * SETTLE_TOKENS, many)
        await time_newcomers(url, "bob", "Beside a key that has filled the queue", report)


async def floods(url: str, report: Report, num_tokens: int) -> None:
    """The second key comes when the first has already taken all that it can."""
    for name, shapes in PAIRS.items():
        first = Flood(url, "alice", shapes[1])
        second = Flood(url, "bob", shapes[0])
        async with first.running():
            await serve(SETTLE_TOKENS, first)
            async with second.running():
                await serve(2 * SETTLE_TOKENS, first, second)
                served = await serve(num_tokens, first, second)
        difference = 1 - min(served) / max(served)
        figure = f"{served[0]:,} and {served[1]:,} tokens, {difference:.1%} apart"
        report.add(f"Two keys, {name}", figure, difference <= MAX_DIFFERENCE)


def main() -> None:
    parts = {part.__name__: part for part in (newcomers, floods)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000, help="over which each pair of floods is counted")
    parser.add_argument("--layers", type=int, default=4, help="enough that the model is slower than the router")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    flags = parser.parse_args()
    report = Report()
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder), num_hidden_layers=flags.layers, hidden_size=256, intermediate_size=1024)
        keys = Path(folder) / "keys.yaml"
        keys.write_text("alice: alice-value\nbob: bob-value\n")
        with Server(model, "--api-keys-file", keys, "--num-threads", 1) as server:
            for name in flags.only:
                uvloop.run(parts[name](server.url, report, flags.tokens))
    report.exit()


if __name__ == "__main__":
    main()
