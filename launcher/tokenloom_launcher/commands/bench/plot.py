"""A benchmark as one picture: a row for each workload, a column for each measure, and a bar for each server."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokenloom_launcher.commands.bench.results import TIMES, Figures, Race, Results, number
from tokenloom_proto.errors import TokenloomError

STYLE = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 9, "axes.titlelocation": "left"}
LEGEND = "Bars and their numbers are medians. Marks are each round's rate, or a time's 90th and 99th percentiles."


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TokenloomError(f"--plot {path} must end in .png, .svg or .pdf")


def draw(results: Results, path: Path) -> None:
    rows = len(results.workloads)
    row_inches = 0.65 + 0.3 * len(results.servers)
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type,unused-ignore]
        figure = Figure(figsize=(11, 0.4 + rows * row_inches), layout="constrained")
        grid = figure.subplots(rows, 1 + len(TIMES), squeeze=False, sharey="row", width_ratios=[1.4, 1, 1, 1])
        for row, (name, race) in zip(grid, results.workloads.items(), strict=True):
            _draw_row(list(row), name, race)
        figure.supxlabel(LEGEND, fontsize=8, color="dimgray")
        figure.savefig(path, dpi=130)


def _draw_row(row: list[Axes], name: str, race: Race) -> None:
    """Draw a workload's rates, with the servers' names beside them, and then each of its times."""
    rate_axes, *time_axes = row
    servers = race.servers.values()
    rates = [[median(one.tokens_per_s_by_round), *one.tokens_per_s_by_round] for one in servers]
    _bars(rate_axes, f"{race.counts.capitalize()} tokens a second (more is better)", rates)
    labels = [_server_label(server, figures) for server, figures in race.servers.items()]
    rate_axes.set_yticks(range(len(servers)), labels)
    rate_axes.set_ylim(len(servers) - 0.5, -0.5)
    rate_axes.set_ylabel(name, fontweight="bold")
    for axes, (key, label) in zip(time_axes, TIMES.items(), strict=True):
        percentiles = [[value for _, value in getattr(one, key) or []] for one in servers]
        _bars(axes, f"{label}, ms", percentiles)


def _server_label(server: str, figures: Figures) -> str:
    unanswered = figures.failed + figures.refused
    return f"{server}\n{unanswered} unanswered" if unanswered else server


def _bars(axes: Axes, title: str, servers: list[list[float]]) -> None:
    """A server's first value is its bar, and the others are its marks."""
    if not any(servers):
        axes.set_axis_off()
        return
    for index, values in enumerate(servers):
        if values:
            axes.barh(index, values[0], 0.7, color=f"C{index}")
            axes.plot([min(values), max(values)], [index] * 2, color="black", linewidth=0.6)
            axes.plot(values[1:], [index] * len(values[1:]), "|", color="black", markersize=6)
            axes.annotate(number(values[0]), (max(values), index), (5, 0), textcoords="offset points", va="center")
    largest = max(value for values in servers for value in values)
    axes.set(title=title, xlim=(0, 1.25 * largest or 1))  # with room for the numbers
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(axis="x", nbins=4)
    axes.tick_params(axis="y", length=0)
