"""`Bandit` and ranking on their defaults, timed."""

import argparse
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
import real_data
import timing
import torch

from torchbandits import Bandit
from torchbandits.data import read_log
from torchbandits.evaluation import rank_maps

LOG_ROWS, SETTLING, DECISIONS = 20_000, 300, 1_497
TITLES = {
    "decision": "a decision on digits, from the 300th to the last",
    "warm_start": "`warm_start` on 20,000 rows",
    "rank": "`rank_maps` on them",
}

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


def seconds(case: str, size: int, clock: str) -> float:
    def once(work):
        return timing.measure(work, 1, warmups=0, clock=clock).seconds

    if case == "decision":
        bandit, rows = Bandit(range(10)), iter(digits())
        decide(bandit, rows, SETTLING)
        count = min(size, DECISIONS)
        return once(lambda: decide(bandit, rows, count)) / count
    log = uniform_log(size)
    if case == "warm_start":
        return once(lambda: Bandit(range(10)).warm_start(log))
    contexts, arms, rewards = zip(*log, strict=True)
    frame = pd.DataFrame(np.array(contexts)).add_prefix("pixel ")
    table = read_log(frame.assign(arm=arms, reward=rewards, propensity=0.1))
    return once(lambda: rank_maps(table))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("case", choices=TITLES)
    options.add_argument("--threads", type=int, default=1)
    options.add_argument("--clock", choices=timing.CLOCKS, default="wall")
    arguments = options.parse_args()
    torch.set_num_threads(arguments.threads)
    seconds(arguments.case, 300, arguments.clock)  # loads the kernels
    print(seconds(arguments.case, LOG_ROWS, arguments.clock))


if __name__ == "__main__":
    main()
