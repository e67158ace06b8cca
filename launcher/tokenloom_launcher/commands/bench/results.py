"""The figures of a benchmark, which are also its JSON, and their tables."""

from collections import Counter
from itertools import pairwise
from statistics import median, quantiles
from typing import Self

from pydantic import BaseModel, Field
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tokenloom_launcher.commands.bench.load import Measurement
from tokenloom_launcher.commands.remote import printable

Round = tuple[float, list[Measurement]]  # the seconds that it took, and its requests
MAX_ERRORS_SHOWN = 5
RATES = {"requests_per_s": "Requests", "prompt_tokens_per_s": "Prompt tokens", "new_tokens_per_s": "New tokens"}
TIMES = {"first_token_ms": "First token", "between_tokens_ms": "Between tokens", "latency_ms": "Latency"}


class Percentiles(BaseModel):
    """Three percentiles of a time, in milliseconds."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> Self | None:
        if not seconds:
            return None
        if len(seconds) == 1:  # `quantiles` needs two
            seconds = [seconds[0], seconds[0]]
        cuts = quantiles(seconds, n=100, method="inclusive")
        return cls(p50=cuts[49] * 1000, p90=cuts[89] * 1000, p99=cuts[98] * 1000)


class Figures(BaseModel):
    """The figures of one server on one workload. Only finished requests add to rates and times."""

    finished: int
    refused: int  # with 429
    failed: int
    errors: dict[str, int]
    short: int
    without_usage: int
    requests_per_s: float
    prompt_tokens_per_s: float
    new_tokens_per_s: float
    tokens_per_s_by_round: list[float] = Field(min_length=1)  # of the kind that the workload counts
    first_token_ms: Percentiles | None
    between_tokens_ms: Percentiles | None
    latency_ms: Percentiles | None
    ratio: float | None = None  # the first server's rate over this one's

    @classmethod
    def of(cls, rounds: list[Round], counts: str) -> Self:
        every = [outcome for _, outcomes in rounds for outcome in outcomes]
        good = [one for one in every if not one.error]
        refused = sum(one.status == 429 for one in every)
        rates = {
            kind: [sum(getattr(one, f"{kind}_tokens") for one in outcomes) / seconds for seconds, outcomes in rounds]
            for kind in ("prompt", "new")
        }
        return cls(
            finished=len(good),
            refused=refused,
            failed=len(every) - len(good) - refused,
            errors=dict(Counter(one.error for one in every if one.error).most_common()),
            short=sum(one.is_short for one in good),
            without_usage=sum(not one.has_usage for one in good),
            requests_per_s=median(sum(not one.error for one in outcomes) / seconds for seconds, outcomes in rounds),
            prompt_tokens_per_s=median(rates["prompt"]),
            new_tokens_per_s=median(rates["new"]),
            tokens_per_s_by_round=rates[counts],
            first_token_ms=Percentiles.of([one.token_times[0] for one in good]),
            between_tokens_ms=Percentiles.of([b - a for one in good for a, b in pairwise(one.token_times)]),
            latency_ms=Percentiles.of([one.latency for one in good]),
        )


class Race(BaseModel):
    """The figures of every server on one workload."""

    settings: dict[str, object]
    counts: str  # "new" tokens, or "prompt" tokens if replies have only one
    servers: dict[str, Figures] = Field(min_length=1)

    @classmethod
    def of(cls, settings: dict[str, object], counts: str, rounds: dict[str, list[Round]]) -> Self:
        servers = {name: Figures.of(own, counts) for name, own in rounds.items()}
        first, *others = servers.values()
        for other in others:  # within each round, since a machine's speed drifts
            ratios = [a / b for a, b in zip(first.tokens_per_s_by_round, other.tokens_per_s_by_round, strict=True) if b]
            other.ratio = median(ratios) if ratios else None
        return cls(settings=settings, counts=counts, servers=servers)


class Results(BaseModel):
    servers: dict[str, dict[str, str]]  # the URL and the model of each
    rounds: int
    seed: int
    workloads: dict[str, Race] = Field(min_length=1)


def number(value: float) -> str:
    """Write a figure with about three significant digits."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def show(name: str, race: Race, console: Console) -> None:
    """Print a workload's table, with a column for each server, and then what went wrong."""
    servers = race.servers.values()
    columns = [Column(printable(server), justify="right", overflow="fold") for server in race.servers]
    table = Table(printable(name), *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_row("Finished / 429 / failed", *(f"{one.finished} / {one.refused} / {one.failed}" for one in servers))
    for key, label in RATES.items():
        table.add_row(f"{label} a second", *(number(getattr(one, key)) for one in servers))
    if len(servers) > 1:
        table.add_row("First's rate over this", *(f"{one.ratio:.2f}" if one.ratio else "" for one in servers))
    table.add_row("Milliseconds", *["p50 / p90 / p99"] * len(servers), style="dim")
    for key, label in TIMES.items():
        cells = [" / ".join(number(value) for _, value in getattr(one, key) or []) or "-" for one in servers]
        table.add_row(f"  {label}", *cells)
    console.line()
    console.print(table)
    for server, figures in race.servers.items():
        for note, count in _notes(figures):
            console.print(printable(f"  {server}, {count} of the requests: {note}"), soft_wrap=True)


def _notes(figures: Figures) -> list[tuple[str, int]]:
    """List what went wrong, and with how many requests."""
    notes = [
        *list(figures.errors.items())[:MAX_ERRORS_SHOWN],
        ("Shorter than asked: the server does not honour ignore_eos, or its context is full", figures.short),
        ("No usage was reported, so events were counted as new tokens", figures.without_usage),
    ]
    return [(note, count) for note, count in notes if count]
