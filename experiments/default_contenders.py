"""The contenders of `bench_default.py`. Each takes a problem, and returns its runs' regrets.

Peers are given what `Bandit` has to find out as it goes: inputs that are scaled by the whole
table's statistics, real rewards that are standardised, and the best of several settings.
"""

import itertools
import math
import tempfile
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import pandas as pd
from bandit_peers import vowpal_workspace
from default_problems import Problem, Run

from torchbandits import Bandit

FINALISTS = 3  # settings that go on from the first quarter of the runs to all of them

# For each kind of problem: the ways to scale a peer's inputs, and LinUCB's bonuses and penalties.
SCALINGS = {"labels": ("0 to 1", "unit length"), "clicks": ("unit spread", "unit length")}
SCALINGS["real"] = SCALINGS["clicks"]
LINUCB_GRIDS = {
    "labels": ((0.1, 0.3, 1.0), (0.1, 1.0)),
    "clicks": ((0.1, 0.25, 0.5), (1.0, 30.0)),
    "real": ((0.5, 1.0, 2.0), (1.0, 30.0)),
}
VOWPAL_RATES = (0.03, 0.125, 0.5, 2, 8)
VOWPAL_EXPLORERS = {
    "squarecb": [f"--squarecb --gamma_scale {scale}" for scale in (100, 1_000, 10_000)],
    "regcb": [f"--regcbopt --mellowness {mellowness}" for mellowness in (0.001, 0.01, 0.1)],
    "cover": [
        f"--cover 4 --nounif --psi {psi} --cb_type {kind}"
        for psi, kind in ((0.01, "mtr"), (0.1, "mtr"), (0.1, "dr"))
    ],
}


class Result(NamedTuple):
    regrets: list[float]
    setting: tuple[Any, ...] = ()  # for a peer: the scaling of its inputs, and its own settings


def through_bandit(problem: Problem) -> Result:
    """The contexts as a user has them, one at a time."""
    regrets, reward = [], "real" if problem.kind == "real" else "binary"
    for run in problem.runs:
        bandit, played = Bandit(range(problem.arms), reward=reward, seed=run.seed), []
        for context, rewards in zip(run.contexts(), run.rewards, strict=True):
            decision = bandit.choose(context)
            bandit.learn(decision.id, rewards[decision.arm])
            played.append(decision.arm)
        regrets.append(run.regret(np.array(played)))
    return Result(regrets)


def thompson(problem: Problem) -> Result:
    """It ignores the context: Beta posteriors for rewards of 0 or 1, and Gaussians otherwise."""
    regrets = []
    for run in problem.runs:
        random, played = np.random.default_rng([run.seed, 1]), []
        pulls, totals = np.zeros((2, problem.arms))
        for rewards in _peer_rewards(problem, run):
            if problem.kind == "real":
                draws = random.normal(totals / (1 + pulls), 1 / np.sqrt(1 + pulls))
            else:
                draws = random.beta(1 + totals, 1 + pulls - totals)
            played.append(arm := draws.argmax())
            pulls[arm] += 1
            totals[arm] += rewards[arm]
        regrets.append(run.regret(np.array(played)))
    return Result(regrets)


def linucb(problem: Problem) -> Result:
    def play(run: Run, scaling: str, bonus: float, penalty: float) -> float:
        inputs, rewards = _with_intercept(run, scaling), _peer_rewards(problem, run)
        return run.regret(_linucb(inputs, np.ascontiguousarray(rewards), bonus, penalty, run.seed))

    grid = itertools.product(SCALINGS[problem.kind], *LINUCB_GRIDS[problem.kind])
    return _best(problem, play, list(grid))


@numba.njit(fastmath=True)
def _linucb(
    inputs: np.ndarray, rewards: np.ndarray, bonus: float, penalty: float, seed: int
) -> np.ndarray:
    """The arms that `bandit_peers.LinUCB` plays, compiled, since tuning takes many runs."""
    np.random.seed(seed)
    (rounds, arms), width = rewards.shape, inputs.shape[1]
    inverses = np.zeros((arms * width, width), np.float32)
    for row in range(arms * width):
        inverses[row, row % width] = 1 / penalty
    thetas, played = np.zeros((arms, width), np.float32), np.empty(rounds, np.int64)
    for step in range(rounds):
        x = inputs[step]
        directions = (inverses @ x).reshape(arms, width)
        means, variances = thetas @ x, np.maximum(directions @ x, 0)
        scores = means + bonus * np.sqrt(variances)
        played[step] = arm = np.random.choice(np.flatnonzero(scores == scores.max()))
        for i in range(width):
            gain = np.float32(directions[arm, i] / (1 + variances[arm]))
            thetas[arm, i] += gain * (rewards[step, arm] - means[arm])
            for j in range(width):
                inverses[arm * width + i, j] -= gain * directions[arm, j]
    return played


