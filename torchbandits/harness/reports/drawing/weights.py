"""Panels of one job's weights q_t."""

from collections import Counter

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from torchbandits.harness.boards.pictures import short_label
from torchbandits.harness.reports.drawing.rounds import GUIDE
from torchbandits.harness.reports.drawing.styles import line_styles
from torchbandits.harness.reports.results import Result

NAMED_BARS = 14
NAMED_CURVES = 5
MOST_BARS = 500  # the lower ones would not show
# Okabe and Ito's colours for colour-blind readers. They are not those of the policies.
MAP_COLOURS = ("#009e73", "#cc79a7", "#0072b2", "#e69f00", "#56b4e9", "#d55e00", "#000000")


def at_round(job: Result, wanted_round: int, axes: Axes) -> None:
    """A bar for each map, in the policy's colour."""
    rounds, names = job.curves["sample_rounds"], job.summary["models"]
    row = np.abs(rounds - wanted_round).argmin()
    every, whose, true_map = _weights(job)
    weights, label = every[row], f"weight at round {rounds[row]:,}, {whose}"
    colour = line_styles({"": job.policy})[""]["color"]
    if len(names) <= NAMED_BARS:
        axes.barh(range(len(names)), weights, color=colour)
        axes.set_yticks(range(len(names)), [_label(job, j) for j in range(len(names))])
        axes.set(xlabel=label.replace(", ", ",\n"), ylim=(len(names) - 0.4, -0.6))
        return
    maps = np.argsort(-weights)[:MOST_BARS]
    axes.vlines(maps, 0, weights[maps], colour, linewidth=np.clip(120 / len(names), 0.9, 6))
    if true_map is not None:
        axes.plot(true_map, weights[true_map], "k*", markersize=7, clip_on=False, label="true map")
    axes.set(xlabel="map", ylabel=label, xlim=(-0.03 * len(names), 1.03 * len(names)))
    axes.set_ylim(0, 1.08 * weights.max())


def over_rounds(job: Result, colours: dict[str, int], axes: Axes) -> None:
    """A line for each leading map. Around a mean lies the range of the separate runs."""
    rounds, names = job.curves["sample_rounds"], job.summary["models"]
    weights, whose, true_map = _weights(job)
    shown, free = _leaders(job), list(MAP_COLOURS)
    for j in sorted(shown, key=lambda j: colours[names[j]]):
        colour = MAP_COLOURS[colours[names[j]]] if colours[names[j]] < len(MAP_COLOURS) else free[0]
        free.remove(colour)
        axes.plot(rounds, weights[:, j], color=colour, label=_label(job, j))
        by_run = job.curves.get("q_by_run")
        if true_map is None and by_run is not None and by_run.shape[-1] == len(names):
            low, high = np.quantile(by_run[..., j], [0.1, 0.9], axis=0)
            axes.fill_between(rounds, low, high, color=colour, alpha=0.18, linewidth=0)
    if others := len(names) - len(shown):
        rest = (1 - weights[:, shown].sum(1)).clip(min=0)
        axes.plot(rounds, rest, label=f"the other {others:,}", **GUIDE)
    axes.set(xlabel="round", ylabel=f"weight, {whose}", ylim=(-0.02, 1.02), xscale="log")


def map_colours(jobs: list[Result]) -> dict[str, int]:
    """The place of each leading map among the colours, so that it keeps one in all panels."""
    standing = Counter[str]()
    for job in jobs:
        for place, j in enumerate(_leaders(job)):
            standing[job.summary["models"][j]] += NAMED_CURVES - place
    return {name: place for place, (name, _) in enumerate(standing.most_common())}


def _weights(job: Result) -> tuple[NDArray, str, int | None]:
    """`[samples, maps]`, whose they are, and the true map. A mean hides each run's own true map."""
    if true_maps := job.summary.get("true_model"):
        return job.curves["q_first_run"], "first run", true_maps[0]
    return job.curves["q"], "mean over runs", None


def _leaders(job: Result) -> list[int]:
    weights, _, true_map = _weights(job)
    standing = weights.mean(0) + weights[-1]
    if true_map is not None:
        standing[true_map] = np.inf
    count = NAMED_CURVES + (len(standing) == NAMED_CURVES + 1)  # a rest of one has a name too
    return np.argsort(-standing, kind="stable")[:count].tolist()


def _label(job: Result, position: int) -> str:
    name = short_label(job.summary["models"][position])
    return f"{name} (true)" if position == _weights(job)[2] else name
