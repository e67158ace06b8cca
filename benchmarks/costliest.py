"""Sends the costliest request for each field and route to a tiny model, beside a bystander's stream.

usage: python -m benchmarks.costliest [--list] [NAME ...]

A name selects that case, or else all whose names contain it. A case passes if it gets its status, if no gap and no
/livez takes over 0.5 s, and if the router's added memory and CPU time stay within what docs/api.md states.
"busy" is the most CPU time that the router used during one /livez: on a crowded machine it says more than wall times.
"""

import argparse
import contextlib
import multiprocessing
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import psutil

from benchmarks.costly_requests import CASES, COMPLETIONS, CONTEXT, Case, completion, encoded
from benchmarks.traffic import cpu_s
from tests.support.models import SMOL, save_tiny
from tests.support.server import ROUTER, SHARD, Server
from tokenloom_launcher.downloads.models import find_model

MAX_PAUSE_S = 0.5
LEFTOVER_BYTES = 50e6  # a router that has kept more than this is replaced, or the next case could hide in that memory
KEY = ("--admin-key", "benchmark")  # with it, the shard takes the router for its own


@dataclass(frozen=True)
class Cost:
    memory_bytes: float
    cpu_s: float


# As in docs/api.md.
PER_REQUEST = Cost(300e6, 5)
PER_BYTE = Cost(25, 0.3e-6)
PER_BYTE_OF_TEXT = Cost(40, 2e-6)
PER_BYTE_OF_SEAMLESS_TEXT = Cost(400, 3e-6)
PER_UNTIMED_TOKEN = Cost(0, 10e-3)
PER_GENERATED_TOKEN = Cost(2000, 1e-3)
PER_LISTED_TOKEN = Cost(150, 4e-6)


@dataclass
class Seen:
    """The worst that the bystander saw."""

    gap_s: float = 0
    livez_s: float = 0
    busy_s: float = 0
    rss_bytes: int = 0
    num_replies: int = 0  # chunks of its stream, and probes


class Bystander:
    """Reads a stream, probes /livez and samples the router's memory, in a process of its own."""

    def __init__(self, url: str, router_pid: int, has_stream: bool) -> None:
        self._url = url
        self._router = psutil.Process(router_pid)
        self._has_stream = has_stream
        self._seen = Seen()
        self._is_served = threading.Event()
        self._last_served_at: float | None = None

    def run(self, pipe: Connection) -> None:
        for watch in (self._stream if self._has_stream else self._embed, self._probe):
            threading.Thread(target=watch, daemon=True).start()
        self._is_served.wait()
        self._seen = Seen()
        pipe.send("ready")
        while True:
            self._seen.rss_bytes = max(self._seen.rss_bytes, self._router.memory_info().rss)
            if pipe.poll(0.01):
                break
        self._note_gap()
        pipe.send(self._seen)

    def _stream(self) -> None:
        """The wait for a new stream's first token is the queue's, and no gap."""
        body = completion(max_tokens=CONTEXT - 1, stream=True, temperature=0, logit_bias={81: 100})
        with httpx.Client(base_url=self._url, timeout=None, trust_env=False) as client:
            while True:
                with client.stream("POST", COMPLETIONS, json=body) as reply:
                    for _ in reply.raise_for_status().iter_raw():
                        self._note_gap()
                self._last_served_at = None

    def _embed(self) -> None:
        """A model that pools has no streams, so the gaps are those between tokenizations, which need a worker."""
        with httpx.Client(base_url=self._url, timeout=None, trust_env=False) as client:
            while True:
                client.post("/tokenize", json={"prompt": "a"}).raise_for_status()
                self._note_gap()
                time.sleep(0.01)

    def _note_gap(self) -> None:
        now = time.monotonic()
        self._seen.gap_s = max(self._seen.gap_s, now - (self._last_served_at or now))
        self._seen.num_replies += 1
        self._last_served_at = now
        self._is_served.set()

    def _probe(self) -> None:
        with httpx.Client(base_url=self._url, timeout=None, trust_env=False) as client:
            while True:
                start = time.monotonic()
                cpu_before = cpu_s(self._router)
                client.get("/livez").raise_for_status()
                self._seen.livez_s = max(self._seen.livez_s, time.monotonic() - start)
                self._seen.busy_s = max(self._seen.busy_s, cpu_s(self._router) - cpu_before)
                self._seen.num_replies += 1
                time.sleep(0.02)


def watch(url: str, router_pid: int, has_stream: bool, pipe: Connection) -> None:
    Bystander(url, router_pid, has_stream).run(pipe)


@contextlib.contextmanager
def bystanding(server: Server, router: psutil.Process, case: Case) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    arguments = (server.url, router.pid, case.task == "generate", theirs)
    process = multiprocessing.get_context("fork").Process(target=watch, args=arguments, daemon=True)
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        process.kill()
        process.join()


def send(server: Server, case: Case, body: bytes) -> tuple[int, bytes]:
    """Give the status, and the end of the reply. A stream that ends in an error counts as a 500."""
    end = b""
    with server.http.stream("POST", case.path, content=body, headers=case.headers, timeout=600) as reply:
        for chunk in reply.iter_raw():
            end = (end + chunk[-500:])[-500:]
    status = 500 if b'data: {"error"' in end else reply.status_code
    return status, end