def _with_intercept(run: Run, scaling: str) -> np.ndarray:
    inputs = np.pad(_inputs(run, scaling), ((0, 0), (0, 1)), constant_values=1)
    return np.ascontiguousarray(inputs, np.float32)


def vowpal_wabbit(explorer: str, problem: Problem) -> Result:
    """Its own simulator reads every arm's cost, and shows the learner only that of its choice."""

    @cache
    def examples(run: Run, scaling: str) -> Path:
        path = Path(folder, f"{run.seed}-{scaling.replace(' ', '-')}")
        _write_examples(path, _inputs(run, scaling), -_peer_rewards(problem, run))
        return path

    def play(run: Run, scaling: str, flags: str, rate: float) -> float:
        costs, choices = -_peer_rewards(problem, run), Path(folder, "choices")
        words = f"--cbify {problem.arms} --cbify_cs --cb_explore_adf {flags} -l {rate}".split()
        if explorer == "regcb":
            words += [f"--cb_min_cost={costs.min()}", f"--cb_max_cost={costs.max()}"]
        files = "-d", str(examples(run, scaling)), "-p", str(choices)
        vowpal_workspace(f"{' '.join(words)} --random_seed {run.seed}", *files).finish()
        return run.regret(np.loadtxt(choices, dtype=int) - 1)

    # It rescales each input by itself, so only the choice between sparse and centred ones matters.
    scalings = SCALINGS[problem.kind][: 2 if problem.kind == "labels" else 1]
    grid = itertools.product(scalings, VOWPAL_EXPLORERS[explorer], VOWPAL_RATES)
    with tempfile.TemporaryDirectory() as folder:
        return _best(problem, play, list(grid))


def _write_examples(path: Path, inputs: np.ndarray, costs: np.ndarray) -> None:
    with path.open("w", encoding="ascii") as file:
        for x, row in zip(inputs.tolist(), costs.tolist(), strict=True):
            label = " ".join(f"{arm}:{cost:.5g}" for arm, cost in enumerate(row, 1))
            # Features named by bare numbers would share their weights across neighbouring arms.
            features = " ".join(f"x{i}:{value:.5g}" for i, value in enumerate(x) if value)
            file.write(f"{label} | {features}\n")


def _best(problem: Problem, play: Callable[..., float], settings: list[tuple]) -> Result:
    """All settings play the first quarter of the runs, and the finalists play the rest."""
    first = math.ceil(len(problem.runs) / 4)
    regrets = {one: [play(run, *one) for run in problem.runs[:first]] for one in settings}
    finalists = sorted(settings, key=lambda one: sum(regrets[one]))[:FINALISTS]
    for one in finalists:
        regrets[one] += [play(run, *one) for run in problem.runs[first:]]
    best = min(finalists, key=lambda one: sum(regrets[one]))
    return Result(regrets[best], best)


def _peer_rewards(problem: Problem, run: Run) -> np.ndarray:
    rewards = run.rewards
    return (rewards - rewards.mean()) / rewards.std() if problem.kind == "real" else rewards


@lru_cache(16)
def _inputs(run: Run, scaling: str) -> np.ndarray:
    """`[rounds, inputs]`: numbers and one-hot codes."""
    x = pd.get_dummies(pd.DataFrame(run.table)).astype("float32")
    x = x.fillna(x.mean()).to_numpy()
    if scaling == "0 to 1":
        return ((x - x.min(0)) / np.ptp(x, axis=0).clip(1e-6))[run.order]
    x = (x - x.mean(0)) / x.std(0).clip(1e-6)
    return (x / x.shape[1] ** 0.5 if scaling == "unit length" else x)[run.order]
