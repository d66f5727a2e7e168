"""Regret of the default `Bandit` in traffic and on streams, beside peers tuned to each problem."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, mean
from typing import Any

import numba
import numpy as np
import real_data
import results
import timing
import traffic_problems
from bandit_peers import VowpalWabbit
from regret import cell
from traffic_problems import STREAMS, Traffic

from torchbandits import Bandit

HEADINGS = {"default": "`Bandit`", "peer": "Best peer", "vowpal": "Vowpal Wabbit"}

Play = Callable[[Traffic, int], np.ndarray]  # from a problem and a seed to the arms played


def one_by_one(traffic: Traffic, choose: Callable, learn: Callable) -> np.ndarray:
    """`choose(step, offered)` gives an arm and a ticket, and `learn` takes that and the reward."""
    arrivals, played = defaultdict(list), []
    for step, offered in enumerate(np.isfinite(traffic.means)):
        arm, ticket = choose(step, offered)
        reward = traffic.rewards.item(step, arm)
        heard = step + traffic.delays.item(step) + (0 if reward else traffic.miss_delay)
        arrivals[heard].append((ticket, reward))
        played.append(arm)
        for arrival in arrivals.pop(step, []):
            learn(*arrival)
    return np.array(played)


def default(traffic: Traffic, seed: int) -> np.ndarray:
    """It has no settings. Arms are added and removed as they come and go."""
    present = np.isfinite(traffic.means[0])
    bandit = Bandit(present.nonzero()[0].tolist(), reward=traffic.reward, seed=seed)

    def choose(step: int, offered: np.ndarray) -> tuple:
        if (changed := offered != present).any():
            new, gone = ((changed & now).nonzero()[0].tolist() for now in (offered, present))
            bandit.update_arms(add=new or None, remove=gone or None)
            present[:] = offered
        decision = bandit.choose(traffic.contexts[step])
        return decision.arm, decision.id

    return one_by_one(traffic, choose, bandit.learn)


def vowpal_wabbit(flags: str, traffic: Traffic, seed: int) -> np.ndarray:
    """Its plain explorer where all arms are always on offer, and else the one for sets of arms."""
    x, unit = _standardised(traffic.contexts), _unit(traffic)
    form = "--cb_explore_adf -q sa" if np.isnan(traffic.means).any() else "--cb_explore ARMS"
    peer = VowpalWabbit(traffic.means.shape[1], x.shape[1], seed, f"{form} {flags}")

    def choose(step: int, offered: np.ndarray) -> tuple:
        return peer.choose(x[step], offered), peer.last

    return one_by_one(traffic, choose, lambda ticket, reward: peer.reward(ticket, reward / unit))


def thompson(kept: float, traffic: Traffic, seed: int) -> np.ndarray:
    """It ignores the context, and keeps a share of its counts with each reward."""
    return _thompson(
        *_arrays(traffic), traffic.rewards / _unit(traffic), traffic.reward == "real", kept, seed
    )


def linear(setting: tuple, traffic: Traffic, seed: int) -> np.ndarray:
    """LinUCB or linear Thompson sampling, told the mean and the deviation of the rewards."""
    targets = (traffic.rewards - traffic.rewards.mean()) / traffic.rewards.std()
    is_labelled = traffic.means is traffic.rewards
    x = _standardised(traffic.contexts) if is_labelled else traffic.contexts
    x = np.ascontiguousarray(np.column_stack([np.ones(len(x)), x]))
    return _linear(*_arrays(traffic), np.ascontiguousarray(targets), x, *setting, seed)


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / x.std(0).clip(1e-9)


def _unit(traffic: Traffic) -> float:
    return float(traffic.rewards.std()) if traffic.reward == "real" else 1.0


def _arrays(traffic: Traffic) -> tuple[np.ndarray, np.ndarray]:
    """Which arms are on offer, and the round in which each one's reward would be heard."""
    soonest = np.arange(len(traffic.delays)) + traffic.delays
    heard = soonest[:, None] + traffic.miss_delay * (traffic.rewards == 0)
    return np.ascontiguousarray(np.isfinite(traffic.means)), np.ascontiguousarray(heard)


@numba.njit(cache=True)
def _post(inbox: np.ndarray, step: int, heard: int) -> None:
    """`inbox[0]` has the first decision that each round hears of, and `inbox[1]` the next one."""
    if heard < inbox.shape[1]:
        inbox[1, step], inbox[0, heard] = inbox[0, heard], step


@numba.njit(cache=True)
def _thompson(offered: Any, heard: Any, rewards: Any, real: bool, kept: float, seed: int) -> Any:
    np.random.seed(seed)
    rounds, arms = offered.shape
    plays, paid, played = np.zeros(arms), np.zeros(arms), np.empty(rounds, np.int64)
    inbox = np.full((2, rounds), -1)
    for step in range(rounds):
        best = -np.inf
        for arm in range(arms):
            if not offered[step, arm]:
                continue
            if real:
                value = np.random.normal(paid[arm] / (1 + plays[arm]), (1 + plays[arm]) ** -0.5)
            else:
                value = np.random.beta(1 + paid[arm], 1 + max(plays[arm] - paid[arm], 0))
            if value > best:
                best, played[step] = value, arm
        _post(inbox, step, heard[step, played[step]])
        past = inbox[0, step]
        while past >= 0:
            plays *= kept
            paid *= kept
            plays[played[past]] += 1
            paid[played[past]] += rewards[past, played[past]]
            past = inbox[1, past]
    return played


