"""Do intervals hold on the default bandit's own logs?

Each log is read after every 500 rows while it is written, and an interval counts as a miss if it
leaves out the truth at any of those readings.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import timing

from torchbandits import Bandit
from torchbandits.data import Log, read_log
from torchbandits.evaluation import LogWarning, doubly_robust, ips, lift, snips

ARMS, READ_EVERY = ["a", "b", "c"], 500
CLICK_WAIT, WINDOW = 60, 300  # in decisions, which are a second apart
SHOWN = {
    "Median width: `snips` of uniform play": ("snips", "uniform"),
    "of the best rule": ("snips", "best rule"),
    "of the lift": ("lift", "uniform"),
}
CONDITIONS = {
    "default": {},
    "floor": {"floor": 0.1},
    "late": {"expire_after": WINDOW, "expired_reward": 0},
    "late, floor": {"expire_after": WINDOW, "expired_reward": 0, "floor": 0.1},
}


class World:
    """Click rates near 0.05 to 0.4, where the best arm depends on the context."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.levels = self.random.uniform(-3, -0.5) + 0.5 * self.random.normal(size=len(ARMS))
        self.slopes = 0.7 * self.random.normal(size=(2, len(ARMS)))
        self.visitors = self.random.normal(size=(200_000, 2))
        rates = self.rates(self.visitors)
        self.values = dict(zip(ARMS, rates.mean(0), strict=True))
        self.values |= {"uniform": rates.mean(), "best rule": rates.max(1).mean()}

    def rates(self, contexts: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-self.levels - contexts @ self.slopes))

    def readings(self, log: Log) -> Iterator[tuple]:
        """Each estimate with its truth, by what it is of."""
        rates, ranked = self.rates(log.arrays()), sorted(ARMS, key=self.values.get)
        targets = {"worst arm": ranked[0], "best arm": ranked[-1], "uniform": "uniform"}
        truths = {name: self.values[target] for name, target in targets.items()}
        targets["best rule"] = [ARMS[arm] for arm in rates.argmax(1)]
        truths["best rule"] = self.values["best rule"]
        for name, target in targets.items():
            for estimate in ips, snips, doubly_robust:
                yield (estimate.__name__, name), estimate(log, target), truths[name]
        played = [ARMS.index(log.arms[arm]) for arm in log.arm.tolist()]
        earned = rates[np.arange(len(log)), played].mean()
        yield ("lift", "uniform"), lift(log), earned - rates.mean()


def one_log(seed: int, rows: int, settings: dict, path: Path) -> dict[tuple, tuple]:
    """For each estimate: whether it held at all readings, and its last width."""
    world, clicks, now = World(seed), defaultdict(list), [1.7e9]
    found, is_late = {}, "expire_after" in settings
    with (
        mock.patch("time.time", lambda: now[0]),
        Bandit(ARMS, seed=seed, log=path, **settings) as bandit,
    ):
        for turn, context in enumerate(world.random.normal(size=(rows, 2)), 1):
            now[0] += 1
            decision = bandit.choose(context)
            click = world.random.random() < world.rates(context)[ARMS.index(decision.arm)]
            if not is_late:
                bandit.learn(decision.id, click)
            elif click:
                wait = min(int(world.random.exponential(CLICK_WAIT)), WINDOW - 1)
                clicks[turn + wait].append(decision.id)
            for id in clicks.pop(turn, ()):
                bandit.learn(id, 1)
            if turn % READ_EVERY == 0:
                readings = list(world.readings(log := read_log(path)))
                if turn == rows:  # it has learned from these rows, so this is the hard case
                    some = world.visitors[:2_000]
                    value = (
                        (bandit.probabilities(some).to_numpy() * world.rates(some)).sum(1).mean()
                    )
                    readings.append((("snips", "the bandit"), snips(log, bandit), value))
                for key, (_, low, high, *_), truth in readings:
                    holds = low <= truth <= high
                    found[key] = holds and found.get(key, [True])[0], high - low
    return found


def coverage(logs: int, rows: int, folder: Path) -> str:
    lines = []
    for number, (condition, settings) in enumerate(CONDITIONS.items()):
        seeds = range(number * logs, (number + 1) * logs)
        found = [one_log(seed, rows, settings, folder / f"{seed}.csv") for seed in seeds]
        held = min(sum(each[key][0] for each in found) for key in found[0])
        widths = (np.median([each[key][1] for each in found]) for key in SHOWN.values())
        lines.append([condition, f"{held} of {logs}", *(f"{width:.2f}" for width in widths)])
    return timing.markdown_table(["Logs", "Held, for the worst estimate", *SHOWN], lines)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--logs", type=int, default=25, help="in each of four conditions")
    options.add_argument("--rows", type=int, default=1_500, help="a multiple of 500")
    arguments = options.parse_args()
    warnings.simplefilter("ignore", LogWarning)
    with tempfile.TemporaryDirectory() as folder:
        print(coverage(arguments.logs, arguments.rows, Path(folder)))


if __name__ == "__main__":
    main()
