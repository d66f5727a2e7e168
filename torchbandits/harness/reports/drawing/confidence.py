"""The lasso's confidence sequence around its true error, with a panel for each job."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from torchbandits.harness.reports.drawing.sheets import Panel
from torchbandits.harness.reports.results import Result

SET_COLOUR = "#3f90da"
HEADROOM = 100  # above the largest error; the first finite radii are far larger, and say nothing


def panels(jobs: dict[str, Result]) -> dict[str, Panel]:
    """By title, on one scale. Jobs whose radius is never finite are left out."""
    shown = {title: job for title, job in jobs.items() if np.isfinite(_radius(job)).any()}
    if not shown:
        return {}
    errors = np.concatenate([job.curves["lasso/error"] for job in shown.values()])
    top = max(HEADROOM * errors.max(), *(3 * _radius(job).min() for job in shown.values()))
    return {title: partial(_draw, job, errors.min() / 2, top) for title, job in shown.items()}


def _draw(job: Result, bottom: float, top: float, axes: Axes) -> None:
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
