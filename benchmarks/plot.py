"""The coordinator's cost against the number of ranks."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from .results import Figure
from .scale import BARRIER, ECHO, Costs

_LINES = {
    "join on SQLite": ("#0072b2", "o", "-"),
    "join on etcd": ("#d55e00", "s", "-"),
    "reconnect on SQLite": ("#0072b2", "o", "--"),
    "reconnect on etcd": ("#d55e00", "s", "--"),
    ECHO: ("#444444", "^", ":"),
    BARRIER: ("#009e73", "v", ":"),
}
_PANELS = {
    "cpu": "Server CPU (s)",
    "per rank": "Server CPU a rank (µs)",
    "peak": "Peak memory (MiB)",
}


def draw(costs: Costs, path: Path) -> None:
    canvas = Canvas(figsize=(11, 4), layout="constrained")
    all_sizes = sorted(costs[ECHO])
    for axes, (part, title) in zip(canvas.subplots(1, 3), _PANELS.items(), strict=True):
        for name, (colour, marker, style) in _LINES.items():
            # The store's process is mostly torch itself.
            if name not in costs or (name, part) == (BARRIER, "peak"):
                continue
            sizes = sorted(costs[name])
            figures = [_figure(costs, name, size, part) for size in sizes]
            axes.errorbar(
                sizes,
                [figure.median for figure in figures],
                [
                    [f.median - f.spread[0] for f in figures],
                    [f.spread[1] - f.median for f in figures],
                ],
                label=name,
                color=colour,
                marker=marker,
                markersize=4,
                linestyle=style,
                capsize=2,
            )
        axes.set(title=title, xlabel="simulated ranks", xscale="log")
        axes.set_xticks(all_sizes, [f"{size:,}" for size in all_sizes])
        axes.xaxis.set_minor_locator(NullLocator())
        if part == "per rank":
            axes.set_ylim(bottom=0)
        else:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.grid(alpha=0.3)
    handles, labels = canvas.axes[0].get_legend_handles_labels()
    canvas.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    canvas.savefig(path, dpi=110)


def _figure(costs: Costs, name: str, size: int, part: str) -> Figure:
    if part == "per rank":
        return Figure([cost.cpu / size * 1e6 for cost in costs[name][size]], "µs")
    return Figure([getattr(cost, part) for cost in costs[name][size]], "")
