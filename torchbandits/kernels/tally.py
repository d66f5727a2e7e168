"""`policies.selection.stacking.rule` and `tally`, which explain each term.

A tally is `(overall, by_arm, facts)`, of `[runs, entries]`, `[runs, entries, arms]` and `[facts]`.
"""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels import constants as c
from torchbandits.kernels.constants import MEMORIES  # in this form the cache follows the file
from torchbandits.kernels.jit import bare_kernel, helper

Tally = tuple[ndarray, ndarray, ndarray]


@bare_kernel
def choose(tally: Tally, found: ndarray, available: ndarray, out: ndarray) -> None:
    """`out` gets probabilities, scores, lows and highs. `available` may have no runs."""
    for run in range(found.shape[1]):
        _score_arms(tally, run, found[0, run], found[1, run], out)
        chances = out[0, run]
        for arm in range(len(chances) * (len(available) > 0)):
            if not available[min(run, len(available) - 1), arm]:
                chances[arm] = -np.inf
        _share_best(chances)


@helper
def _share_best(scores: ndarray) -> None:
    best, ties = -np.inf, 0
    for score in scores:
        best = max(best, score)
    for score in scores:
        ties += score == best
    for arm in range(len(scores)):
        scores[arm] = (scores[arm] == best) / ties


@helper
def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@helper
def _noise(overall: ndarray, facts: ndarray) -> float:
    return facts[c.KNOWN_NOISE] or math.sqrt(overall[c.SQUARES] / max(overall[c.COUNT], 1.0))


@helper
def _score_arms(tally: Tally, run: int, means: ndarray, spreads: ndarray, out: ndarray) -> None:
    overall, by_arm, facts = tally[0][run], tally[1][run], tally[2]
    arms, noise, binary, many = (
        len(means),
        _noise(overall, facts),
        facts[c.BINARY],
        facts[c.MANY_ARMS],
    )
    gap, variances, widest = 1 - arms * overall[c.CENTRE], 0.0, 1e-12
    for arm in range(arms):
        gap -= means[arm]
        variances += spreads[arm] ** 2 + 1e-4
        widest = max(widest, spreads[arm])
    sums_to_one = max(facts[c.EXCLUSIVE], _clamp(1.5 - 4 * abs(overall[c.TOTAL] - 1), 0.0, 1.0))
    sums_to_one *= binary * facts[c.PER_ARM] * (1 - many)
    damping = (1 - sums_to_one * (1 - _clamp(gap + 0.3, 0.1, 1.0))) * (1 - many)
    discovery = facts[c.EXCLUSIVE] * (c.DISCOVERY + many * (c.DISCOVERY_AMONG_MANY - c.DISCOVERY))
    rate = (overall[c.PAID] + 1) / (overall[c.CLOCK] + 2)
    rarity = max(1 - rate / c.RARE, 0.0)
    rivals = arms if facts[c.PER_ARM] else min(arms, c.MOST_RIVALS)
    for arm in range(arms):
        mean, spread = overall[c.CENTRE] + means[arm], spreads[arm]
        pulls, wins = by_arm[c.PULLS, arm], by_arm[c.WINS, arm]
        count = pulls + 1 if facts[c.PER_ARM] else max(pulls + 1, 1 / max(spread**2, 1e-30))
        neglect = math.log(max((overall[c.CLOCK] + 1) / (rivals * count), 1.0)) / count
        lasting, own, further = math.sqrt(neglect), noise, 0.0
        if binary:
            hopeful = _clamp((mean + noise * (spread + lasting) / 2) / rate, 0.25, 4.0)
            own *= math.sqrt(1 + rarity * (hopeful - 1))
            untried = wins == 0 and pulls < c.PATIENCE * arms
            spread_bonus = spread * (c.UNPAID if untried else 1) * damping
            lasting *= damping / 2 if facts[c.EXCLUSIVE] else 1
        else:
            if not facts[c.KNOWN_NOISE]:
                own = max(own, math.sqrt((by_arm[c.OWN_SQUARES, arm] + 4 * own**2) / (pulls + 4)))
                further = neglect * (c.SKEW if wins else c.UNVARIED_SKEW)
            spread_bonus = min(spread, 1 / math.sqrt(pulls + 1))
            further += spread - spread_bonus
        patience = min(c.PATIENCE * arms * (1 + wins) / (pulls + 1), 1.0)
        bonus = own * (math.sqrt(spread_bonus**2 + lasting**2) + further)
        bonus += discovery * patience * spread / widest / math.sqrt(1 + wins)
        bonus += (by_arm[c.TRIAL, arm] > 0) * by_arm[c.WITHHELD, arm] / (pulls + 1)
        missing = sums_to_one * gap * (spread**2 + 1e-4) / variances
        out[0, run, arm] = means[arm] + missing + facts[c.EXPLORATION] * bonus
        width = c.BOUND * (own or 1.0) * spread
        for part, value in enumerate((mean, mean - width, mean + width)):
            out[part + 1, run, arm] = _clamp(value, 0.0, 1.0) if binary else value


