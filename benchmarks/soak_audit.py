"""The clients of `soak.py` on replicas that audit each other, with preemption, drafts and adapters. None may be blamed.

usage: python -m benchmarks.soak_audit [--seconds 600] [--replicas 2]

Every answer is picked. Three phases repeat. A few clients leave room in the steps for drafts, and then all of them run
the cache out of pages. Beside them the audit gets only about 1% of the tokens, so then they rest while it catches up.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.audit_counts import audit_counts
from benchmarks.soak import CLIENTS, DIALECTS, HANG_S, TOPICS, Case, Soak, run, shown
from benchmarks.traffic import Report
from tests.support.models import SMOL, save_adapter
from tests.support.server import Server
from tokenloom_launcher.downloads.models import find_model

ADAPTERS = ("first", "second")
CACHE_TOKENS = 640  # of each replica
CASES_AN_ADAPTER = 8
DRAFTED_CASES = 6
FEW_CLIENTS = 6
PHASE_S = 20
ACCEPTED_DRAFTS_A_MINUTE = 100  # at least
AUDITS_A_MINUTE = 30  # at least
NAMING_DIALECTS = [dialect for dialect in DIALECTS if dialect.path.startswith("/v1/")]
COMPLETIONS = next(dialect for dialect in DIALECTS if dialect.path == "/v1/completions")


class AuditSoak(Soak):
    """Adds requests for adapters, whose prompts repeat themselves and so give drafts and pages to share."""

    def __init__(self, server: Server, http: aiohttp.ClientSession) -> None:
        super().__init__(server, http)
        self._most_playing = 0
        self._num_playing = 0

    async def learn_answers(self) -> None:
        await super().learn_answers()
        for i in shown(CASES_AN_ADAPTER * len(ADAPTERS), "Answers of adapters"):
            dialect = NAMING_DIALECTS[i // len(ADAPTERS) % len(NAMING_DIALECTS)]
            prompt = f"Write a story about {TOPICS[i % len(TOPICS)]}. " * 6
            fields = {"model": ADAPTERS[i % len(ADAPTERS)], "temperature": self._rng.choice([0, 0.8]), "seed": i}
            await self.learn(Case(dialect, dialect.body(prompt, self._rng.randint(8, 48), fields)))
        for i in shown(DRAFTED_CASES, "Answers with drafts"):
            fields = {"temperature": self._rng.choice([0, 0.3]), "seed": i}
            if adapter := ("", *ADAPTERS)[i % (1 + len(ADAPTERS))]:
                fields["model"] = adapter
            verses = " ".join(f"Day {day}: I think of {TOPICS[i % len(TOPICS)]} again." for day in range(1, 4))
            await self.learn(Case(COMPLETIONS, COMPLETIONS.body(verses, self._rng.randint(24, 48), fields)))
        self._phases = asyncio.create_task(self._go_through_phases())

    async def play(self, role: str, case: Case) -> None:
        if self._num_playing >= self._most_playing:
            await asyncio.sleep(1)
            return
        if self._most_playing == FEW_CLIENTS:
            case = self._rng.choice(self.cases[-DRAFTED_CASES:])
        self._num_playing += 1
        await super().play(role, case)
        self._num_playing -= 1

    async def settle(self) -> None:
        self._phases.cancel()
        await _wait_until(self._has_caught_up, HANG_S)

    async def _go_through_phases(self) -> None:
        while True:
            for num_clients in (FEW_CLIENTS, CLIENTS):
                self._most_playing = num_clients
                await asyncio.sleep(PHASE_S)
            self._most_playing = 0
            await _wait_until(lambda: not self._num_playing, HANG_S)
            await _wait_until(self._has_caught_up, PHASE_S)

    def _has_caught_up(self) -> bool:
        return not audit_counts(self._server.http.get("/metrics").text)["backlog"]


async def _wait_until(is_done: Callable[[], bool], most_s: float) -> None:
    deadline = time.monotonic() + most_s
    while not is_done() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(1)


def report_audits(server: Server, minutes: float, report: Report) -> None:
    counts = audit_counts(server.http.get("/metrics").text)
    load = server.load()
    report.add(
        "Draft tokens, and those accepted",
        f"{load['drafted_tokens']}, {load['accepted_tokens']}",
        load["accepted_tokens"] >= ACCEPTED_DRAFTS_A_MINUTE * minutes,
    )
    report.add("Adapters copied into a slot", load["adapter_swaps"], load["adapter_swaps"] > 0)
    report.add("Audits that matched", counts["matched"], counts["matched"] >= AUDITS_A_MINUTE * minutes)
    report.add("Checks of the weights", counts["weight_checks"], counts["weight_checks"] > 0)
    report.add("Answers dropped from the backlog", counts["dropped"])
    for name, count in {
        "Audits skipped": counts["skipped"],
        "Mismatches": counts["wrong"] + counts["undecided"],
        "Replicas blamed": counts["restarts"],
    }.items():
        report.add(name, count, not count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--replicas", type=int, default=2)
    options = parser.parse_args()
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        base = find_model(SMOL, None)
        adapters = [
            f"{name}={save_adapter(Path(folder, name), base, seed, strength=0.01)}"
            for seed, name in enumerate(ADAPTERS)
        ]
        flags = ["--max-batch-total-tokens", CACHE_TOKENS, "--replicas", options.replicas, "--audit-rate", 1]
        with Server(*flags, "--speculate", 3, "--lora-adapters", ",".join(adapters)) as server:
            uvloop.run(run(server, options.seconds, report, AuditSoak))
            report_audits(server, options.seconds / 60, report)
    report.exit()


if __name__ == "__main__":
    main()
