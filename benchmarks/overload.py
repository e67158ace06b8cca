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
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

import uvloop

from benchmarks.traffic import Client, Report, allow_many_connections, encode
from tests.support.server import Server

CONNECTIONS, CAPACITY = 2000, 256
SETTLE_S, ROUND_S = 2, 5
PROMPT_BYTES, MAX_HEALTH_MS = 2_000_000, 100
rng = random.Random(0)


def probe(url: str, pipe: Connection) -> None:
    """In its own process, and on a new connection each time, as an orchestrator does it."""
    address, times = urlsplit(url), []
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


async def goodput(server: Server, client: Client, report: Report, rounds: int) -> None:
    """A machine's speed drifts, so each round of overload is compared with the peak just before and after it."""
    ends: list[tuple[float, int, float]] = []
    requests = itertools.cycle([short_request() for _ in range(10_000)])
    num_open, num_wanted = 0, 0  # at the peak, each answer is followed by a new request

    async def ask() -> float:
        start = time.monotonic()
        status = (await client.send(next(requests))).status
        ends.append((time.monotonic(), status, time.monotonic() - start))
        return ends[-1][2]

    def start() -> None:
        nonlocal num_open
        num_open += 1
        tasks.create_task(ask()).add_done_callback(follow)

    def follow(_: object) -> None:
        nonlocal num_open
        num_open -= 1
        if num_open < num_wanted:
            start()

    def last_rate() -> float:
        """Answers come in bunches, one for each step, so the time runs from one bunch to another."""
        times = [at for at, status, _ in ends if status == 200]
        first = bisect.bisect(times, time.monotonic() - ROUND_S) - 1
        return (len(times) - 1 - first) / (times[-1] - times[first])

    async def at_peak() -> float:
        nonlocal num_wanted
        num_wanted = CAPACITY * 3 // 4  # every step is full, and none is refused
        while num_open < num_wanted:
            start()
        await asyncio.sleep(SETTLE_S + ROUND_S)
        num_wanted = 0
        return last_rate()

    async def at_arrival_rate(per_s: float) -> float:
        due, end = time.monotonic(), time.monotonic() + SETTLE_S + ROUND_S
        while (due := due + rng.expovariate(per_s)) < end:
            await asyncio.sleep(due - time.monotonic())
            start()
        return last_rate()

    async def alone_ms() -> float:
        return 1000 * statistics.median([await ask() for _ in range(9)])

    before = await alone_ms()
    async with asyncio.TaskGroup() as tasks:
        peaks, rates = [await at_peak()], []
        for _ in range(rounds):
            rates.append(await at_arrival_rate(3 * statistics.median(peaks)))
            peaks.append(await at_peak())
        end = time.monotonic()
    shares = [rate / statistics.mean(around) for rate, around in zip(rates, itertools.pairwise(peaks), strict=True)]
    share, statuses = statistics.median(shares), dict(Counter(status for _, status, _ in ends))
    report.add("Answers a second at the peak", " ".join(f"{peak:.0f}" for peak in peaks))
    report.add("  At three times that load, in between", " ".join(f"{rate:.0f}" for rate in rates))
    report.add("  Median share of the peak", f"{share:.0%} ({min(shares):.0%} to {max(shares):.0%})", share >= 0.85)
    report.add("  Statuses", statuses, statuses.keys() == {200, 429})
    refusals = [1000 * took for _, status, took in ends if status == 429] or [0]
    report.add("  Time to a 429", f"median {statistics.median(refusals):.1f} ms, longest {max(refusals):.0f} ms")
    server.wait_until_idle()
    report.add("  Idle, after the load has stopped for", f"{time.monotonic() - end:.1f} s")
    after = await alone_ms()
    report.add("  A lone request, before and after", f"{before:.0f} ms, {after:.0f} ms", after < 2 * before)


def main() -> None:
    parts = {part.__name__: part for part in (burst, prompt, goodput)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of overload, each between two at the peak")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    flags, report = parser.parse_args(), Report()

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
