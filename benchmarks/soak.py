"""200 clients in every dialect, some of them rude, slow or wrong, on a cache small enough to preempt.

usage: python -m benchmarks.soak [--seconds 600]

`soak_models.py` sends these clients to several models, and `soak_audit.py` to replicas that audit each other.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import aiohttp
import uvloop
from rich.console import Console
from rich.progress import track

from benchmarks.traffic import Report
from tests.support.server import Server, sse_events, wait_for

CLIENTS = 200
CASES = 36  # different requests
CACHE_TOKENS = 2048
HANG_S = 120
ROLES = {"leaves": 20, "is wrong": 10, "reads slowly": 10, "is plain": 60}
ANSWERS_A_MINUTE = 100  # at least
PREEMPTIONS_A_MINUTE = 5  # at least
MAX_GROWTH = 0.05  # of a process's memory
TOPICS = ["the sea", "a red fox", "Zürich", "東京", "tea and rain", "old maps", "a long winter in the hills"]

Json = Any


@dataclass(frozen=True)
class Dialect:
    path: str
    body: Callable[[str, int, Json], Json]  # from a prompt, a length and the sampling fields
    reply_text: Callable[[Json], str]
    stream_text: Callable[[list[Json]], str] | None = None  # None if it has no streams


@dataclass(frozen=True)
class Case:
    dialect: Dialect
    body: Json
    expected: str = ""

    def sent(self, is_stream: bool) -> Json:
        return self.body | {"stream": is_stream} if self.dialect.stream_text else self.body


def turns(prompt: str) -> Json:
    return [{"role": "user", "content": prompt}]


DIALECTS = [
    Dialect(
        "/",
        lambda prompt, length, rest: {"inputs": prompt, "parameters": {"max_new_tokens": length, **rest}},
        lambda reply: reply[0]["generated_text"],
        lambda events: events[-1]["generated_text"],
    ),
    Dialect(
        "/generate",
        lambda prompt, length, rest: {"text": prompt, "sampling_params": {"max_new_tokens": length, **rest}},
        lambda reply: reply["text"],
        lambda events: events[-1]["text"],
    ),
    Dialect(
        "/v1/completions",
        lambda prompt, length, rest: {"prompt": prompt, "max_tokens": length, **rest},
        lambda reply: reply["choices"][0]["text"],
        lambda events: "".join(event["choices"][0]["text"] for event in events),
    ),
    Dialect(
        "/v1/chat/completions",
        lambda prompt, length, rest: {"messages": turns(prompt), "max_tokens": length, **rest},
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda events: "".join(event["choices"][0]["delta"]["content"] for event in events),
    ),
    Dialect(
        "/v1/messages",
        lambda prompt, length, rest: {"messages": turns(prompt), "max_tokens": length, **rest},
        lambda reply: reply["content"][0]["text"],
        lambda events: "".join(event.get("delta", {}).get("text", "") for event in events),
    ),
    Dialect(
        "/v1/responses",
        lambda prompt, length, rest: {"input": prompt, "max_output_tokens": length, **rest},
        lambda reply: reply["output"][0]["content"][0]["text"],
        lambda events: "".join(event.get("delta", "") for event in events),
    ),
]


def wrong_body(dialect: Dialect, rng: random.Random) -> bytes:
    bodies = [
        dialect.body("Hi", -1, {}),
        dialect.body("Hi", 4, {"temperature": "hot"}),
        dialect.body("Hi", 4, {"top_p": 7}),
        dialect.body("Hi", 4, {"stop": ["x"] * 1000}),
        dialect.body("word " * 2 * CACHE_TOKENS, 4, {}),
        {},
    ]
    return rng.choice([b'{"prompt": "Hi', b"\xff\xfe{", b"[" * 10_000, *(json.dumps(one).encode() for one in bodies)])


class Soak:
    """Learns each request's answer alone, then plays the clients and counts what becomes of their requests."""

    roles: ClassVar = ROLES

    def __init__(self, server: Server, http: aiohttp.ClientSession) -> None:
        self.counts: Counter[str] = Counter()
        self.cases: list[Case] = []
        self._server = server
        self._http = http
        self._rng = random.Random(0)

    async def learn_answers(self) -> None:
        for i in shown(CASES, "Answers alone"):
            sampling = {"temperature": self._rng.choice([0, 0.8]), "seed": i}
            dialect = DIALECTS[i % len(DIALECTS)]
            prompt = f"Write a story about {TOPICS[i % len(TOPICS)]}. Once"
            case = Case(dialect, dialect.body(prompt, self._rng.randint(8, 48), sampling))
            self._server.post("/flush_cache").raise_for_status()
            await self.learn(case)

    async def learn(self, case: Case) -> None:
        self.cases.append(replace(case, expected=await self._answer(case, is_stream=False)))

    async def client(self, end: float) -> None:
        while time.monotonic() < end:
            (role,) = self._rng.choices(list(self.roles), weights=list(self.roles.values()))
            await self.play(role, self._rng.choice(self.cases))

    async def settle(self) -> None:
        """Wait for whatever the server still has to do once the clients have gone."""

    async def play(self, role: str, case: Case) -> None:
        try:
            async with asyncio.timeout(HANG_S):
                outcome = await self._act(role, case)
        except TimeoutError:
            outcome = "hangs"
        except (aiohttp.ClientError, LookupError, AssertionError) as error:
            print(repr(error))
            outcome = "failures"
        self.counts[outcome] += 1

    async def _act(self, role: str, case: Case) -> str:
        """Send one request in this role, and name the count that it adds to."""
        dialect = case.dialect
        is_stream = self._rng.random() < 0.5 and bool(dialect.stream_text)
        if role == "is wrong":
            async with self._http.post(dialect.path, data=wrong_body(dialect, self._rng)) as response:
                assert 400 <= response.status < 500, await response.text()
            return "refusals"
        if role == "leaves":  # while it waits, or in the middle of its stream
            with contextlib.suppress(TimeoutError):
                async with (
                    asyncio.timeout(None if is_stream else self._rng.expovariate(1)),
                    self._http.post(dialect.path, json=case.sent(is_stream)) as response,
                ):
                    assert response.status == 200, await response.text()
                    for _ in range(self._rng.randrange(12)):
                        await response.content.readline()
                    response.close()
            return "disconnects"
        is_slow = role == "reads slowly" and bool(dialect.stream_text)
        answer = await self._answer(case, is_stream or is_slow, is_slow)
        return "answers" if answer == case.expected else "others"

    async def _answer(self, case: Case, is_stream: bool, is_slow: bool = False) -> str:
        dialect = case.dialect
        data = b""
        pace = {"read_bufsize": 256} if is_slow else {}
        async with self._http.post(dialect.path, json=case.sent(is_stream), **pace) as response:
            while chunk := await response.content.read(256 if is_slow else -1):
                data += chunk
                await asyncio.sleep(0.2 if is_slow else 0)
        assert response.status == 200, data.decode()
        if not (is_stream and dialect.stream_text):
            return dialect.reply_text(json.loads(data))
        events = [event for event in sse_events(data.decode()) if event != "[DONE]"]
        has_failed = any("error" in event or event.get("type") == "response.failed" for event in events)
        assert not has_failed, json.dumps(events[-1])
        return dialect.stream_text(events)


