"""Runs every round of every workload against each server, behind a progress bar."""

import argparse
import random
import re
from functools import partial

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tokenloom_launcher.commands.bench.load import run_round
from tokenloom_launcher.commands.bench.results import Race, Results, Round
from tokenloom_launcher.commands.bench.workloads import RoundPlan, Workload
from tokenloom_launcher.commands.remote import Remote, client_context
from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.ports import raise_open_file_limit

WARM_UP = Workload(requests=1, prompt_tokens=(32, 32), new_tokens=(8, 8), send="text")


def measure(workloads: dict[str, Workload], flags: argparse.Namespace) -> Results:
    remotes = _connect(flags)
    seed = random.getrandbits(32) if flags.seed is None else flags.seed
    raise_open_file_limit()
    requests_per_round = sum(workload.requests for workload in workloads.values())
    benchmark = _Benchmark(remotes, flags, num_requests=requests_per_round * flags.rounds * len(remotes))
    with benchmark.progress:
        benchmark.warm_up()
        races = {name: benchmark.race(name, workload, seed) for name, workload in workloads.items()}
    servers = {name: {"url": remote.url, "model": remote.model} for name, remote in remotes.items()}
    return Results(servers=servers, rounds=flags.rounds, seed=seed, workloads=races)


def _connect(flags: argparse.Namespace) -> dict[str, Remote]:
    """Reach each server, which is given as NAME=URL, or else is called by its address."""
    remotes = {}
    for text in flags.servers:
        if re.match("[^=/]+=", text):
            name, url = text.split("=", 1)
        else:
            name = text.split("://")[-1].rstrip("/")
            url = text
        if name in remotes:
            raise TokenloomError(f"Two servers are called {name}; name them as NAME=URL")
        remotes[name] = Remote(url, flags.api_key, flags.model, client_context(flags))
    return remotes


class _Benchmark:
    """Sends the same rounds to each server, one server at a time, and counts the requests on the progress bar."""

    def __init__(self, remotes: dict[str, Remote], flags: argparse.Namespace, num_requests: int) -> None:
        self._remotes = remotes
        self._flags = flags
        console = Console(stderr=True, markup=False)
        self.progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self.progress.add_task("Warming up", total=num_requests)

    def warm_up(self) -> None:
        for remote in self._remotes.values():
            plan = WARM_UP.plan_round(random.Random(), 0, self._flags.extra)
            uvloop.run(run_round(remote, plan, self._flags.timeout, on_reply=lambda: None))

    def race(self, label: str, workload: Workload, seed: int) -> Race:
        rng = random.Random(f"{seed} {label}")
        rounds: dict[str, list[Round]] = {name: [] for name in self._remotes}
        for index in range(self._flags.rounds):
            plan = workload.plan_round(rng, index, self._flags.extra)
            for name, remote in self._remotes.items():
                description = f"{label}, round {index + 1} of {self._flags.rounds}: {name}"
                rounds[name].append(self._run(remote, plan, description))
        counts = "prompt" if workload.new_tokens == (1, 1) else "new"
        return Race.of(workload.settings() | {"extra": self._flags.extra}, counts, rounds)

    def _run(self, remote: Remote, plan: RoundPlan, description: str) -> Round:
        self.progress.update(self._task, description=description)
        on_reply = partial(self.progress.advance, self._task)
        return uvloop.run(run_round(remote, plan, self._flags.timeout, on_reply))
