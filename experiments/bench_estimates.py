"""Do intervals hold on the default bandit's own logs, and does its lift show?

Each log is read after every 500 rows while it is written, and an interval counts as a miss if it
leaves out the truth at any of those readings.
"""

import argparse
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

from torchbandits import Bandit
from torchbandits.data import read_log
from torchbandits.evaluation import LogWarning, doubly_robust, ips, lift, snips

ARMS, READ_EVERY = ["a", "b", "c"], 500
CLICK_WAIT, WINDOW = 60, 300  # in decisions, which are a second apart
CONDITIONS = {
    "default": {},
    "floor": {"floor": 0.1},
    "late": {"expire_after": WINDOW, "expired_reward": 0},
    "late, floor": {"expire_after": WINDOW, "expired_reward": 0, "floor": 0.1},
}


class World:
    """Click rates near 0.05 to 0.4, where the best arm depends on the context."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.levels = self.random.uniform(-3, -0.5) + 0.5 * self.random.normal(size=len(ARMS))
        self.slopes = 0.7 * self.random.normal(size=(2, len(ARMS)))
        self.visitors = self.random.normal(size=(200_000, 2))
        rates = self.rates(self.visitors)
        self.values = dict(zip(ARMS, rates.mean(0), strict=True))
        self.values |= {"uniform": rates.mean(), "best rule": rates.max(1).mean()}

    def rates(self, contexts):
        return 1 / (1 + np.exp(-self.levels - contexts @ self.slopes))

    def readings(self, log):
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


def one_log(seed, rows, settings, path):
    """For each estimate: whether it held at all readings, at the last, and its last width."""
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
                    found[key] = holds and found.get(key, [True])[0], holds, high - low
    return found


def coverage(logs, rows, folder):
    print("| Logs | Estimate | Of | Held at all readings | At the last | Median width |")
    print("| --- | --- | --- | --- | --- | --- |")
    for number, (condition, settings) in enumerate(CONDITIONS.items()):
        seeds = range(number * logs, (number + 1) * logs)
        results = [one_log(seed, rows, settings, folder / f"{seed}.csv") for seed in seeds]
        for key in results[0]:
            always, last, width = np.array([each[key] for each in results]).T
            figures = f"{always.mean():.0%} | {last.mean():.0%} | {np.median(width):.3f}"
            print(f"| {condition} | {' | '.join(key)} | {figures} |", flush=True)


def segments(seed, rounds=30_000, groups=20, arms=8):
    """Rare clicks that come late, from groups of unequal size, each with a taste for few arms."""
    random = np.random.default_rng(seed)
    noise, sizes = random.normal(size=(rounds, 6))[:, :2], 1 / np.arange(1, groups + 1)
    group = random.choice(groups, rounds, p=sizes / sizes.sum())
    tastes = 0.9 * random.normal(size=(groups, arms)) * (random.random((groups, arms)) < 0.25)
    logits = tastes - 3 + 0.7 * random.normal(size=(groups, 1)) + 0.2 * random.normal(size=arms)
    rates, waits = 1 / (1 + np.exp(-logits[group])), random.exponential(100, rounds).astype(int)
    return np.c_[noise, np.eye(groups)[group]], rates, random.random(rates.shape) < rates, waits


def lifts(seeds, folder):
    print("\n| Seed | True lift | Estimate | 95% interval |\n| --- | --- | --- | --- |")
    for seed in seeds:
        contexts, rates, clicks, waits = segments(seed)
        path, due, gains = folder / f"segments{seed}.csv", defaultdict(list), []
        with Bandit(range(rates.shape[1]), floor=0.1, seed=seed, log=path) as bandit:
            for turn, context in enumerate(contexts):
                decision = bandit.choose(context)
                gains.append(rates[turn, decision.arm] - rates[turn].mean())
                due[turn + waits[turn]].append((decision.id, clicks[turn, decision.arm]))
                for id, click in due.pop(turn, ()):
                    bandit.learn(id, click)
        value, low, high, *_ = lift(read_log(path))
        print(
            f"| {seed} | {np.mean(gains):.4f} | {value:.4f} | {low:.4f} to {high:.4f} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=50, help="in each of four conditions")
    parser.add_argument("--rows", type=int, default=1_500, help="a multiple of 500")
    parser.add_argument("--runs", type=int, default=20, help="of the lift on `segments`")
    options, start = parser.parse_args(), time.process_time()
    warnings.simplefilter("ignore", LogWarning)
    with tempfile.TemporaryDirectory() as folder:
        if options.logs:
            coverage(options.logs, options.rows, Path(folder))
        lifts(range(options.runs), Path(folder))
    print(f"\n{time.process_time() - start:.0f} s of processor time")


if __name__ == "__main__":
    main()
