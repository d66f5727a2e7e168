"""Exact figures at chosen rounds, in memory that does not grow with the horizon."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchbandits.files import replacing
from torchbandits.harness.records import FORMAT, require_format

Arrays = dict[str, NDArray]

EARLY_ROUNDS = 16  # q_t moves fastest in these


def spaced_rounds(horizon: int, points: int, spacing: int = 1) -> NDArray[np.int64]:
    """Every round if `points` allows, else every 2nd, 4th, …, with powers of two and the last.

    After `EARLY_ROUNDS`, that stride is at least `spacing`.

    A longer horizon asks for no early round that a shorter one left out. So a job that is resumed
    with a longer horizon ends with the same curves as one that was long from the start.
    """
    stride = 1 << ((horizon - 1) // points).bit_length()
    powers = 1 << np.arange(horizon.bit_length())
    later = max(stride, 1 << (spacing - 1).bit_length())
    early = np.arange(stride, min(horizon, EARLY_ROUNDS), stride)
    return np.unique(np.r_[early, np.arange(later, horizon, later), powers, horizon])


class Series:
    """Named arrays, `[len(rounds), ...]`, that hold NaN, or −1, until their round is recorded."""

    def __init__(self, horizon: int, points: int, spacing: int = 1) -> None:
        self.rounds = spaced_rounds(horizon, points, spacing)
        self.values: Arrays = {}

    def record(self, rounds: ArrayLike, values: Mapping[str, NDArray]) -> None:
        """Keep the rows of `values` whose round, in `rounds`, is one of this series'."""
        rows = np.searchsorted(self.rounds, rounds).clip(max=len(self.rounds) - 1)
        kept = self.rounds[rows] == rounds
        for name, array in values.items():
            if name not in self.values:
                shape = (len(self.rounds), *array.shape[1:])
                self.values[name] = np.full(
                    shape, -1 if array.dtype.kind == "i" else np.nan, array.dtype
                )
            self.values[name][rows[kept]] = array[kept]

    def count(self, played: int) -> int:
        """How many of the series' rounds lie within the first `played`."""
        return int(np.searchsorted(self.rounds, played, side="right"))

    def until(self, played: int) -> tuple[NDArray, Arrays]:
        count = self.count(played)
        return self.rounds[:count], {name: array[:count] for name, array in self.values.items()}


def standard_error(values: NDArray) -> NDArray:
    """Of the mean over the last axis; 0 for a single run."""
    runs = values.shape[-1]
    return values.std(-1, ddof=int(runs > 1)) / runs**0.5


def regret_figures(name: str, regret: NDArray) -> dict[str, Any]:
    return {
        f"{name}_mean": float(regret.mean()),
        f"{name}_stderr": float(standard_error(regret)),
        f"{name}_median": float(np.median(regret)),
        name: regret.tolist(),
    }


def pooled_curves(jobs: Sequence[Arrays], runs: int) -> Arrays:
    """What a report draws, as if jobs of `runs` runs each had been one. Their times are summed."""
    exact, sampled = (_aligned(jobs, axis) for axis in ("rounds", "sample_rounds"))
    means, errors = exact("regret_mean"), exact("regret_stderr")
    # The squares about the pooled mean are those within each job, and those between the jobs.
    squares = (runs * (runs - 1) * errors**2 + runs * (means - means.mean(0)) ** 2).sum(0)
    total = runs * len(jobs)
    pooled = {"rounds": exact("rounds")[0], "regret_mean": means.mean(0)}
    pooled["regret_stderr"] = np.sqrt(squares / (total * (total - 1)))
    pooled["sample_rounds"] = sampled("sample_rounds")[0]
    pooled["loop_seconds"] = sampled("loop_seconds").sum(0)
    shared = set.intersection(*map(set, jobs))
    pooled |= {name: sampled(name).mean(0) for name in shared if "/" in name or name == "q"}
    for name in {name for job in jobs for name in job if name.endswith("_share_infinite")}:
        pooled[name] = np.nan_to_num(sampled(name)).mean(0)
    if "q_first_run" in shared:
        pooled["q_first_run"] = sampled("q_first_run")[0]
    if "q_by_run" in shared:
        pooled["q_by_run"] = np.concatenate(sampled("q_by_run", 1))
    return pooled


def _aligned(jobs: Sequence[Arrays], rounds: str) -> Callable[..., NDArray]:
    """A function that stacks the jobs' curves of a name, at the `rounds` that all have."""
    common = reduce(np.intersect1d, (job[rounds] for job in jobs))
    rows = [np.searchsorted(job[rounds], common) for job in jobs]

    def stacked(name: str, axis: int = 0) -> NDArray:
        curves = (job.get(name, np.zeros(len(job[rounds]))) for job in jobs)
        return np.stack([curve.take(kept, axis) for curve, kept in zip(curves, rows, strict=True)])

    return stacked


def save_curves(path: Path, curves: Arrays) -> None:
    with replacing(path) as scratch:
        np.savez(scratch, format=FORMAT, **curves)  # type: ignore[arg-type]


def load_curves(path: Path) -> Arrays:
    with path.open("rb") as file:
        try:
            curves = dict(np.load(file, allow_pickle=False))
        except (ValueError, EOFError, BadZipFile) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    require_format(path, curves, ("rounds", "regret_mean", "regret_stderr"))
    return curves
