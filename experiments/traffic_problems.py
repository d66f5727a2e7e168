"""The problems of `bench_traffic.py`: rewards that come late, and rates that move."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

LONG, SHORT, INPUTS = 30_000, 20_000, 6
STREAMS = ("electricity", "weather")


@dataclass(frozen=True, eq=False)
class Traffic:
    """`means` and `rewards` are `[rounds, arms]`, with a mean of NaN for an arm not on offer.

    A reward is heard `delays` rounds after its decision, and a 0 another `miss_delay` later.
    """

    contexts: np.ndarray
    means: np.ndarray
    rewards: np.ndarray
    delays: np.ndarray
    miss_delay: int = 0
    reward: str = "binary"

    def regret(self, played: np.ndarray) -> float:
        earned = np.take_along_axis(self.means, played[:, None], 1)
        return float(np.nanmax(self.means, 1).sum() - earned.sum())


def clicked(
    random: Generator, x: np.ndarray, chances: np.ndarray, delays: object = 0, miss_delay: int = 0
) -> Traffic:
    chances = np.broadcast_to(chances, (len(x), chances.shape[-1]))
    clicks = (random.random(chances.shape) < chances).astype(float)
    return Traffic(x, chances, clicks, np.broadcast_to(delays, len(x)).astype(int), miss_delay)


def contexts(random: Generator, rounds: int) -> np.ndarray:
    return random.normal(size=(rounds, INPUTS))


def until_batch_ends(rounds: int, size: int) -> np.ndarray:
    return -(np.arange(rounds) + 1) % size


def late(random: Generator) -> Traffic:
    """Ten arms whose clicks depend on the context, and are heard 1,500 rounds late on average."""
    x = contexts(random, SHORT)
    intercepts, slopes = random.normal(-3, 0.3, 10), random.normal(0, 0.5, (3, 10))
    delays = random.exponential(1_500, SHORT)
    return clicked(random, x, expit(intercepts + x[:, :3] @ slopes), delays)


def batches(random: Generator) -> Traffic:
    """Ten arms of 2 to 8%, heard every 2,500 rounds."""
    x = contexts(random, SHORT)
    return clicked(random, x, random.uniform(0.02, 0.08, 10), until_batch_ends(SHORT, 2_500))


def clicks(random: Generator) -> Traffic:
    """A click is heard at once, and a miss 1,000 rounds later."""
    x = contexts(random, LONG)
    intercepts, slopes = random.normal(-3, 0.4, 5), random.normal(0, 0.4, 5)
    return clicked(random, x, expit(intercepts + x[:, :1] * slopes), miss_delay=1_000)


def season(random: Generator) -> Traffic:
    """All six arms rise and fall together, once in 6,000 rounds."""
    x = contexts(random, LONG)
    wave = 0.9 * np.sin(2 * np.pi * (np.arange(LONG) / 6_000 + random.random()))
    chances = expit(wave[:, None] + random.normal(-2.6, 0.25, 6))
    return clicked(random, x, chances, until_batch_ends(LONG, 250))


def drift(random: Generator) -> Traffic:
    """Tastes turn into their opposites in 20,000 rounds."""
    x = contexts(random, LONG)
    start, halfway = x[:, :3] @ random.normal(0, 0.5, (2, 3, 5))
    turn = np.pi / 20_000 * np.arange(LONG)[:, None]
    return clicked(random, x, expit(start * np.cos(turn) + halfway * np.sin(turn) - 2))


def overtake(random: Generator) -> Traffic:
    """At round 10,000 one of the worst arms becomes the best, and no other changes."""
    x = contexts(random, LONG)
    phases = np.array([[10, 7, 6, 5, 5], [10, 7, 6, 5, 16]]) / 100
    return clicked(random, x, phases[:, random.permutation(5)].repeat([10_000, 20_000], 0))


def weak(random: Generator) -> Traffic:
    """A hundred arms near 2%. The context moves them all alike."""
    x = contexts(random, LONG)
    return clicked(random, x, expit(random.normal(-3.9, 0.5, 100) + 0.7 * x[:, :1]))


def news(random: Generator) -> Traffic:
    """An arm arrives every 300 rounds, fades, and leaves after 6,000."""
    x = contexts(random, LONG)
    lives = (np.arange(LONG)[:, None] - np.arange(-19, 101) * 300) / 6_000
    chances = expit(random.normal(-2.8, 0.5, 120) - lives)
    chances[(lives < 0) | (lives >= 1)] = np.nan
    return clicked(random, x, chances, random.exponential(200, LONG))


def segments(random: Generator) -> Traffic:
    """Twenty groups of users, of uneven size. A few like or dislike some of the eight arms."""
    x, sizes = contexts(random, LONG), 1 / np.arange(1, 21)
    groups = random.choice(20, LONG, p=sizes / sizes.sum())
    tastes = random.normal(0, 0.9, (20, 8)) * (random.random((20, 8)) < 0.25)
    logits = random.normal(-3, 0.7, (20, 1)) + random.normal(0, 0.2, 8) + tastes
    x = np.column_stack([x[:, :2], np.eye(20)[groups]])
    return clicked(random, x, expit(logits[groups]), random.exponential(100, LONG))


def revenue(random: Generator) -> Traffic:
    """About 4% of the decisions lead to a sale, of a size that is log-normal."""
    x = contexts(random, LONG)
    chances = expit(random.normal(-3.2, 0.3, 6) + x[:, :1] * random.normal(0, 0.5, 6))
    prices = np.exp(random.normal(3.5, 0.2, 6))
    sizes = prices * np.exp(random.normal(-0.5, 1, chances.shape))
    sales = np.where(random.random(chances.shape) < chances, sizes, 0)
    delays = random.exponential(300, LONG).astype(int)
    return Traffic(x, chances * prices, sales, delays, reward="real")


def headlines(path: Path, random: Generator) -> Traffic:
    """The click rates of one real test of headlines, heard every 500 rounds."""
    x, table = contexts(random, SHORT), pd.read_csv(path)
    rows = table[table["test"] == random.integers(table["test"].max())]
    chances = (rows["clicks"] / rows["impressions"]).to_numpy()
    return clicked(random, x, chances, until_batch_ends(SHORT, 500))


def stream(path: Path, _: Generator) -> Traffic:
    """The first 20,000 rows of a labelled table, in their own order."""
    table = pd.read_csv(path, nrows=SHORT)
    right = pd.get_dummies(table.pop("label")).to_numpy(float)
    return Traffic(table.to_numpy(float), right, right, np.zeros(len(right), int))


def available(folder: Path | None) -> dict[str, Callable[[Generator], Traffic]]:
    simulated = late, batches, clicks, season, drift, overtake, weak, news, segments, revenue
    problems: dict[str, Callable] = {make.__name__: make for make in simulated}
    if folder is not None:
        problems["headlines"] = partial(headlines, folder / "rewards/headlines.csv.gz")
        problems |= {name: partial(stream, folder / f"streams/{name}.csv.gz") for name in STREAMS}
    return problems
