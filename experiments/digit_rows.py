"""The digits as the speed benchmarks feed them to `Bandit`: one at a time, or as a log."""

import itertools
from collections.abc import Iterator

import numpy as np
import real_data

from torchbandits import Bandit

Rows = Iterator[tuple[np.ndarray, int]]


def digits() -> list[tuple[np.ndarray, int]]:
    pixels, labels = real_data.digits()
    return list(zip(pixels, labels.tolist(), strict=True))


def decide(bandit: Bandit, rows: Rows, count: int) -> None:
    for x, label in itertools.islice(rows, count):
        decision = bandit.choose(x)
        bandit.learn(decision.id, float(decision.arm == label))


def uniform_log(count: int) -> list[tuple[np.ndarray, int, float]]:
    """Digits with a little noise, so that no row repeats, and arms drawn uniformly."""
    random, pairs, rows = np.random.default_rng(0), digits(), []
    for _ in range(count):
        (x, label), arm = pairs[random.integers(len(pairs))], int(random.integers(10))
        rows.append(
            ((x + 0.05 * random.normal(size=64)).astype(np.float32), arm, float(arm == label))
        )
    return rows
