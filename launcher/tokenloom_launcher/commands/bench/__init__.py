"""Measure OpenAI-compatible servers. They get the same requests, in turns, and new ones in each round."""

import argparse
import contextlib
import importlib.util
import itertools
import math
import os
import random
import re
import resource
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from pydantic import ValidationError
from pydantic_core import from_json
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tokenloom_launcher.commands.bench.load import run_round
from tokenloom_launcher.commands.bench.results import Race, Results, Round, show
from tokenloom_launcher.commands.bench.workloads import PRESETS, SYNTHETIC, Body, Span, Workload, read_prompts
from tokenloom_launcher.commands.remote import Remote, add_server_flags, decode
from tokenloom_proto.errors import TokenloomError
from tokenloom_text.files import describe_problem

MAX_COUNT = 10**7


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or not least <= int(text) <= MAX_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {MAX_COUNT}")
    return int(text)


def _span(text: str) -> Span:
    least, most = sorted(map(_count, (text.split("-", 1) * 2)[:2]))
    return least, most


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _object(text: str) -> Body:
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(value := from_json(text, allow_inf_nan=False), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("servers", nargs="*", metavar="[NAME=]URL", help="Ratios compare the first with the others.")
    add_server_flags(parser)
    parser.add_argument("--rounds", type=_count, default=3, metavar="N", help="Default: 3.")
    parser.add_argument("--seed", type=int, metavar="N", help="For the same requests as before. Default: random.")
    parser.add_argument("--timeout", type=_positive, default=900, metavar="S", help="For one request. Default: 900.")
    parser.add_argument("--extra", type=_object, default={}, metavar="JSON", help="More fields; null removes one.")
    group = parser.add_argument_group("workload")
    add: Callable[..., Any] = partial(group.add_argument, type=_count, metavar="N")
    add("--preset", type=str, metavar="NAMES", help=f"all, or some of {','.join(PRESETS)}.")
    add("--requests", help="In each round. Default: 4 for each client, 32 with --rate, or a round's share of a file.")
    add("--concurrency", help="Clients, each with one request open. Default: 8.")
    add("--rate", type=_positive, help="Requests a second, at Poisson times, however many are open.")
    add("--prompt-tokens", type=_span, metavar="N[-M]", help="Beside any shared prefix. Default: 128.")
    add("--new-tokens", type=_span, metavar="N[-M]", help="Default: 128.")
    add("--shared-prefix", type=partial(_count, least=0), help="Tokens that prompts begin with in common.")
    add("--prefixes", help="How many different ones there are. Default: 1.")
    add("--send", type=str, metavar=None, choices=["ids", "text", "chat"], help="A prompt's form. Default: ids.")
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines, each with `prompt` or `messages`.")
    add = partial(parser.add_argument_group("output").add_argument, type=Path, metavar="FILE")
    add("--json", help="Save the figures; - prints them.")
    add("--plot", help="Draw them, as .png, .svg or .pdf. Needs tokenloom[plot].")
    add("--load", help="Show or draw figures that --json saved, and measure nothing.")


def run(flags: argparse.Namespace) -> None:
    if bool(flags.servers) == bool(flags.load):
        raise TokenloomError("Give either servers, such as `tokenloom bench http://127.0.0.1:3000`, or --load")
    prints_json = flags.json == Path("-")
    for path in filter(None, [flags.plot, None if prints_json else flags.json]):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise TokenloomError(f"Cannot write {path}")
    if flags.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise TokenloomError(
                "--plot needs matplotlib: install tokenloom's extra `plot`, or `pip install matplotlib`"
            )
        from tokenloom_launcher.commands.bench import plot

        plot.check_format(flags.plot)

    results = _load(flags.load) if flags.load else _measure(_workloads(flags), flags)
    console = Console(stderr=prints_json, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a file's lines need no folding
    for name, race in results.workloads.items():
        show(name, race, console)
    if prints_json:
        print(results.model_dump_json(indent=2))
    elif flags.json:
        flags.json.write_text(results.model_dump_json(indent=2) + "\n", "utf-8")
    if flags.plot:
        plot.draw(results, flags.plot)
    if failed := sum(one.failed for race in results.workloads.values() for one in race.servers.values()):
        raise TokenloomError(f"{failed} of the requests failed")


def _load(path: Path) -> Results:
    try:
        return Results.model_validate_json(decode(path.read_bytes(), str(path)))
    except ValidationError as error:
        raise TokenloomError(f"{path} is not what --json writes:{describe_problem(error)[:300]}") from None


def _workloads(flags: argparse.Namespace) -> dict[str, Workload]:
    given = {one.name: value for one in fields(Workload) if (value := getattr(flags, one.name, None)) is not None}
    clashes = {"preset": {*given, "prompts"} - {"send"}, "rate": {"concurrency"}, "prompts": set(SYNTHETIC)}
    for name, others in clashes.items():
        for other in sorted(others):
            if getattr(flags, name) is not None and getattr(flags, other) is not None:
                raise TokenloomError(f"--{name} cannot be used with --{other.replace('_', '-')}")
    if flags.prefixes and not flags.shared_prefix:
        raise TokenloomError("--prefixes needs --shared-prefix")
    if flags.preset is not None:
        names = list(PRESETS) if flags.preset == "all" else [name.strip() for name in flags.preset.split(",")]
        if unknown := set(names) - set(PRESETS):
            raise TokenloomError(f"--preset has {min(unknown)!r}; there are all, {', '.join(PRESETS)}")
        return {name: replace(PRESETS[name], **given) for name in names}
    if not flags.prompts:
        return {"synthetic": replace(Workload(4 * (flags.concurrency or Workload.concurrency)), **given)}
    lines = read_prompts(flags.prompts)
    workload = replace(Workload(max(1, len(lines) // flags.rounds), lines=lines), **given)
    if workload.requests * flags.rounds > len(lines):
        print(f"The file's {len(lines)} prompts will repeat, which a prefix cache makes cheap", file=sys.stderr)
    return {flags.prompts.name: workload}


def _connect(flags: argparse.Namespace) -> dict[str, Remote]:
    remotes = {}
    for text in flags.servers:
        name, url = text.split("=", 1) if re.match("[^=/]+=", text) else (text.split("://")[-1].rstrip("/"), text)
        if name in remotes:
            raise TokenloomError(f"Two servers are called {name}; name them as NAME=URL")
        remotes[name] = Remote(url, flags.api_key, flags.model)
    return remotes


def _measure(workloads: dict[str, Workload], flags: argparse.Namespace) -> Results:
    remotes, seed = _connect(flags), random.getrandbits(32) if flags.seed is None else flags.seed
    with contextlib.suppress(ValueError):  # each open request takes a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    console, races = Console(stderr=True, markup=False), {}
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)
    task = bar.add_task("Warming up", total=sum(w.requests for w in workloads.values()) * flags.rounds * len(remotes))
    with bar:

        def send(remote: Remote, bodies: list[Body], starts: list[float], limit: int, step: int = 1) -> Round:
            bodies = [{"temperature": 0} | body | flags.extra for body in bodies]
            return uvloop.run(run_round(remote, bodies, starts, limit, flags.timeout, partial(bar.advance, task, step)))

        warm_up = Workload(1, prompt_tokens=(32, 32), new_tokens=(8, 8), send="text")
        for remote in remotes.values():
            send(remote, warm_up.bodies(random.Random(), 0), [0], 1, step=0)
        for label, workload in workloads.items():
            rng, rounds = random.Random(f"{seed} {label}"), {name: list[Round]() for name in remotes}
            for index in range(flags.rounds):
                bodies = workload.bodies(rng, index)
                gaps = [rng.expovariate(workload.rate) if workload.rate else 0 for _ in bodies[1:]]
                starts, limit = [0, *itertools.accumulate(gaps)], len(bodies) if workload.rate else workload.concurrency
                for name, remote in remotes.items():
                    bar.update(task, description=f"{label}, round {index + 1} of {flags.rounds}: {name}")
                    rounds[name].append(send(remote, bodies, starts, limit))
            counts = "prompt" if workload.new_tokens == (1, 1) else "new"
            races[label] = Race.of(workload.settings() | {"extra": flags.extra}, counts, rounds)
    servers = {name: {"url": remote.url, "model": remote.model} for name, remote in remotes.items()}
    return Results(servers=servers, rounds=flags.rounds, seed=seed, workloads=races)
