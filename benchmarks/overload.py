"""A burst of 2,000 connections, 2 MB prompts, and three times the load that the server can carry.

usage: python -m benchmarks.overload [--rounds 5] [--only burst prompt goodput]
"""

import argparse
import asyncio
import bisect
import contextlib
import itertools
import multiprocessing
import random
import socket
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

import uvloop

from benchmarks.traffic import Client, Report, allow_many_connections, encode
from tests.support.server import Server

CONNECTIONS = 2000
CAPACITY = 256  # the server's --max-concurrent-requests
SETTLE_S = 2  # at the start of each round, which is not counted
ROUND_S = 5
PROMPT_BYTES = 2_000_000
MAX_HEALTH_MS = 100
MIN_SHARE_OF_PEAK = 0.85
rng = random.Random(0)


def probe(url: str, pipe: Connection) -> None:
    """Time /health from a process of its own, on a new connection each time, as an orchestrator does it."""
    address = urlsplit(url)
    times = []
    pipe.send("ready")
    while not pipe.poll(0.01):
        start = time.perf_counter()
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        times.append(1000 * (time.perf_counter() - start))
    pipe.send(times)


@contextlib.contextmanager
def probing(url: str, report: Report) -> Iterator[None]:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=probe, args=(url, theirs), daemon=True).start()
    theirs.close()
    ours.recv()
    yield
    ours.send("stop")
    times = ours.recv()
    figure = f"median {statistics.median(times):.1f} ms, longest {max(times):.0f} ms, of {len(times)}"
    report.add("  /health meanwhile", figure, max(times) < MAX_HEALTH_MS)


def short_request() -> bytes:
    prompt = " ".join(rng.choices(["tea", "rain", "stone", "blue", "over", "seven", "road", "and"], k=6))
    return encode("/v1/completions", prompt=prompt, max_tokens=rng.randint(2, 10), ignore_eos=True)


async def burst(server: Server, client: Client, report: Report, _: int) -> None:
    requests = [short_request() for _ in range(CONNECTIONS)]
    with probing(server.url, report):
        replies = await asyncio.wait_for(asyncio.gather(*(client.send(one) for one in requests)), 60)
        statuses = dict(Counter(reply.status for reply in replies))
        report.add(f"Statuses of {CONNECTIONS} connections at once", statuses, statuses.keys() <= {200, 429})


