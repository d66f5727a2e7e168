"""A report's figures. Each is drawn if the sweep holds what it needs."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchbandits.files import replacing
from torchbandits.harness.boards.pictures import short_label
from torchbandits.harness.escape import for_figure
from torchbandits.harness.reports.results import Problems, Result

MOST_PANELS = 24
PANELS_ACROSS = 3
NAMED_BARS = 30
WIDE_RANGE = 30  # final regrets further apart than this factor get a logarithmic axis

Styles = dict[str, dict[str, Any]]
Panel = Callable[[Axes], None]


def save_figures(problems: Problems, folder: Path, weights_round: int) -> list[str]:
    """Write the PNG files, and return their names."""
    styles = _styles(problems)
    visiting = _having("agents/visited", problems)
    panels: dict[str, dict[str, Panel]] = {
        "regret.png": {name: partial(_regret, jobs, styles) for name, jobs in problems.items()},
        "cost.png": {name: partial(_cost, jobs, styles) for name, jobs in problems.items()},
        "scaling.png": _scaling_panels(problems, styles),
        "weights.png": {
            f"{policy} {name}": partial(_weights, result, weights_round)
            for name, jobs in _having("q", problems).items()
            for policy, result in jobs.items()
        },
        "visited.png": {name: partial(_visited, jobs, styles) for name, jobs in visiting.items()},
    }
    for name in filter(panels.get, panels):
        with replacing(folder / name) as scratch:
            _figure(panels[name]).savefig(scratch, dpi=120)
    return list(filter(panels.get, panels))


def _figure(panels: dict[str, Panel]) -> Figure:
    count = min(len(panels), MOST_PANELS)
    across = 2 if count == 4 else min(count, PANELS_ACROSS)
    down = math.ceil(count / across)
    figure = Figure(figsize=(5.6 * across, 4 * down), layout="constrained")
    for place, (title, draw) in zip(range(1, count + 1), panels.items(), strict=False):
        axes = figure.add_subplot(down, across, place)
        axes.set_title(textwrap.fill(for_figure(title), 55), fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize="small")
    if count < len(panels):
        figure.suptitle(f"The first {count} of {len(panels)} panels")
    return figure


def _styles(problems: Problems) -> Styles:
    """A policy looks the same in every panel."""
    policies = sorted({policy for jobs in problems.values() for policy in jobs})
    dashes = ("-", "--", "-.", ":")
    return {
        policy: {"color": colormaps["tab10"](n % 10), "linestyle": dashes[n // 10 % 4]}
        | {"label": for_figure(policy)}
        for n, policy in enumerate(policies)
    }


def _having(curve: str, problems: Problems) -> Problems:
    kept = {
        name: {policy: result for policy, result in jobs.items() if curve in result.curves}
        for name, jobs in problems.items()
    }
    return {name: jobs for name, jobs in kept.items() if jobs}


def _regret(jobs: dict[str, Result], styles: Styles, axes: Axes) -> None:
    for policy, result in jobs.items():
        rounds, mean, error = (result.curves[k] for k in ("rounds", "regret_mean", "regret_stderr"))
        (line,) = axes.plot(rounds, mean, **styles[policy])
        axes.fill_between(rounds, mean - error, mean + error, color=line.get_color(), alpha=0.2)
    finals = [result.summary["regret_mean"] for result in jobs.values()]
    if 0 < WIDE_RANGE * min(finals) < max(finals):
        axes.set_yscale("log")
    axes.set(xlabel="round", ylabel="cumulative regret, ± standard error")


def _cost(jobs: dict[str, Result], styles: Styles, axes: Axes) -> None:
    for policy, result in jobs.items():
        rounds, seconds = result.curves["sample_rounds"], result.curves["loop_seconds"]
        kept = np.unique(np.linspace(0, len(rounds) - 1, 20).astype(int))  # smooths the noise
        pace = 1e3 * np.diff(seconds[kept]) / np.diff(rounds[kept])
        axes.plot(rounds[kept][1:], pace, **styles[policy])
    axes.set(xlabel="round", ylabel="milliseconds a round, for all runs")
    if any(len(result.curves["sample_rounds"]) > 1 for result in jobs.values()):
        axes.set_yscale("log")


def _visited(jobs: dict[str, Result], styles: Styles, axes: Axes) -> None:
    for policy, result in jobs.items():
        axes.plot(result.curves["sample_rounds"], result.curves["agents/visited"], **styles[policy])
    agents = max(result.summary["maps"] for result in jobs.values())
    axes.axhline(agents, color="gray", linestyle=":", label=f"all {agents:,} agents")
    axes.set(xlabel="round", ylabel="agents visited, mean over runs", ylim=(0, 1.05 * agents))


def _weights(result: Result, wanted_round: int, axes: Axes) -> None:
    """A bar for each map: the mean over runs, or the first run if each has its own true map."""
    rounds, true_model = result.curves["sample_rounds"], result.summary.get("true_model")
    row = np.abs(rounds - wanted_round).argmin()
    weights = result.curves["q_first_run" if true_model else "q"][row]
    maps = np.arange(len(weights))
    axes.vlines(maps, 0, weights, linewidth=np.clip(200 / len(maps), 1.5, 12))
    if true_model:
        axes.plot(true_model[0], weights[true_model[0]], "r*", markersize=12, label="true map")
    if len(maps) <= NAMED_BARS:
        labels = map(short_label, result.summary["models"])
        axes.set_xticks(maps, labels, rotation=60, ha="right", fontsize="small")
    whose = "first run" if true_model else "mean over runs"
    axes.set(xlabel="map", ylabel=f"weight at round {rounds[row]:,}, {whose}", ylim=(0, None))


def _scaling_panels(problems: Problems, styles: Styles) -> dict[str, Panel]:
    """Regret against the number of maps, if each problem has a different number of them."""
    sizes = {result.summary["maps"] for jobs in problems.values() for result in jobs.values()}
    return {"": partial(_scaling, problems, styles)} if 1 < len(sizes) == len(problems) else {}


def _scaling(problems: Problems, styles: Styles, axes: Axes) -> None:
    points = defaultdict(list)
    for jobs in problems.values():
        for policy, result in jobs.items():
            points[policy].append(
                [result.summary[k] for k in ("maps", "regret_mean", "regret_stderr")]
            )
    for policy, rows in points.items():
        axes.errorbar(*np.transpose(rows), marker="o", capsize=3, **styles[policy])
    maps, regret, _ = np.transpose(points.get("alexp") or max(points.values(), key=len))
    if maps[0] > 1:
        guide = regret[0] * np.log(maps) / np.log(maps[0])
        axes.plot(maps, guide, color="gray", linestyle=":", label="in proportion to log M")
    axes.set(xlabel="maps, M", ylabel="final regret, ± standard error", xscale="log")