@bare_kernel
def prepare(tally: Tally, lesson: ndarray) -> None:
    """Turn the rewards in `lesson[1]` into targets, and put the noise's deviations after them."""
    facts = tally[2]
    for run in range(lesson.shape[1]):
        overall, by_arm = tally[0][run], tally[1][run]
        arm, reward = int(lesson[0, run]), lesson[1, run]
        varied = by_arm[c.PULLS, arm] > 0 and reward != by_arm[c.LAST, arm]
        by_arm[c.WINS, arm] += reward if facts[c.BINARY] else varied
        by_arm[c.LAST, arm] = reward
        overall[c.PAID] += reward
        target = whole = reward - overall[c.CENTRE]
        if not (facts[c.BINARY] or facts[c.KNOWN_NOISE]):
            if overall[c.REACH] > 0:
                target = _clamp(whole, -c.CLIP * overall[c.REACH], c.CLIP * overall[c.REACH])
            overall[c.REACH] = max(overall[c.REACH], abs(whole))
        by_arm[c.TRIAL, arm] = max(by_arm[c.TRIAL, arm] - 1, 0.0)
        if whole > target:
            by_arm[c.WITHHELD, arm], by_arm[c.TRIAL, arm] = whole - target, c.TRIAL_PLAYS
        lesson[1, run], lesson[2, run] = target, _noise(overall, facts)


@bare_kernel
def record(
    tally: Tally, record: tuple[ndarray, ...], lesson: ndarray, forecasts: ndarray, limits: ndarray
) -> None:
    """`Weights.record` and then `Tally.record`. It overwrites the agents' means with errors."""
    shares, members, products, losses = record
    for run in range(lesson.shape[1]):
        errors, error, variance, excess = forecasts[0, run], 0.0, 0.0, lesson[1, run]
        for agent in range(len(errors)):
            excess -= shares[0, run, agent] * min(errors[agent], limits[1])
            errors[agent] = lesson[1, run] - _clamp(errors[agent], limits[0], limits[1])
            losses[run, agent] += errors[agent] ** 2
            error += shares[0, run, agent] * errors[agent]
            variance += shares[0, run, agent] * forecasts[1, run, agent]
        for i in range(members.shape[1]):
            for j in range(members.shape[1]):
                products[run, i, j] += errors[members[run, i]] * errors[members[run, j]]
        square, excess = error**2 / variance, excess / variance
        _count(tally, run, int(lesson[0, run]), square, excess, lesson[2, run])


@helper
def _count(tally: Tally, run: int, arm: int, square: float, excess: float, noise: float) -> None:
    overall, by_arm = tally[0][run], tally[1][run]
    overall[c.SQUARES] += square
    overall[c.COUNT] += 1
    overall[c.CLOCK] += 1
    by_arm[c.OWN_SQUARES, arm] += square
    by_arm[c.PULLS, arm] += 1
    for window, memory in enumerate(MEMORIES):
        at, keep = c.TRENDS + 2 * window, 1 - 1 / memory
        overall[at] = keep * overall[at] + excess + c.SLACK * noise
        overall[at + 1] = keep**2 * overall[at + 1] + (excess**2 + 2 * noise**2) / 3
        if overall[at] < -c.ALARM * math.sqrt(overall[at + 1]):
            overall[c.CHANGED] = 1
