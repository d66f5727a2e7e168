"""A report's figures. Each is drawn if the sweep holds what it needs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from torchbandits.harness.escape import natural_order
from torchbandits.harness.reports.captions import Captions, line_styles
from torchbandits.harness.reports.numbers import is_wide, regret_against_numbers
from torchbandits.harness.reports.results import Result, grouped
from torchbandits.harness.reports.sheets import GUIDE, Panel, Sheet, Style, draw_band
from torchbandits.harness.reports.weights import MAP_COLOURS, Weights, draw_alone, map_looks

Lines = list[tuple[Result, Style]]

MOST_SETTINGS = 6  # of one policy in a panel; a search may have tried hundreds
MOST_LINES = 10  # past these in a panel, each policy shows fewer settings
MOST_POINTS = 1_000  # more would only make the PDF large
PACE_SPANS = 10  # long spans smooth the clock's noise
MARKER_SPACING = 0.2  # as a share of the panel's diagonal
BARS_HEIGHT, OWN_LEGEND_HEIGHT = 2.8, 3.3  # inches
SET_COLOUR = "#3f90da"
HEADROOM = 100  # above the largest error; the first finite radii are far larger, and say nothing


def save_figures(
    results: list[Result], folder: Path, weights_round: int | None, names: Mapping[str, str]
) -> list[str]:
    """Write each figure as PNG and PDF, and return their names."""
    every = sheets(results, weights_round, names)
    for sheet in every:
        sheet.save(folder)
    return [sheet.name for sheet in every]


def sheets(
    results: list[Result], weights_round: int | None = None, names: Mapping[str, str] | None = None
) -> list[Sheet]:
    captions = Captions(results, names or {})
    settings = grouped(results, lambda job: (job.problem, job.policy)).values()  # the best first
    for count in range(MOST_SETTINGS, 0, -1):
        shown = [job for jobs in settings for job in jobs[:count]]
        if max(Counter(job.problem for job in shown).values()) <= MOST_LINES:
            break
    problems = grouped(shown, lambda job: captions.problems[job.problem])
    for jobs in problems.values():
        jobs.sort(key=lambda job: natural_order(captions.policies[job.label]))
    regret, *others = _by_problem(problems, captions)
    if len(shown) < len(results):
        regret.note = f"The best {f'{count} settings' if count > 1 else 'setting'} of each policy"
    numbers = regret_against_numbers(results, captions)
    every = [regret, *numbers, *others, *_by_job(problems, captions, weights_round)]
    return [sheet for sheet in every if sheet.panels]


def _by_problem(problems: dict[str, list[Result]], captions: Captions) -> Iterator[Sheet]:
    """A panel for each problem, with a line for each job that has the curve."""
    words, every = captions.policies, [job for jobs in problems.values() for job in jobs]
    styles = line_styles({words[job.label]: job.policy for job in every})
    kinds: dict[str, tuple[str, Callable[[Lines, Axes], None]]] = {
        "regret": ("regret_mean", _regret),
        "cost": ("loop_seconds", _cost),
        "visited": ("agents/visited", _visited),
        "true_map": ("q/true_map", _true_map),
    }
    for name, (curve, draw) in kinds.items():
        panels: dict[str, Panel] = {}
        for title, jobs in problems.items():
            if lines := [(job, styles[words[job.label]]) for job in jobs if curve in job.curves]:
                panels[title] = partial(draw, lines)
        yield Sheet(name, panels)


def _by_job(
    problems: dict[str, list[Result]], captions: Captions, wanted: int | None
) -> Iterator[Sheet]:
    """A panel for each job that has weights."""
    jobs = {
        "; ".join(filter(None, [captions.policies[job.label], title])): job
        for title, of_problem in problems.items()
        for job in of_problem
        if "q" in job.curves
    }
    weights = {
        title: Weights(job.curves, job.summary["models"], job.summary.get("true_model"))
        for title, job in jobs.items()
    }
    # The maps that lead in any panel get the first looks, then those that come second, and so on.
    places = [(place, q.names[j]) for q in weights.values() for place, j in enumerate(q.leaders())]
    names = (name for q in weights.values() for name in q.names)
    looks = map_looks(names, (name for _, name in sorted(places)))
    is_crowded = len(looks) > len(MAP_COLOURS)
    bars, curves = {}, {}
    for title, q in weights.items():
        colour = line_styles({"": jobs[title].policy})[""]["color"]
        bars[title] = partial(q.draw_bars, wanted, looks, colour)
        curves[title] = partial(q.draw_curves, looks, is_crowded)
    yield Sheet("weights", bars, height=BARS_HEIGHT)
    yield Sheet("q", curves, height=OWN_LEGEND_HEIGHT * is_crowded)
    yield Sheet("confidence", _confidence_panels(jobs))
    alone = {
        title: partial(draw_alone, job.summary["single_map_regret"], looks)
        for title, of_problem in problems.items()
        for job in reversed(of_problem)
        if job.summary.get("single_map_regret")
    }
    yield Sheet("maps_alone", alone, height=BARS_HEIGHT)


def _regret(lines: Lines, axes: Axes) -> None:
    for job, style in lines:
        kept = np.unique(np.linspace(0, len(job.curves["rounds"]) - 1, MOST_POINTS).astype(int))
        x, mean, error = (job.curves[k][kept] for k in ("rounds", "regret_mean", "regret_stderr"))
        _draw_line(axes, x, mean, style)
        draw_band(axes, x, mean - error, mean + error, style["color"])
    finals = [job.regret for job, _ in lines]
    if is_wide(finals):
        axes.set(yscale="log", ylim=(min(finals) / 10, max(finals) * 1.4))
    else:
        axes.set_ylim(bottom=min(0, *(job.curves["regret_mean"].min() for job, _ in lines)))
    axes.set(xlabel="round", ylabel="regret ± standard error")


def _cost(lines: Lines, axes: Axes) -> None:
    for job, style in lines:
        rounds, seconds = job.curves["sample_rounds"], job.curves["loop_seconds"]
        kept = np.unique(np.searchsorted(rounds, np.linspace(1, rounds[-1], PACE_SPANS + 1)))
        pace = 1e3 * np.diff(seconds[kept]) / np.diff(rounds[kept])
        _draw_line(axes, rounds[kept][1:], pace, style)
    axes.set(xlabel="round", ylabel="milliseconds a round, for all runs")
    if any((np.diff(job.curves["loop_seconds"]) > 0).any() for job, _ in lines):
        axes.set_yscale("log")


def _visited(lines: Lines, axes: Axes) -> None:
    for job, style in lines:
        _draw_line(axes, job.curves["sample_rounds"], job.curves["agents/visited"], style)
    maps = max(job.summary["maps"] for job, _ in lines)
    axes.axhline(maps, label="number of maps", **GUIDE)
    axes.set(xlabel="round", ylabel="agents ever followed", ylim=(0, None))
    if is_wide([maps, max(job.curves["agents/visited"][-1] for job, _ in lines)]):
        axes.set(ylim=(1, 1.5 * maps), yscale="log")


def _true_map(lines: Lines, axes: Axes) -> None:
    for job, style in lines:
        _draw_line(axes, job.curves["sample_rounds"], job.curves["q/true_map"], style)
    axes.set(xlabel="round", ylabel="mean weight of the true map", ylim=(0, None))


def _draw_line(axes: Axes, x: NDArray, y: NDArray, style: Style) -> None:
    """Each line's markers start a little later, so that lines that coincide all show theirs."""
    start = MARKER_SPACING * (0.2 + 0.38 * len(axes.lines)) % MARKER_SPACING
    axes.plot(x, y, markevery=(start, MARKER_SPACING) if len(x) > 2 else None, **style)


def _confidence_panels(jobs: dict[str, Result]) -> dict[str, Panel]:
    """By title, on one scale. Jobs whose radius is never finite are left out."""
    radii = {
        t: j.curves["lasso/radius_bound"] for t, j in jobs.items() if "lasso/error" in j.curves
    }
    radii = {title: radius for title, radius in radii.items() if np.isfinite(radius).any()}

    def draw(title: str, axes: Axes) -> None:
        errors = np.concatenate([jobs[each].curves["lasso/error"] for each in radii])
        top = max(HEADROOM * errors.max(), *(3 * radius.min() for radius in radii.values()))
        rounds, error = jobs[title].curves["sample_rounds"], jobs[title].curves["lasso/error"]
        draw_band(axes, rounds, errors.min() / 2, radii[title].clip(max=top), SET_COLOUR)
        axes.plot(rounds, radii[title], color=SET_COLOUR, label="radius of the confidence sequence")
        axes.plot(rounds, error, color="black", label="true error of the lasso")
        axes.set(xscale="log", yscale="log", ylim=(errors.min() / 2, top))
        axes.set(xlabel="round", ylabel="distance from θ*, mean of runs")

    return {title: partial(draw, title) for title in radii}
