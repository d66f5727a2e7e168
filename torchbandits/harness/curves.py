"""Exact figures at chosen rounds, in memory that does not grow with the horizon."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchbandits.files import replacing
from torchbandits.harness.records import FORMAT, read_file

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


def save_curves(path: Path, curves: Arrays) -> None:
    with replacing(path) as scratch:
        np.savez(scratch, format=FORMAT, **curves)  # type: ignore[arg-type]


def load_curves(path: Path) -> Arrays:
    keys = "rounds", "regret_mean", "regret_stderr"
    return read_file(path, keys, lambda file: dict(np.load(file, allow_pickle=False)))
