"""Measure OpenAI-compatible servers. They get the same requests, in turns, and new ones in each round."""

import argparse
import importlib.util
import os
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console

from tokenloom_launcher.commands.bench.flags import add_flags, read_workloads
from tokenloom_launcher.commands.bench.measure import measure
from tokenloom_launcher.commands.bench.results import Results, show
from tokenloom_launcher.commands.remote import MAX_MESSAGE_CHARACTERS, decode
from tokenloom_proto.errors import TokenloomError
from tokenloom_text.files import describe_problem

__all__ = ["add_flags", "run"]

STDOUT = Path("-")


def run(flags: argparse.Namespace) -> None:
    if bool(flags.servers) == bool(flags.load):
        raise TokenloomError("Give either servers, such as `tokenloom bench http://127.0.0.1:3000`, or --load")
    _check_outputs(flags.json, flags.plot)
    results = _load(flags.load) if flags.load else measure(read_workloads(flags), flags)
    _report(results, flags.json, flags.plot)
    failed = sum(figures.failed for race in results.workloads.values() for figures in race.servers.values())
    if failed:
        raise TokenloomError(f"{failed} of the requests failed")


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Fail before measuring, if the figures could not be saved afterwards."""
    if plot_path:
        _check_writable(plot_path)
    if json_path and json_path != STDOUT:
        _check_writable(json_path)
    if plot_path:
        if not importlib.util.find_spec("matplotlib"):
            raise TokenloomError(
                "--plot needs matplotlib: install tokenloom's extra `plot`, or `pip install matplotlib`"
            )
        from tokenloom_launcher.commands.bench.plot import check_format

        check_format(plot_path)


def _check_writable(path: Path) -> None:
    existing = path if path.exists() else path.parent
    if path.is_dir() or not os.access(existing, os.W_OK):
        raise TokenloomError(f"Cannot write {path}")


def _load(path: Path) -> Results:
    try:
        return Results.model_validate_json(decode(path.read_bytes(), str(path)))
    except ValidationError as error:
        problem = describe_problem(error)[:MAX_MESSAGE_CHARACTERS]
        raise TokenloomError(f"{path} is not what --json writes:{problem}") from None


def _report(results: Results, json_path: Path | None, plot_path: Path | None) -> None:
    prints_json = json_path == STDOUT
    console = Console(stderr=prints_json, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a file's lines need no folding
    for name, race in results.workloads.items():
        show(name, race, console)
    if prints_json:
        print(results.model_dump_json(indent=2))
    elif json_path:
        json_path.write_text(results.model_dump_json(indent=2) + "\n", "utf-8")
    if plot_path:
        from tokenloom_launcher.commands.bench.plot import draw

        draw(results, plot_path)
