"""What an --audit-rate costs in throughput.

usage: python -m benchmarks.audit_cost [--rate 0.01] [--rounds 16] [--model MODEL]

A busy machine's speed drifts by more than is to be measured. So two servers with one thread each, one audited and one
not, answer the same requests at the same time on the same core, and whatever else runs slows both alike. Each round
compares the CPU time of all their processes, which at full load is the inverse of throughput. `--rate 0` shows the
method's own error.
"""

import argparse
import asyncio
import os
import random
import statistics
from collections import Counter

import psutil
import uvloop

from benchmarks.audit_counts import audit_counts
from benchmarks.traffic import Client, Report, cpu_s, encode
from tests.support.models import SMOL
from tests.support.server import Server

REQUESTS_A_ROUND = 32
PROMPT_TOKENS = 16
NEW_TOKENS = 16
MAX_COST = 0.02
STANDARD_ERRORS = 2  # on each side of the mean, for about 95%


class Side:
    """One of the two servers."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._client = Client(server.url)
        self._processes = [psutil.Process(server.process.pid), *server.children()]

    def cpu_s(self) -> float:
        return sum(map(cpu_s, self._processes))

    async def answer(self, request: bytes) -> None:
        reply = await self._client.send(request)
        assert reply.status == 200, reply.status

    async def wait_until_idle(self) -> None:
        """The audits of a round's last answers count too. Watching the CPU time costs the server nothing."""
        last = -1.0
        while (used := self.cpu_s()) - last > 0.03:
            last = used
            await asyncio.sleep(0.2)


def make_request(rng: random.Random) -> bytes:
    """One request has all of a round's prompts, so both servers take the same steps."""
    prompts = [[rng.randrange(100, 10_000) for _ in range(PROMPT_TOKENS)] for _ in range(REQUESTS_A_ROUND)]
    return encode("/v1/completions", prompt=prompts, max_tokens=NEW_TOKENS, ignore_eos=True, temperature=0.8, seed=1)


async def play_round(sides: list[Side], request: bytes) -> list[float]:
    """Give the CPU seconds that each side has spent."""
    before = [side.cpu_s() for side in sides]
    await asyncio.gather(*(side.answer(request) for side in sides))
    await asyncio.gather(*(side.wait_until_idle() for side in sides))
    return [side.cpu_s() - earlier for side, earlier in zip(sides, before, strict=True)]


def adjusted(costs: list[float], nums_audits: list[int], num_expected: float) -> list[float]:
    """Give each round's cost as if it had had the expected number of audits. Chance gives it more or fewer."""
    if len(set(nums_audits)) == 1:
        return costs
    cost_of_one = statistics.linear_regression(nums_audits, costs).slope
    return [cost + cost_of_one * (num_expected - count) for cost, count in zip(costs, nums_audits, strict=True)]


async def measure(plain: Server, audited: Server, rate: float, rounds: int, report: Report) -> None:
    sides = [Side(plain), Side(audited)]
    rng = random.Random(0)
    await play_round(sides, make_request(rng))  # to warm up
    before = audit_counts(audited.http.get("/metrics").text)
    counts: Counter[str] = Counter()
    costs = []
    nums_audits = []
    for _ in range(rounds):
        plain_s, audited_s = await play_round(sides, make_request(rng))
        costs.append((audited_s - plain_s) / plain_s)
        num_earlier = counts["matched"]
        counts = audit_counts(audited.http.get("/metrics").text) - before
        nums_audits.append(counts["matched"] - num_earlier)

    costs = adjusted(costs, nums_audits, rate * REQUESTS_A_ROUND)
    cost = statistics.mean(costs)
    margin = STANDARD_ERRORS * statistics.stdev(costs) / len(costs) ** 0.5
    report.add("Answers on each server", rounds * REQUESTS_A_ROUND)
    report.add("Audits, and checks of the weights", f"{counts['matched']}, {counts['weight_checks']}")
    others = sum(counts[outcome] for outcome in ("wrong", "undecided", "skipped", "dropped"))
    report.add("Audits with another outcome", others, not others)
    report.add("More CPU time for each answer", f"{cost:+.2%} ± {margin:.2%}", cost + margin < MAX_COST)
    if cost - margin < MAX_COST <= cost + margin:
        print(f"The margin reaches to both sides of {MAX_COST:.0%}: take more --rounds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=0.01)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--model", default=SMOL)
    options = parser.parse_args()
    report = Report()
    flags = [options.model, "--num-threads", 1, "--max-batch-total-tokens", 8192]
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # the servers inherit this
    with Server(*flags) as plain, Server(*flags, "--audit-rate", options.rate) as audited:
        uvloop.run(measure(plain, audited, options.rate, options.rounds, report))
    report.exit()


if __name__ == "__main__":
    main()