def abandon(server: Server, case: Case, body: bytes) -> tuple[int, bytes]:
    """Some clients send the request and soon leave. A newcomer must be served at once, both before and after."""
    url = httpx.URL(server.url)
    head = f"POST {case.path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode()

    def newcomer_s() -> float:
        start = time.monotonic()
        server.post(COMPLETIONS, **completion()).raise_for_status()
        return time.monotonic() - start

    with contextlib.ExitStack() as clients:
        for _ in range(case.abandoned_copies):
            clients.enter_context(socket.create_connection((url.host, url.port))).sendall(head + body)
        time.sleep(0.2)
        during_s = newcomer_s()
    longest_s = max(during_s, newcomer_s())
    time.sleep(2)  # work that went on would show in the CPU time
    status = 200 if longest_s <= MAX_PAUSE_S else 504
    return status, f"a newcomer took {longest_s:.2f} s".encode()


def allowance(case: Case, num_bytes: int) -> Cost:
    per_byte = PER_BYTE_OF_TEXT if case.is_text else PER_BYTE
    counted = [
        (PER_REQUEST, 1),
        (PER_BYTE_OF_SEAMLESS_TEXT if case.is_seamless else per_byte, num_bytes),
        (PER_BYTE_OF_TEXT, case.repeated_text),
        (PER_GENERATED_TOKEN, case.generated),
        (PER_UNTIMED_TOKEN, case.untimed),
        (PER_LISTED_TOKEN, case.listed),
    ]
    return Cost(
        sum(cost.memory_bytes * count for cost, count in counted), sum(cost.cpu_s * count for cost, count in counted)
    )


def bystander_cost_s(server: Server, router: psutil.Process, case: Case) -> float:
    """Measure the router's CPU time for each reply that the bystander gets."""
    with bystanding(server, router, case) as bystander:
        cpu_before = cpu_s(router)
        time.sleep(2)
        bystander.send("stop")
        seen: Seen = bystander.recv()
        return (cpu_s(router) - cpu_before) / seen.num_replies


def measure(server: Server, router: psutil.Process, case: Case, reply_cost_s: float) -> bool:
    """Prints the case's line, and tells whether it passed. The CPU time leaves out the bystander's share."""
    body = encoded(case.body())
    with bystanding(server, router, case) as bystander:
        act = abandon if case.abandoned_copies else send
        rss_before = router.memory_info().rss
        cpu_before = cpu_s(router)
        start = time.monotonic()
        status, end = act(server, case, body)
        used_s = cpu_s(router) - cpu_before
        wall_s = time.monotonic() - start
        bystander.send("stop")
        seen: Seen = bystander.recv()
    server.wait_until_idle()
    used_s = max(0, used_s - reply_cost_s * seen.num_replies)
    added_bytes = max(0, seen.rss_bytes - rss_before)
    allowed = allowance(case, len(body))
    checks = {
        "status": status == case.status,
        "gap": seen.gap_s <= MAX_PAUSE_S,
        "/livez": seen.livez_s <= MAX_PAUSE_S,
        "memory": added_bytes <= allowed.memory_bytes,
        "CPU": used_s <= allowed.cpu_s,
    }
    missed = [name for name, is_met in checks.items() if not is_met]
    print(
        f"{case.name:31} {status:6} {wall_s:6.1f} {seen.gap_s:5.2f} {seen.livez_s:6.2f} {seen.busy_s:5.2f}"
        f" {added_bytes / 1e6:5.0f} /{allowed.memory_bytes / 1e6:5.0f} {used_s:5.1f} /{allowed.cpu_s:5.1f}"
        f" {len(body):10,} {case.generated + case.listed:10,}  {'MISSED ' + ', '.join(missed) if missed else 'ok'}",
        flush=True,
    )
    if status != case.status:
        print(f"    expected {case.status}: {end[-300:].decode(errors='replace')}")
    return not missed


def run_cases(folder: Path, cases: list[Case]) -> list[bool]:
    results: list[bool] = []
    reply_cost_s = 0.0
    with Server(folder, *KEY, "--num-threads", 1, command=SHARD) as shard:
        while len(results) < len(cases):
            with Server(folder, *KEY, "--shards", *shard.grpc_addresses, command=ROUTER) as server:
                [router] = server.children("tokenloom_router")
                reply_cost_s = reply_cost_s or bystander_cost_s(server, router, cases[0])
                limit = router.memory_info().rss + LEFTOVER_BYTES
                while len(results) < len(cases) and router.memory_info().rss < limit:
                    results.append(measure(server, router, cases[len(results)], reply_cost_s))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--list", action="store_true", help="print the names of the cases, and stop")
    arguments = parser.parse_args()
    exact = {case.name for case in CASES} & set(arguments.names)
    parts = set(arguments.names or [""]) - exact
    cases = [case for case in CASES if case.name in exact or any(part in case.name for part in parts)]
    if not cases:
        parser.error("no case has such a name")
    if arguments.list:
        print("\n".join(f"{case.name:31} {case.path}" for case in cases))
        return
    models = {
        "generate": {"max_position_embeddings": CONTEXT},
        "embed": {"model_type": "bert", "head": "", "max_position_embeddings": 512},
    }
    print(f"{'':31} status wall s gap s /livez  busy  MB / allowed CPU s / allowed     bytes     tokens")
    results = []
    for task, options in models.items():
        chosen = [case for case in cases if case.task == task]
        if chosen:
            with tempfile.TemporaryDirectory() as folder:
                results += run_cases(save_tiny(Path(folder), tokenizer_from=find_model(SMOL, None), **options), chosen)
    print(f"{sum(results)} of {len(results)} passed")
    sys.exit(int(not all(results)))


if __name__ == "__main__":
    main()
