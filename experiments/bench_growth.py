"""How time and memory grow with ten times the rounds, maps, arms, rows and waiting decisions."""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import default_problems
import digit_rows
import numpy as np
import psutil
import timing
from regret import MakePolicy, regrets

from torchbandits import Bandit
from torchbandits.environments import Legendre
from torchbandits.policies.selection import ALEXP, Evidence

EARLY, LATE, TIMED = 10_000, 100_000, 200
DEGREES = {1_140: 19, 10_660: 40}  # by the number of maps of three terms
BATCH = 1_000


def decide(bandit: Bandit, rows: Iterator, count: int) -> None:
    for context, rewards in itertools.islice(rows, count):
        decision = bandit.choose(context)
        bandit.learn(decision.id, rewards[decision.arm])


def rounds(arguments: argparse.Namespace) -> str:
    """On N2. A copy stays at the early round, so that both can be timed in turns."""
    x, _, rewards = default_problems.rare_clicks(np.random.default_rng(0), LATE)
    bandit, rows = Bandit(range(10), seed=0), itertools.cycle(list(zip(x, rewards, strict=True)))
    decide(bandit, rows, EARLY)
    with tempfile.TemporaryDirectory() as folder:
        bandit.save(path := Path(folder, "early.safetensors"))
        early = Bandit.load(path)
    sizes = [psutil.Process().memory_info().rss]
    decide(bandit, rows, LATE - EARLY)
    sizes.append(psutil.Process().memory_info().rss)
    measure = partial(timing.measure, repeats=1, warmups=0, clock=arguments.clock)
    turns = [
        [measure(partial(decide, each, rows, TIMED)).seconds / TIMED for each in (early, bandit)]
        for _ in range(3 * arguments.repeats)
    ]
    seconds = map(statistics.median, zip(*turns, strict=True))
    lines = [
        [f"{at:,}", timing.duration(time), f"{size / timing.MEGABYTE:.0f} MB"]
        for at, time, size in zip((EARLY, LATE), seconds, sizes, strict=True)
    ]
    return timing.markdown_table(["Round", "Takes", "The process"], lines)


def sizes(arguments: argparse.Namespace) -> str:
    log = digit_rows.uniform_log(50_000)
    contexts = np.array([context for context, *_ in log[:BATCH]])

    def with_maps(policy: MakePolicy, count: int) -> None:
        regrets(policy, Legendre(degree=DEGREES[count], terms=3, runs=10), arguments.device)

    def with_arms(count: int) -> None:
        random = np.random.default_rng(0)
        clicks = (random.random(count) < 0.05 for _ in contexts)
        decide(Bandit(range(count), seed=0), zip(contexts, clicks, strict=True), BATCH)

    def with_rows(count: int) -> None:
        Bandit(range(10), seed=0).warm_start(log[:count])

    def with_waiting(count: int) -> None:
        bandit = Bandit(range(10), seed=0)
        for _ in range(count // BATCH):
            bandit.choose_batch(contexts)

    cases = {
        "maps, under `evidence`": (partial(with_maps, Evidence), *DEGREES),
        "maps, under `alexp`": (partial(with_maps, ALEXP), *DEGREES),
        "arms": (with_arms, 30, 300),
        "rows of `warm_start`": (with_rows, 5_000, 50_000),
        "decisions that wait": (with_waiting, 10_000, 100_000),
    }
    measure, lines = partial(timing.measure, repeats=1, warmups=0, clock=arguments.clock), []
    for name, (work, *counts) in cases.items():
        jobs = [partial(work, count) for count in counts]
        jobs[0]()  # loads the kernels
        memory = "{:.0f} to {:.0f} MB".format(*map(timing.peak_megabytes, jobs))
        turns = [[measure(job).seconds for job in jobs] for _ in range(arguments.repeats)]
        small, large = map(statistics.median, zip(*turns, strict=True))
        times, ratio = " to ".join(map(timing.duration, (small, large))), f"{large / small:.1f}×"
        lines.append(["{:,} to {:,} {}".format(*counts, name), times, ratio, memory])
    return timing.markdown_table(["From", "Time", "Ratio", "Memory added"], lines)


def saved(arguments: argparse.Namespace) -> str:
    bandit = Bandit(range(10), seed=0)
    digit_rows.decide(bandit, iter(digit_rows.digits()), 11)
    with tempfile.TemporaryDirectory() as folder:
        bandit.save(path := Path(folder, "bandit.safetensors"))
        return f"Saved after 11 rewards on digits: {path.stat().st_size / timing.MEGABYTE:.2f} MB"


if __name__ == "__main__":
    tables = {table.__name__: table for table in (rounds, sizes, saved)}
    timing.print_tables(timing.parser(__doc__), tables)