async def prompt(server: Server, client: Client, report: Report, _: int) -> None:
    text = ("Many words make a long prompt. " * PROMPT_BYTES)[:PROMPT_BYTES]
    turns = [{"role": "user", "content": text[:1000]}] * (PROMPT_BYTES // 1000)
    for name, request in {
        "text": encode("/generate", inputs=text),
        "text just short enough to tokenize": encode("/v1/completions", prompt=[text[: PROMPT_BYTES // 4]] * 4),
        "token ids": encode("/v1/completions", prompt=[12345] * (PROMPT_BYTES // 7)),
        "2,000 chat messages": encode("/v1/chat/completions", messages=turns),
        "2,000 Anthropic messages": encode("/v1/messages", messages=turns, max_tokens=1),
    }.items():
        with probing(server.url, report):
            start = time.perf_counter()
            statuses = {(await client.send(request)).status for _ in range(3)}
            figure = f"{statuses} in {1000 * (time.perf_counter() - start) / 3:.0f} ms"
            report.add(f"2 MB of {name}", figure, statuses <= {400, 422})
            await asyncio.sleep(0.05)


@dataclass(frozen=True)
class Answer:
    ended_at: float
    status: int
    latency_s: float


class Traffic:
    """Sends short requests, either a fixed number at a time or at a fixed rate, and keeps what became of each."""

    def __init__(self, client: Client) -> None:
        self.answers: list[Answer] = []
        self.tasks = asyncio.TaskGroup()
        self._client = client
        self._requests = itertools.cycle([short_request() for _ in range(10_000)])
        self._num_open = 0
        self._num_wanted = 0  # while fewer are open, each answer is followed by a new request

    async def alone_ms(self) -> float:
        return 1000 * statistics.median([await self._ask() for _ in range(9)])

    async def at_peak(self) -> float:
        """Give the answers a second when every step is full, and no request is refused."""
        self._num_wanted = CAPACITY * 3 // 4
        while self._num_open < self._num_wanted:
            self._start()
        await asyncio.sleep(SETTLE_S + ROUND_S)
        self._num_wanted = 0
        return self._last_rate()

    async def at_arrival_rate(self, per_s: float) -> float:
        """Give the answers a second when requests arrive at Poisson times."""
        end = time.monotonic() + SETTLE_S + ROUND_S
        due = time.monotonic() + rng.expovariate(per_s)
        while due < end:
            await asyncio.sleep(due - time.monotonic())
            self._start()
            due += rng.expovariate(per_s)
        return self._last_rate()

    async def _ask(self) -> float:
        start = time.monotonic()
        reply = await self._client.send(next(self._requests))
        end = time.monotonic()
        self.answers.append(Answer(end, reply.status, end - start))
        return end - start

    def _start(self) -> None:
        self._num_open += 1
        self.tasks.create_task(self._ask()).add_done_callback(self._follow)

    def _follow(self, _: object) -> None:
        self._num_open -= 1
        if self._num_open < self._num_wanted:
            self._start()

    def _last_rate(self) -> float:
        """Answers come in bunches, one for each step, so the time runs from one bunch to another."""
        times = [answer.ended_at for answer in self.answers if answer.status == 200]
        first = bisect.bisect(times, time.monotonic() - ROUND_S) - 1
        return (len(times) - 1 - first) / (times[-1] - times[first])


async def goodput(server: Server, client: Client, report: Report, rounds: int) -> None:
    """A machine's speed drifts, so each round of overload is compared with the peak just before and after it."""
    traffic = Traffic(client)
    before = await traffic.alone_ms()
    async with traffic.tasks:
        peaks = [await traffic.at_peak()]
        rates = []
        for _ in range(rounds):
            rates.append(await traffic.at_arrival_rate(3 * statistics.median(peaks)))
            peaks.append(await traffic.at_peak())
        end = time.monotonic()
    shares = [rate / statistics.mean(around) for rate, around in zip(rates, itertools.pairwise(peaks), strict=True)]
    share = statistics.median(shares)
    statuses = dict(Counter(answer.status for answer in traffic.answers))
    report.add("Answers a second at the peak", " ".join(f"{peak:.0f}" for peak in peaks))
    report.add("  At three times that load, in between", " ".join(f"{rate:.0f}" for rate in rates))
    report.add(
        "  Median share of the peak",
        f"{share:.0%} ({min(shares):.0%} to {max(shares):.0%})",
        share >= MIN_SHARE_OF_PEAK,
    )
    report.add("  Statuses", statuses, statuses.keys() == {200, 429})
    refusals = [1000 * answer.latency_s for answer in traffic.answers if answer.status == 429] or [0]
    report.add("  Time to a 429", f"median {statistics.median(refusals):.1f} ms, longest {max(refusals):.0f} ms")
    server.wait_until_idle()
    report.add("  Idle, after the load has stopped for", f"{time.monotonic() - end:.1f} s")
    after = await traffic.alone_ms()
    report.add("  A lone request, before and after", f"{before:.0f} ms, {after:.0f} ms", after < 2 * before)


def main() -> None:
    parts = {part.__name__: part for part in (burst, prompt, goodput)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of overload, each between two at the peak")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    flags = parser.parse_args()
    report = Report()

    async def run(name: str) -> None:
        with contextlib.closing(Client(server.url)) as client:
            await parts[name](server, client, report, flags.rounds)

    allow_many_connections()
    with Server("--max-concurrent-requests", CAPACITY) as server:
        for name in flags.only:
            uvloop.run(run(name))
    report.exit()


if __name__ == "__main__":
    main()
