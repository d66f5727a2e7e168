"""Final regret against a number: each swept one, and those that follow from a swept problem."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from torchbandits.harness.escape import for_folder
from torchbandits.harness.pictures import GUIDE, Style
from torchbandits.harness.reports.panels import is_wide
from torchbandits.harness.reports.results import Captions, Result, is_of_problem, natural_order
from torchbandits.harness.reports.sheets import Panel, Sheet, line_styles, ticks_at

UNORDERED = ("runs", "threads", "env", "env.path")  # regret against these says nothing
MOST_TICKS = 12
LEVEL: Style = {"linewidth": 0.7}  # thin, and without a band, which would cover the other lines


@dataclass(frozen=True)
class Number:
    """`of` gives a job's value, or None if it has none."""

    file: str
    label: str
    of: Callable[[Result], float | None]


MAPS = Number("scaling", "number of maps, M", lambda job: job.summary["maps"])
KAPPA = Number(
    "regret_by_kappa", "κ, of the median run", lambda job: job.summary.get("facts", {}).get("kappa")
)

Lines = dict[str, list[Result]]  # by label
Panels = dict[str, Lines]  # by title


def regret_against_numbers(captions: Captions) -> Iterator[Sheet]:
    keys = [key for key in captions.swept if key not in UNORDERED]
    of_problem = list(filter(is_of_problem, keys))
    for number in (MAPS, KAPPA):
        choices = (
            _panels(captions, causes) for causes in (*([key] for key in of_problem), of_problem)
        )
        if panels := next((each for each in choices if _is_function_of(number, each)), None):
            yield _sheet(number, panels)
    numeric = [key for key in keys if len(_values(partial(_typed, key), captions.results)) > 1]
    for key in numeric:
        name = captions.key(key)
        number = Number(f"regret_by_{for_folder(key)}", name, partial(_typed, key))
        panels = _panels(captions, [key])
        # A search changes all its numbers at once, so its jobs are points, and form no lines.
        joined = any(len(jobs) > 1 for lines in panels.values() for jobs in lines.values())
        yield _sheet(number, panels if joined else _panels(captions, numeric), joined)


def _typed(key: str, job: Result) -> float | None:
    with suppress(KeyError, ValueError):
        return value if math.isfinite(value := float(job.typed[key])) else None
    return None


def _values(of: Callable[[Result], float | None], jobs: list[Result]) -> set[float]:
    return {value for job in jobs if (value := of(job)) is not None}


def _panels(captions: Captions, keys: Collection[str]) -> Panels:
    """Jobs that differ only in `keys` lie on one line."""
    panels: Panels = defaultdict(lambda: defaultdict(list))
    for job in captions.results:
        panels[captions.problem(job, keys)][captions.policy(job, keys)].append(job)
    return {title: panels[title] for title in sorted(panels, key=natural_order)}


def _is_function_of(number: Number, panels: Panels) -> bool:
    """Whether there are lines, and each has a different value of the number for each job."""
    lines = [jobs for lines in panels.values() for jobs in lines.values() if len(jobs) > 1]
    return bool(lines) and all(len(_values(number.of, jobs)) == len(jobs) for jobs in lines)


def _sheet(number: Number, panels: Panels, joined: bool = True) -> Sheet:
    panels = {title: _with_few_levels(number, lines) for title, lines in panels.items()}
    labelled = (pair for lines in panels.values() for pair in lines.items())
    styles = line_styles({label: jobs[0].policy for label, jobs in labelled})
    drawn: dict[str, Panel] = {
        title: partial(_draw, number, lines, styles, joined)
        for title, lines in panels.items()
        if any(_values(number.of, jobs) for jobs in lines.values())
    }
    return Sheet(number.file, drawn)


def _with_few_levels(number: Number, lines: Lines) -> Lines:
    """Of a policy that lacks the number, only the best setting is drawn."""
    levels = [job for jobs in lines.values() for job in jobs if number.of(job) is None]
    best = {job.policy: job for job in sorted(levels, key=lambda job: -job.regret)}
    kept = {
        label: [job for job in jobs if number.of(job) is not None or job is best[job.policy]]
        for label, jobs in lines.items()
    }
    return {label: jobs for label, jobs in kept.items() if jobs}


def _draw(number: Number, lines: Lines, styles: dict[str, Style], joined: bool, axes: Axes) -> None:
    for label in filter(lines.__contains__, styles):
        _add_line(axes, number, lines[label], styles[label], joined)
    jobs = [job for each in lines.values() for job in each]
    values = sorted(_values(number.of, jobs))
    if number is MAPS:
        _add_logarithm(axes, min(lines.values(), key=lambda each: each[0].policy != "alexp"))
    if number in (MAPS, KAPPA) or _are_ratios(values):
        axes.set_xscale("log")
    elif values[0] == 0 and _are_ratios(values[1:]):
        axes.set_xscale("symlog", linthresh=values[1], linscale=0.5)
        axes.set_xlim(-0.15 * values[1], 1.25 * values[-1])
    if is_wide([job.regret for job in jobs]):
        axes.set_yscale("log")
    axes.set(xlabel=number.label, ylabel="final regret ± standard error")
    if len(values) <= MOST_TICKS:
        ticks_at(axes, values)


def _add_line(axes: Axes, number: Number, jobs: list[Result], style: Style, joined: bool) -> None:
    """A job without the number, as of a policy that has no such key, is a level line."""
    points = [(number.of(job), job.regret, job.summary["regret_stderr"]) for job in jobs]
    if placed := sorted(point for point in points if point[0] is not None):
        x, mean, error = np.array(placed).T
        axes.plot(x, mean, **style if joined else dict(style, linestyle="none"))
        axes.errorbar(x, mean, error, fmt="none", color=style["color"], elinewidth=0.8, capsize=2)
    for _, mean, _ in (point for point in points if point[0] is None):
        axes.axhline(mean, markevery=[1], clip_on=False, **style | LEVEL)


def _add_logarithm(axes: Axes, jobs: list[Result]) -> None:
    """The growth that ALEXP's theorem allows, from the line's first point."""
    maps, regret = np.transpose(sorted((job.summary["maps"], job.regret) for job in jobs))
    if maps[0] > 1:
        guide = regret[0] * np.log(maps) / np.log(maps[0])
        axes.plot(maps, guide, label="in proportion to log M", **GUIDE)


def _are_ratios(values: list[float]) -> bool:
    """Whether the values lie more evenly on a logarithmic axis."""
    if len(values) < 3 or values[0] <= 0 or values[-1] < 8 * values[0]:
        return False
    linear, logarithmic = np.diff(values), np.diff(np.log(values))
    return logarithmic.max() / logarithmic.sum() < linear.max() / linear.sum()
