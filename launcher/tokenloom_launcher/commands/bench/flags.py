"""The flags of `tokenloom bench`, and the workloads that they describe."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from tokenloom_launcher.commands.bench.workloads import PRESETS, SYNTHETIC, Body, LengthRange, Workload, read_prompts
from tokenloom_launcher.commands.remote import add_server_flags
from tokenloom_proto.errors import TokenloomError

MAX_COUNT = 10**7
REQUESTS_PER_CLIENT = 4  # in a round, by default


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("servers", nargs="*", metavar="[NAME=]URL", help="Ratios compare the first with the others.")
    add_server_flags(parser)
    parser.add_argument("--rounds", type=_count, default=3, metavar="N", help="Default: 3.")
    parser.add_argument("--seed", type=int, metavar="N", help="For the same requests as before. Default: random.")
    parser.add_argument("--timeout", type=_positive, default=900, metavar="S", help="For one request. Default: 900.")
    parser.add_argument("--extra", type=_object, default={}, metavar="JSON", help="More fields; null removes one.")
    _add_workload_flags(parser)
    _add_output_flags(parser)


def _add_workload_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("workload")
    add: Callable[..., Any] = partial(group.add_argument, type=_count, metavar="N")
    add("--preset", type=str, metavar="NAMES", help=f"all, or some of {','.join(PRESETS)}.")
    add("--requests", help="In each round. Default: 4 for each client, 32 with --rate, or a round's share of a file.")
    add("--concurrency", help="Clients, each with one request open. Default: 8.")
    add("--rate", type=_positive, help="Requests a second, at Poisson times, however many are open.")
    add("--prompt-tokens", type=_length_range, metavar="N[-M]", help="Beside any shared prefix. Default: 128.")
    add("--new-tokens", type=_length_range, metavar="N[-M]", help="Default: 128.")
    add("--shared-prefix", type=partial(_count, least=0), help="Tokens that prompts begin with in common.")
    add("--prefixes", help="How many different ones there are. Default: 1.")
    add("--send", type=str, metavar=None, choices=["ids", "text", "chat"], help="A prompt's form. Default: ids.")
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines, each with `prompt` or `messages`.")


def _add_output_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    add = partial(group.add_argument, type=Path, metavar="FILE")
    add("--json", help="Save the figures; - prints them.")
    add("--plot", help="Draw them, as .png, .svg or .pdf. Needs tokenloom[plot].")
    add("--load", help="Show or draw figures that --json saved, and measure nothing.")


def read_workloads(flags: argparse.Namespace) -> dict[str, Workload]:
    """Give the workloads to measure, by name. A flag with the name of a `Workload` field sets that field."""
    values = {field.name: getattr(flags, field.name, None) for field in fields(Workload)}
    given = {name: value for name, value in values.items() if value is not None}
    _check_combination(flags, set(given))
    if flags.preset is not None:
        return {name: replace(PRESETS[name], **given) for name in _preset_names(flags.preset)}
    if not flags.prompts:
        clients = flags.concurrency or Workload.concurrency
        return {"synthetic": replace(Workload(requests=REQUESTS_PER_CLIENT * clients), **given)}
    lines = read_prompts(flags.prompts)
    lines_per_round = max(1, len(lines) // flags.rounds)
    workload = replace(Workload(requests=lines_per_round, lines=lines), **given)
    if workload.requests * flags.rounds > len(lines):
        print(f"The file's {len(lines)} prompts will repeat, which a prefix cache makes cheap", file=sys.stderr)
    return {flags.prompts.name: workload}


def _check_combination(flags: argparse.Namespace, workload_fields: set[str]) -> None:
    clashes = {"preset": {*workload_fields, "prompts"} - {"send"}, "rate": {"concurrency"}, "prompts": set(SYNTHETIC)}
    for name, others in clashes.items():
        for other in sorted(others):
            if getattr(flags, name) is not None and getattr(flags, other) is not None:
                raise TokenloomError(f"--{name} cannot be used with --{other.replace('_', '-')}")
    if flags.prefixes and not flags.shared_prefix:
        raise TokenloomError("--prefixes needs --shared-prefix")


def _preset_names(text: str) -> list[str]:
    if text == "all":
        return list(PRESETS)
    names = [name.strip() for name in text.split(",")]
    unknown = set(names) - set(PRESETS)
    if unknown:
        raise TokenloomError(f"--preset has {min(unknown)!r}; there are all, {', '.join(PRESETS)}")
    return names


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or not least <= int(text) <= MAX_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {MAX_COUNT}")
    return int(text)


def _length_range(text: str) -> LengthRange:
    """Read `64` or `64-192`."""
    ends = [_count(end) for end in text.split("-", 1)]
    return min(ends), max(ends)


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _object(text: str) -> Body:
    with contextlib.suppress(ValueError, TypeError):
        value = from_json(text, allow_inf_nan=False)
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
