"""Final regret against a number: each swept one, and those that follow from a swept problem."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from torchbandits.harness.escape import for_folder, natural_order
from torchbandits.harness.reports.captions import Captions, line_styles
from torchbandits.harness.reports.results import Result, is_of_problem
from torchbandits.harness.reports.sheets import GUIDE, Sheet, Style, short_number

UNORDERED = ("runs", "threads", "env", "env.path")  # regret against these says nothing
MAPS, KAPPA = "number of maps, M", "κ, of the median run"
MOST_TICKS = 12
TICK_SPACING = 0.12  # as a share of a panel's width
WIDE_RANGE = 20  # final regrets further apart than this factor get a logarithmic axis
LEVEL: Style = {"linewidth": 0.7}  # thin, and without a band, which would cover the other lines


def regret_against_numbers(results: list[Result], captions: Captions) -> Iterator[Sheet]:
    def points(x: Iterable[Any], keys: Collection[str]) -> pd.DataFrame:
        """A row for each job. Those that differ only in `keys` lie on one line of one panel."""
        rows = (
            {"panel": captions.problem(job, keys), "line": captions.policy(job, keys)}
            | {"policy": job.policy, "regret": job.regret, "error": job.summary["regret_stderr"]}
            for job in results
        )
        return pd.DataFrame(rows).assign(x=_numbers(x))

    keys = [key for key in captions.swept if key not in UNORDERED]
    of_problem = list(filter(is_of_problem, keys))
    maps = [job.summary["maps"] for job in results]
    kappas = [job.summary.get("facts", {}).get("kappa") for job in results]
    for name, label, x in (("scaling", MAPS, maps), ("regret_by_kappa", KAPPA, kappas)):
        choices = (points(x, causes) for causes in (*([key] for key in of_problem), of_problem))
        if (found := next(filter(_is_function, choices), None)) is not None:
            yield _sheet(name, label, found, joined=True)
    typed = {key: [job.typed.get(key) for job in results] for key in keys}
    numeric = [key for key in keys if _numbers(typed[key]).nunique() > 1]
    for key in numeric:
        # A search changes all its numbers at once, so its jobs are points, and form no lines.
        joined = bool(points(typed[key], [key]).duplicated(["panel", "line"]).any())
        found = points(typed[key], [key] if joined else numeric)
        yield _sheet(f"regret_by_{for_folder(key)}", captions.key(key), found, joined)


def is_wide(values: Collection[float]) -> bool:
    return 0 < WIDE_RANGE * min(values) < max(values)


def _numbers(values: Iterable[Any]) -> pd.Series:
    """NaN for all but finite numbers."""
    return pd.to_numeric(pd.Series(list(values)), errors="coerce").where(np.isfinite)


def _is_function(points: pd.DataFrame) -> bool:
    """Whether there are lines, and each has a different x for each job."""
    lines = points[points.duplicated(["panel", "line"], keep=False)]
    return len(lines) > 0 and len(lines.dropna().drop_duplicates(["panel", "line", "x"])) == len(
        lines
    )


def _sheet(name: str, label: str, points: pd.DataFrame, joined: bool) -> Sheet:
    """Of a policy that lacks the number, only the best setting is drawn."""
    levels = points[points.x.isna()].sort_values("regret").drop_duplicates(["panel", "policy"])
    points = pd.concat([points[points.x.notna()].sort_values(["x", "regret"]), levels])
    styles = line_styles(dict(zip(points.line, points.policy, strict=True)))
    titles = sorted(set(points.panel[points.x.notna()]), key=natural_order)
    draw = partial(_draw, label, styles, joined)
    return Sheet(name, {title: partial(draw, points[points.panel == title]) for title in titles})


def _draw(label: str, styles: dict[str, Style], joined: bool, points: Any, axes: Axes) -> None:
    """A job without the number, as of a policy that has no such key, is a level line."""
    placed, levels = points[points.x.notna()], points[points.x.isna()]
    for name, style in styles.items():
        if len(line := placed[placed.line == name]):
            x, mean, error = line[["x", "regret", "error"]].to_numpy().T
            axes.plot(x, mean, **style if joined else style | {"linestyle": "none"})
            axes.errorbar(x, mean, error, fmt="none", color=style["color"], lw=0.8, capsize=2)
        for mean in levels.regret[levels.line == name]:
            axes.axhline(mean, markevery=[1], clip_on=False, **style | LEVEL)
    values = np.unique(placed.x)
    if label == MAPS and values[0] > 1:  # the growth that ALEXP's theorem allows
        first = min(placed.itertuples(), key=lambda point: point.policy != "alexp")
        guide = first.regret * np.log(values) / np.log(first.x)
        axes.plot(values, guide, label="in proportion to log M", **GUIDE)
    if label in (MAPS, KAPPA) or _are_ratios(values):
        axes.set_xscale("log")
    elif values[0] == 0 and _are_ratios(values[1:]):
        axes.set_xscale("symlog", linthresh=values[1], linscale=0.5)
        axes.set_xlim(-0.15 * values[1], 1.25 * values[-1])
    axes.set(xlabel=label, ylabel="final regret ± standard error")
    axes.set_yscale("log" if is_wide(points.regret) else "linear")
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