@numba.njit(cache=True, fastmath={"reassoc", "contract"})
def _linear(
    offered: Any,
    heard: Any,
    rewards: Any,
    x: Any,
    draws: bool,
    scale: float,
    penalty: float,
    kept: float,
    seed: int,
) -> Any:
    """With each reward, an arm keeps a share `kept` of its past and goes back to its prior."""
    np.random.seed(seed)
    (rounds, arms), width = offered.shape, x.shape[1]
    prior, sums = np.eye(width) * penalty, np.zeros((arms, width))
    prior[0, 0] = 1
    precisions, covariances = np.empty((arms, width, width)), np.empty((arms, width, width))
    precisions[:], covariances[:] = prior, np.linalg.inv(prior)
    played, inbox = np.empty(rounds, np.int64), np.full((2, rounds), -1)
    for step in range(rounds):
        best = -np.inf
        for arm in range(arms):
            centre = variance = 0.0
            for i in range(width * offered[step, arm]):
                gain = 0.0
                for j in range(width):
                    gain += covariances[arm, i, j] * x[step, j]
                centre += gain * sums[arm, i]
                variance += gain * x[step, i]
            luck = np.random.normal() if draws else 1 + 1e-6 * np.random.random()
            value = centre + scale * luck * max(variance, 0.0) ** 0.5
            if offered[step, arm] and value > best:
                best, played[step] = value, arm
        _post(inbox, step, heard[step, played[step]])
        past = inbox[0, step]
        while past >= 0:
            arm, row = played[past], x[past]
            sums[arm] = kept * sums[arm] + rewards[past, arm] * row
            if kept < 1:
                precisions[arm] = kept * precisions[arm] + (1 - kept) * prior + np.outer(row, row)
                covariances[arm] = np.linalg.inv(precisions[arm])
            else:
                gains = covariances[arm] @ row
                covariances[arm] -= np.outer(gains, gains / (1 + gains @ row))
            past = inbox[1, past]
    return played


def settings_of(contender: str, is_stream: bool) -> dict[str, Play]:
    if contender == "default":
        return {"": default}
    if contender == "vowpal":
        explorers = "--epsilon 0.02", "--epsilon 0.1"
        rates = ("-l 0.02", "-l 0.5", "-l 0.005 --power_t 0") + ("-l 0.1 --power_t 0",) * is_stream
        flags = map(" ".join, itertools.product(explorers, rates))
        return {each: partial(vowpal_wabbit, each) for each in flags}
    found: dict[str, Play] = {f"Thompson {k}": partial(thompson, k) for k in (1.0, 0.9999, 0.9995)}
    rules = [(False, 0.5), (False, 1.0), (False, 2.0), (True, 0.5), (True, 1.0)]
    others = [(10.0, 1.0), (300.0, 1.0)]
    if is_stream:
        rules, others = rules[:3], list(itertools.product((0.1, 1.0), (1.0, 0.995, 0.98, 0.9)))
    for (draws, scale), (penalty, kept) in itertools.product(rules, others):
        name = f"{'LinTS' if draws else 'LinUCB'} {scale} {penalty} {kept}"
        found[name] = partial(linear, (draws, scale, penalty, kept))
    return found


def best_setting(contender: str, make: Callable, seeds: range, is_stream: bool) -> dict:
    """Vowpal Wabbit is slow, so only its best setting on the first seed plays the others."""
    plays, regrets = settings_of(contender, is_stream), defaultdict(list)
    for seed in seeds:
        traffic = make(np.random.default_rng(seed))
        for name, play in plays.items():
            regrets[name].append(traffic.regret(play(traffic, seed)))
        best = min(plays, key=lambda name: sum(regrets[name]))
        if contender == "vowpal":
            plays = {best: plays[best]}
    return {"regrets": regrets[best], "setting": best}


def table(rows: dict[str, results.Row]) -> str:
    lines, ratios = [], {"peer": [], "vowpal": []}
    for problem, row in rows.items():
        found = {name: row[name]["regrets"] if name in row else [] for name in HEADINGS}
        lines.append([problem, *map(cell, found.values())])
        for name, kept in ratios.items():
            ratio = found["default"] and found[name] and mean(found["default"]) / mean(found[name])
            lines[-1].append(f"{ratio:.2f}" if ratio else "")
            if ratio and problem not in STREAMS:
                kept.append(ratio)
    means = [f"{geometric_mean(kept):.2f}" if kept else "" for kept in ratios.values()]
    lines.append(["Geometric mean, without the streams", "", "", "", *means])
    header = ["Problem", *HEADINGS.values(), "Over the peer", "Over Vowpal Wabbit"]
    return timing.markdown_table(header, lines)


def main() -> None:
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    results.add_options(options, HEADINGS)
    options.add_argument("--seed", type=int, default=0, help="the first; tune on 100 and up")
    options.add_argument("--runs", type=int, default=8, help="a stream has one")
    arguments = timing.parse(options)
    problems = traffic_problems.available(arguments.data)

    def measure(problem: str, contender: str) -> dict:
        is_stream = problem in STREAMS
        seeds = range(arguments.seed, arguments.seed + (1 if is_stream else arguments.runs))
        return best_setting(contender, problems[problem], seeds, is_stream)

    print(table(results.measured(problems, measure, arguments)))


if __name__ == "__main__":
    main()
