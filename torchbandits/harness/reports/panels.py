"""The panels of a report's figures that follow jobs through their rounds."""

from collections import Counter
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from torchbandits.harness.pictures import (
    GUIDE,
    Style,
    draw_leaders,
    leading_maps,
    map_label,
    map_styles,
    short_label,
    whose_weights,
)
from torchbandits.harness.reports.results import Result
from torchbandits.harness.reports.sheets import Panel, line_styles

WIDE_RANGE = 20  # final regrets further apart than this factor get a logarithmic axis
MOST_POINTS = 1_000  # more would only make the PDF large
PACE_SPANS = 10  # long spans smooth the clock's noise
MARKER_SPACING = 0.2  # as a share of the panel's diagonal

Lines = list[tuple[Result, Style]]

NAMED_BARS = 14
MOST_BARS = 500  # the lower ones would not show
REST_COLOUR = "0.7"
BANDED_WEIGHT = 0.2  # bands around lighter maps would only cover the lines

SET_COLOUR = "#3f90da"
HEADROOM = 100  # above the largest error; the first finite radii are far larger, and say nothing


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


def weights_at(job: Result, wanted: int | None, looks: dict[str, Style], axes: Axes) -> None:
    """A bar for each map, at the sampled round that is nearest to `wanted`, or at the last."""
    rounds, names = job.curves["sample_rounds"], job.summary["models"]
    row = -1 if wanted is None else np.abs(rounds - wanted).argmin()
    every, true_map = _weights(job)
    weights, label = every[row], f"weight at round {rounds[row]:,}, {whose_weights(true_map)}"
    if true_map is not None and len(names) > NAMED_BARS:  # their names are lists of polynomials
        maps, colour = np.argsort(-weights)[:MOST_BARS], line_styles({"": job.policy})[""]["color"]
        axes.vlines(maps, 0, weights[maps], colour, linewidth=np.clip(120 / len(names), 0.9, 6))
        axes.plot(true_map, weights[true_map], "k*", markersize=7, clip_on=False, label="true map")
        axes.set(xlabel="map", ylabel=label, xlim=(-0.03 * len(names), 1.03 * len(names)))
        axes.set_ylim(0, 1.08 * weights.max())
        return
    shown = sorted(leading_maps(weights[None], true_map, NAMED_BARS - 1))
    bars = [(map_label(names, j, true_map), weights[j], looks.get(names[j])) for j in shown]
    if others := len(names) - len(shown):
        bars.append((f"the other {others:,}", max(0, 1 - weights[shown].sum()), None))
    _bars(axes, bars, label.replace(", ", ",\n"), "{:.2f}")
    axes.set_xlim(0, 1.2)
    axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])


def maps_alone(job: Result, looks: dict[str, Style], axes: Axes) -> None:
    """The regret of one agent on each map alone, for the maps that did best."""
    alone = job.summary["single_map_regret"]
    best = sorted(alone, key=alone.get)[:NAMED_BARS]
    bars = [(short_label(name), alone[name], looks.get(name)) for name in alone if name in best]
    which = f"the best {len(best)} of {len(alone):,} maps" if len(best) < len(alone) else "each map"
    _bars(axes, bars, f"final regret of {which} alone", "{:.4g}")
    axes.margins(x=0.15)


def weights_over_rounds(job: Result, looks: dict[str, Style], axes: Axes) -> None:
    """A line for each leading map. Around a heavy one lies the middle 80% of the separate runs."""
    rounds, names = job.curves["sample_rounds"], job.summary["models"]
    weights, true_map = _weights(job)
    shown = sorted(leading_maps(weights, true_map))
    styles = {j: looks[names[j]] | {"label": map_label(names, j, true_map)} for j in shown}
    draw_leaders(axes, rounds, weights, styles, whose_weights(true_map))
    by_run = job.curves.get("q_by_run")
    if true_map is None and by_run is not None and by_run.shape[-1] == len(names):
        for j in (j for j in shown if weights[-1, j] >= BANDED_WEIGHT):
            low, high = np.quantile(by_run[..., j], [0.1, 0.9], axis=0)
            add_band(axes, rounds, low, high, styles[j])
    axes.set_xscale("log")


def map_looks(jobs: list[Result]) -> dict[str, Style]:
    """One for each map that has a line, in all panels. The most prominent get the first."""
    standing = Counter[str]()
    for job in jobs:
        for place, j in enumerate(leading_maps(*_weights(job))):
            standing[job.summary["models"][j]] += 1 + NAMED_BARS - place
    names = (name for job in jobs for name in job.summary["models"])
    return map_styles(names, [name for name, _ in standing.most_common()])


def _bars(axes: Axes, bars: list[tuple[str, float, Style | None]], label: str, form: str) -> None:
    """A map with no line, or with a dashed one, has no colour of its own."""
    names, values, looks = zip(*bars, strict=True)
    colours = [s["color"] if s and s["linestyle"] == "-" else REST_COLOUR for s in looks]
    axes.bar_label(axes.barh(range(len(bars)), values, color=colours), fmt=form, padding=2)
    axes.set_yticks(range(len(bars)), names)
    axes.set(xlabel=label, ylim=(len(bars) - 0.4, -0.6))


def _weights(job: Result) -> tuple[NDArray, int | None]:
    """`[samples, maps]`, and the true map. Where there is one, they are the first run's."""
    if true_maps := job.summary.get("true_model"):
        return job.curves["q_first_run"], true_maps[0]
    return job.curves["q"], None


def confidence_panels(jobs: dict[str, Result]) -> dict[str, Panel]:
    """By title, on one scale. Jobs whose radius is never finite are left out."""
    shown = {title: job for title, job in jobs.items() if np.isfinite(_radius(job)).any()}
    if not shown:
        return {}
    errors = np.concatenate([job.curves["lasso/error"] for job in shown.values()])
    top = max(HEADROOM * errors.max(), *(3 * _radius(job).min() for job in shown.values()))
    return {title: partial(_confidence, job, errors.min() / 2, top) for title, job in shown.items()}


def _confidence(job: Result, bottom: float, top: float, axes: Axes) -> None:
    rounds, radius = job.curves["sample_rounds"], _radius(job)
    edge = np.nan_to_num(radius, posinf=top)
    axes.fill_between(rounds, bottom, edge, color=SET_COLOUR, alpha=0.18, linewidth=0)
    axes.plot(rounds, radius, color=SET_COLOUR, label="radius of the confidence sequence")
    axes.plot(rounds, job.curves["lasso/error"], color="black", label="true error of the lasso")
    axes.set(xscale="log", yscale="log", ylim=(bottom, top))
    axes.set(xlabel="round", ylabel="distance from θ*, mean of runs")


def _radius(job: Result) -> NDArray:
    """Infinite while any run's is, since the mean of the others would flatter it."""
    if "lasso/error" not in job.curves:
        return np.array([np.inf])
    infinite = job.curves.get("lasso/radius_bound_share_infinite", 0)
    return np.where(infinite > 0, np.inf, job.curves["lasso/radius_bound"])
