"""Panels with the round on the x axis, and a line for each job."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from torchbandits.harness.reports.drawing.styles import Style
from torchbandits.harness.reports.results import Result

WIDE_RANGE = 20  # final regrets further apart than this factor get a logarithmic axis
MOST_POINTS = 1_000  # more would only make the PDF large
PACE_SPANS = 10  # long spans smooth the clock's noise
MARKER_SPACING = 0.2  # as a share of the panel's diagonal
GUIDE: Style = {"color": "black", "linestyle": ":", "linewidth": 0.8}

Lines = list[tuple[Result, Style]]


def regret(lines: Lines, axes: Axes) -> None:
    for job, style in lines:
        kept = np.unique(np.linspace(0, len(job.curves["rounds"]) - 1, MOST_POINTS).astype(int))
        rounds, mean, error = (
            job.curves[k][kept] for k in ("rounds", "regret_mean", "regret_stderr")
        )
        add_line(axes, rounds, mean, style)
        add_band(axes, rounds, mean - error, mean + error, style)
    finals = [job.regret for job, _ in lines]
    if is_wide(finals):
        axes.set(yscale="log", ylim=(min(finals) / 10, max(finals) * 1.4))
    else:
        axes.set_ylim(bottom=min(0, *(job.curves["regret_mean"].min() for job, _ in lines)))
    axes.set(xlabel="round", ylabel="regret ± standard error")


def cost(lines: Lines, axes: Axes) -> None:
    for job, style in lines:
        rounds, seconds = job.curves["sample_rounds"], job.curves["loop_seconds"]
        kept = np.unique(np.searchsorted(rounds, np.linspace(1, rounds[-1], PACE_SPANS + 1)))
        pace = 1e3 * np.diff(seconds[kept]) / np.diff(rounds[kept])
        add_line(axes, rounds[kept][1:], pace, style)
    axes.set(xlabel="round", ylabel="milliseconds a round, for all runs")
    if any((np.diff(job.curves["loop_seconds"]) > 0).any() for job, _ in lines):
        axes.set_yscale("log")


def visited(lines: Lines, axes: Axes) -> None:
    for job, style in lines:
        add_line(axes, job.curves["sample_rounds"], job.curves["agents/visited"], style)
    maps = max(job.summary["maps"] for job, _ in lines)
    axes.axhline(maps, label="number of maps", **GUIDE)
    axes.set(xlabel="round", ylabel="agents ever followed", ylim=(0, None))
    if is_wide([maps, max(job.curves["agents/visited"][-1] for job, _ in lines)]):
        axes.set(ylim=(1, 1.5 * maps), yscale="log")


def true_map(lines: Lines, axes: Axes) -> None:
    for job, style in lines:
        add_line(axes, job.curves["sample_rounds"], job.curves["q/true_map"], style)
    axes.set(xlabel="round", ylabel="mean weight of the true map", ylim=(0, None))


def add_line(axes: Axes, x: NDArray, y: NDArray, style: Style) -> None:
    """Each line's markers start a little later, so that lines that coincide all show theirs."""
    start = MARKER_SPACING * (0.2 + 0.38 * len(axes.lines)) % MARKER_SPACING
    axes.plot(x, y, markevery=(start, MARKER_SPACING) if len(x) > 2 else None, **style)


def add_band(axes: Axes, x: NDArray, low: NDArray, high: NDArray, style: Style) -> None:
    axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)


def is_wide(values: list[float]) -> bool:
    return 0 < WIDE_RANGE * min(values) < max(values)