def shown(count: int, description: str) -> Any:
    return track(range(count), description, console=Console(stderr=True), transient=True, refresh_per_second=1)


async def run(server: Server, seconds: int, report: Report, kind: type[Soak] = Soak) -> None:
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as http:
        soak = kind(server, http)
        processes = {name: server.children(f"tokenloom_{name}.")[0] for name in ("router", "shard")}
        await soak.learn_answers()
        sizes: dict[str, list[float]] = {name: [] for name in processes}
        clients = asyncio.gather(*(soak.client(time.monotonic() + seconds) for _ in range(CLIENTS)))
        for _ in shown(seconds, "Soaking"):
            await asyncio.sleep(1)
            for name, process in processes.items():
                sizes[name].append(process.memory_info().rss / 2**20)
        await clients
        await soak.settle()
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not server.load()["used_pages"], 10)
    report_counts(server, soak.counts, seconds / 60, report)
    report_memory(sizes, seconds, report)


def report_counts(server: Server, counts: Counter[str], minutes: float, report: Report) -> None:
    load = server.load()
    report.add("Finished answers", counts["answers"], counts["answers"] >= ANSWERS_A_MINUTE * minutes)
    report.add("Preemptions", load["preemptions"], load["preemptions"] >= PREEMPTIONS_A_MINUTE * minutes)
    report.add("Disconnects", counts["disconnects"])
    report.add("Bad requests refused", counts["refusals"])
    for name, count in {
        "5xx, error events and other failures": counts["failures"],
        "Tracebacks in the log": server.log.count("Traceback"),
        f"Hangs, of {HANG_S} s": counts["hangs"],
        "Answers unlike their answer alone": counts["others"],
        "Pages in use at the end": load["used_pages"],
        "Sequences open at the end": load["open_sequences"] + load["running_sequences"] + load["waiting_sequences"],
    }.items():
        report.add(name, count, not count)


def report_memory(sizes: dict[str, list[float]], seconds: int, report: Report) -> None:
    """The first quarter is the warm-up. Medians are compared, since a step's temporaries come and go."""
    for name, values in sizes.items():
        warm = statistics.median(values[seconds // 4 : seconds // 2])
        last = statistics.median(values[-seconds // 4 :])
        figure = f"{warm:.1f} MiB, {last:.1f} MiB, {last / warm - 1:+.1%}; at most {max(values):.1f} MiB"
        report.add(f"The {name}'s median memory, 2nd and 4th quarter", figure, last <= warm * (1 + MAX_GROWTH))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds = parser.parse_args().seconds
    report = Report()
    with Server("--max-batch-total-tokens", CACHE_TOKENS) as server:
        uvloop.run(run(server, seconds, report))
    report.exit()


if __name__ == "__main__":
    main()
