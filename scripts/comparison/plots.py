"""Draws latency and bandwidth against size."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .table import Group, size_name

LABELS = {"latency": "One-way message latency (µs), lower is better", "bandwidth": "RMA write (GB/s), higher is better"}
STYLES = {"fabricci": "C0o-", "UCX": "C1s-", "fabricci libcci": "C2^", "other libcci": "C3v", "fi_pingpong": "C4D"}
FLOOR_STYLE = "kx"


def draw(groups: Sequence[Group], folder: Path) -> None:
    """Writes latency.svg and bandwidth.svg, each if it has a point, with a panel for each transport."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fabricci"})
    for plot, label in LABELS.items():
        panels: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for group in (group for group in groups if group.plot == plot):
            for series in (series for series in group.series() if not series.failure):
                panels[group.transport][series.name][group.size] = statistics.median(group.figures(series))
        if not panels:
            continue
        figure = Figure(figsize=(5 * len(panels), 3.8), layout="constrained")
        figure.suptitle(label)
        for axes, (transport, lines) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            for name, points in lines.items():
                axes.plot(*zip(*sorted(points.items()), strict=True), STYLES.get(name, FLOOR_STYLE), label=name)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_name(size)))
            if (transport, plot) == ("sm", "latency"):
                axes.set_yscale("log")
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
                axes.yaxis.set_minor_formatter(NullFormatter())
            else:
                axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
            axes.set(title=transport, xlabel="Size")
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
        figure.savefig(folder / f"{plot}.svg", metadata={"Date": None})
