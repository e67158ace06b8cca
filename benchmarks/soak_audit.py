"""The clients of `soak.py` on replicas that audit each other, with preemption, drafts and adapters. None may be blamed.

usage: python -m benchmarks.soak_audit [--seconds 600] [--replicas 2]

Every answer is picked. Under load the audit gets only about 1% of the tokens, so the clients rest at the end of each
minute, and it works through the answers that were given under load.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.audit_counts import audit_counts
from benchmarks.soak import CACHE_TOKENS, DIALECTS, HANG_S, TOPICS, Case, Soak, run, shown
from benchmarks.traffic import Report
from tests.support.models import SMOL, save_adapter
from tests.support.server import Server
from tokenloom_launcher.downloads.models import find_model

ADAPTERS = ("first", "second")
CASES_AN_ADAPTER = 8
CYCLE_S = 60
BUSY_S = 35  # of each cycle; the requests that are open then take some of the rest
AUDITS_A_MINUTE = 30  # at least
NAMING_DIALECTS = [dialect for dialect in DIALECTS if dialect.path.startswith("/v1/")]


class AuditSoak(Soak):
    """Adds requests for adapters, whose prompts repeat themselves and so give drafts and pages to share."""

    async def learn_answers(self) -> None:
        await super().learn_answers()
        for i in shown(CASES_AN_ADAPTER * len(ADAPTERS), "Answers of adapters"):
            dialect = NAMING_DIALECTS[i // len(ADAPTERS) % len(NAMING_DIALECTS)]
            prompt = f"Write a story about {TOPICS[i % len(TOPICS)]}. " * 6
            fields = {"model": ADAPTERS[i % len(ADAPTERS)], "temperature": self._rng.choice([0, 0.8]), "seed": i}
            await self.learn(Case(dialect, dialect.body(prompt, self._rng.randint(8, 48), fields)))
        self._began_at = time.monotonic()

    async def play(self, role: str, case: Case) -> None:
        into_cycle_s = (time.monotonic() - self._began_at) % CYCLE_S
        if into_cycle_s < BUSY_S:
            await super().play(role, case)
        else:
            await asyncio.sleep(min(1, CYCLE_S - into_cycle_s))

    async def settle(self) -> None:
        deadline = time.monotonic() + HANG_S
        while audit_counts(self._server.http.get("/metrics").text)["backlog"] and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(1)


def report_audits(server: Server, minutes: float, report: Report) -> None:
    counts = audit_counts(server.http.get("/metrics").text)
    load = server.load()
    report.add(
        "Draft tokens, and those accepted",
        f"{load['drafted_tokens']}, {load['accepted_tokens']}",
        load["accepted_tokens"] > 0,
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
