"""The problems of `bench_default.py`. Every contender meets the same rows and the same rewards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import real_data
import torch

from torchbandits.data.tables import read_table
from torchbandits.randomness import seeded_generator

TABLES = [
    *("satimage", "segment", "texture", "pendigits", "krkopt", "nursery", "car", "splice"),
    *("spambase", "page-blocks", "wine-white", "covertype-balanced"),
]
NOISY_RUNS, RUNS_ON_DATA = 8, 3
JOKES = 8  # the last columns of jester, which are its arms


@dataclass(frozen=True, eq=False)
class Run:
    """Round t shows the row `order[t]` of `table`. `means` and `rewards` are `[rounds, arms]`."""

    table: pd.DataFrame | np.ndarray
    order: np.ndarray
    means: np.ndarray
    rewards: np.ndarray
    seed: int

    def contexts(self) -> list:
        if isinstance(self.table, pd.DataFrame):
            return self.table.iloc[self.order].to_dict("records")
        return list(self.table[self.order])

    def regret(self, played: np.ndarray) -> float:
        """Against each row's best arm. On labelled data it counts the mistakes."""
        return float(self.means.max(1).sum() - self.means[np.arange(len(played)), played].sum())


@dataclass(frozen=True, eq=False)
class Problem:
    """`kind` says whether rewards are noise-free labels, noisy clicks or real numbers."""

    kind: Literal["labels", "clicks", "real"]
    runs: list[Run]

    @property
    def arms(self) -> int:
        return self.runs[0].means.shape[1]


def clicks(x: np.ndarray, chances: np.ndarray, random: np.random.Generator) -> tuple:
    return x, chances, (random.random(chances.shape) < chances).astype(float)


def ab_test(random: np.random.Generator) -> tuple:
    """N1: five arms with clicks of 2 to 6%. The context is noise."""
    x = random.normal(size=(10_000, 8))
    chances = random.permutation([0.02, 0.025, 0.03, 0.035, 0.06])
    return clicks(x, np.broadcast_to(chances, (len(x), 5)), random)


def rare_clicks(random: np.random.Generator, rounds: int = 10_000) -> tuple:
    """N2: ten arms with clicks near 5%, logistic in three of the context's eight numbers."""
    x = random.normal(size=(rounds, 8))
    intercepts, slopes = random.normal(-3, 0.3, 10), random.normal(0, 0.5, (3, 10))
    return clicks(x, 1 / (1 + np.exp(-intercepts - x[:, :3] @ slopes)), random)


def linear_rewards(random: np.random.Generator) -> tuple:
    """N3: ten arms whose means are linear in three of the eight numbers, under noise of 1."""
    x = random.normal(size=(5_000, 8))
    intercepts, slopes = random.normal(0, 0.3, 10), random.normal(0, 0.2, (3, 10))
    means = intercepts + x[:, :3] @ slopes
    return x, means, random.normal(means, 1)


def offset_rewards(random: np.random.Generator) -> tuple:
    """N4: ten arms with means near 50, under noise of 10. The context is noise."""
    x = random.normal(size=(5_000, 8))
    means = np.broadcast_to(random.normal(50, 3, 10), (len(x), 10))
    return x, means, random.normal(means, 10)


def simulated(kind: str, draw: Callable, seed: int) -> Problem:
    runs = []
    for run_seed in _run_seeds(seed, NOISY_RUNS):
        x, means, rewards = draw(np.random.default_rng(run_seed))
        runs.append(Run(x, np.arange(len(x)), means, rewards, run_seed))
    return Problem(kind, runs)


def noisy_labels(path: Path, seed: int) -> Problem:
    """N5: 5,000 rows of a table. The right class pays 30% of the time, and the others 5%."""
    table, runs = read_table(path, as_text=["label"]), []
    for run_seed in _run_seeds(seed, NOISY_RUNS):
        rows = table.sample(5_000, random_state=run_seed)
        chances = np.where(pd.get_dummies(rows.pop("label")), 0.3, 0.05)
        x, means, rewards = clicks(rows.to_numpy(), chances, np.random.default_rng(run_seed))
        runs.append(Run(x, np.arange(len(x)), means, rewards, run_seed))
    return Problem("clicks", runs)


def shuffled(kind: str, table: object, rewards: np.ndarray, rounds: int, seed: int) -> Problem:
    """The rows come in the orders that a job with this seed gives them."""
    runs = []
    for run, run_seed in enumerate(_run_seeds(seed, RUNS_ON_DATA)):
        generator = seeded_generator(seed, f"rows/{run}")
        order = torch.randperm(len(rewards), generator=generator)[:rounds].numpy()
        runs.append(Run(table, order, rewards[order], rewards[order], run_seed))
    return Problem(kind, runs)


def labelled(path: Path, label: str, rounds: int, seed: int, header: bool = True) -> Problem:
    table = read_table(path, header, as_text=[label])
    rewards = pd.get_dummies(table.pop(label)).to_numpy(float)
    return shuffled("labels", table, rewards, rounds, seed)


def digits(seed: int) -> Problem:
    pixels, labels = real_data.digits()
    return shuffled("labels", pixels, np.eye(10)[labels], len(labels), seed)


def jester(path: Path, seed: int) -> Problem:
    table = read_table(path)
    ratings = table.iloc[:, -JOKES:].to_numpy()
    return shuffled("real", table.iloc[:, :-JOKES], ratings, len(table), seed)


def available(folder: Path | None) -> dict[str, Callable[[int], Problem]]:
    """For each problem, a function from a seed to its runs. Without a folder there are five."""
    problems = {
        "N1": partial(simulated, "clicks", ab_test),
        "N2": partial(simulated, "clicks", rare_clicks),
        "N3": partial(simulated, "real", linear_rewards),
        "N4": partial(simulated, "real", offset_rewards),
    }
    if folder is None:
        return problems | {"digits": digits}
    problems["N5"] = partial(noisy_labels, folder / "tables/satimage.csv.gz")
    for name, rounds in (dict.fromkeys(TABLES, 2_000) | {"magic": 10_000, "adult": 10_000}).items():
        problems[name] = partial(labelled, folder / f"tables/{name}.csv.gz", "label", rounds)
    for name, label in {"mushroom": "0", "shuttle": "9", "letter": "0"}.items():
        problems[name] = partial(labelled, folder / f"{name}.data", label, 5_000, header=False)
    jokes = partial(jester, folder / "rewards/jester.csv.gz")
    return problems | {"digits": digits, "jester": jokes}


def _run_seeds(seed: int, runs: int) -> range:
    return range(1_000 * seed, 1_000 * seed + runs)
