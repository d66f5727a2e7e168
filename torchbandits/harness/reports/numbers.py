"""Final regret against a number: each swept one, and those that follow from a swept problem."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from torchbandits.harness.escape import for_folder, natural_order
from torchbandits.harness.reports.captions import Captions, line_styles
from torchbandits.harness.reports.results import Result, grouped, is_of_problem
from torchbandits.harness.reports.sheets import GUIDE, Sheet, Style, short_number

UNORDERED = ("runs", "threads", "env", "env.path")  # regret against these says nothing
MAPS, KAPPA = "number of maps, M", "κ, of the median run"
MOST_TICKS = 12
TICK_SPACING = 0.12  # as a share of a panel's width
WIDE_RANGE = 20  # final regrets further apart than this factor get a logarithmic axis
LEVEL: Style = {"linewidth": 0.7}  # thin, and without a band, which would cover the other lines


class Point(NamedTuple):
    panel: str
    line: str
    job: Result
    x: Any  # None if the job lacks the number


def regret_against_numbers(results: list[Result], captions: Captions) -> Iterator[Sheet]:
    def points(values: Sequence[float | None], keys: Collection[str]) -> list[Point]:
        """Jobs that differ only in `keys` lie on one line of one panel."""
        pairs = zip(results, values, strict=True)
        return [Point(captions.problem(j, keys), captions.policy(j, keys), j, x) for j, x in pairs]

    keys = [key for key in captions.swept if key not in UNORDERED]
    of_problem = list(filter(is_of_problem, keys))
    maps = [job.summary["maps"] for job in results]
    kappas = [job.summary.get("facts", {}).get("kappa") for job in results]
    for name, label, x in (("scaling", MAPS, maps), ("regret_by_kappa", KAPPA, kappas)):
        choices = (points(x, causes) for causes in (*([key] for key in of_problem), of_problem))
        if found := next(filter(_is_function, choices), None):
            yield _sheet(name, label, found, joined=True)
    typed = {key: [_number(job.typed.get(key, "")) for job in results] for key in keys}
    numeric = [key for key in keys if len(set(typed[key]) - {None}) > 1]
    for key in numeric:
        # A search changes all its numbers at once, so its jobs are points, and form no lines.
        joined = bool(_lines(points(typed[key], [key])))
        found = points(typed[key], [key] if joined else numeric)
        yield _sheet(f"regret_by_{for_folder(key)}", captions.key(key), found, joined)


def is_wide(values: Collection[float]) -> bool:
    return 0 < WIDE_RANGE * min(values) < max(values)


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text) if math.isfinite(float(text)) else None
    return None


def _lines(points: list[Point]) -> list[list[Point]]:
    return [line for line in grouped(points, lambda p: (p.panel, p.line)).values() if len(line) > 1]


def _is_function(points: list[Point]) -> bool:
    """Whether there are lines, and each has a different x for each job."""
    lines = _lines(points)
    return bool(lines) and all(len({p.x for p in line} - {None}) == len(line) for line in lines)


def _sheet(name: str, label: str, points: list[Point], joined: bool) -> Sheet:
    """Of a policy that lacks the number, only the best setting is drawn, as a level line."""
    placed = sorted((point for point in points if point.x is not None), key=lambda point: point.x)
    worst_first = sorted(points, key=lambda point: -point.job.regret)
    levels = {(p.panel, p.job.policy): p for p in worst_first if p.x is None}.values()
    styles = line_styles({point.line: point.job.policy for point in (*placed, *levels)})
    panels = grouped((*placed, *levels), lambda point: point.panel)
    titles = sorted({point.panel for point in placed}, key=natural_order)
    return Sheet(name, {t: partial(_draw, label, styles, joined, panels[t]) for t in titles})


def _draw(
    label: str, styles: dict[str, Style], joined: bool, points: list[Point], axes: Axes
) -> None:
    placed = [point for point in points if point.x is not None]
    for name, style in styles.items():
        if line := [point for point in placed if point.line == name]:
            x, mean = [point.x for point in line], [point.job.regret for point in line]
            error = [point.job.summary["regret_stderr"] for point in line]
            axes.plot(x, mean, **style if joined else style | {"linestyle": "none"})
            axes.errorbar(x, mean, error, fmt="none", color=style["color"], lw=0.8, capsize=2)
        for level in (point for point in points if point.line == name and point.x is None):
            axes.axhline(level.job.regret, markevery=[1], clip_on=False, **style | LEVEL)
    values = np.unique([point.x for point in placed])
    if label == MAPS and values[0] > 1:  # the growth that ALEXP's theorem allows
        first = min(placed, key=lambda point: point.job.policy != "alexp")
        guide = first.job.regret * np.log(values) / np.log(first.x)
        axes.plot(values, guide, label="in proportion to log M", **GUIDE)
    if label in (MAPS, KAPPA) or _are_ratios(values):
        axes.set_xscale("log")
    elif values[0] == 0 and _are_ratios(values[1:]):
        axes.set_xscale("symlog", linthresh=values[1], linscale=0.5)
        axes.set_xlim(-0.15 * values[1], 1.25 * values[-1])
    axes.set(xlabel=label, ylabel="final regret ± standard error")
    axes.set_yscale("log" if is_wide([point.job.regret for point in points]) else "linear")
    if len(values) <= MOST_TICKS:
        _ticks_at(axes, values)


def _are_ratios(values: np.ndarray) -> bool:
    """Whether the values lie more evenly on a logarithmic axis."""
    if len(values) < 3 or values[0] <= 0 or values[-1] < 8 * values[0]:
        return False
    linear, logarithmic = np.diff(values), np.diff(np.log(values))
    return logarithmic.max() / logarithmic.sum() < linear.max() / linear.sum()


def _ticks_at(axes: Axes, values: np.ndarray) -> None:
    """One at each value that has room, from the left."""
    scale = axes.xaxis.get_transform().transform
    room, kept = TICK_SPACING * np.ptp(scale(axes.get_xlim())), [values[0]]
    for value in values:
        if np.ptp(scale([kept[-1], value])) > room:
            kept.append(value)
    axes.set_xticks(kept, [short_number(x if x % 1 == 0 else float(f"{x:.3g}")) for x in kept])
