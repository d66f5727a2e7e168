"""Stacking's choice, and its rounds of learning, in one call each.

`policies.selection.stacking` defines and explains all that is computed here. `held` is a list with
one entry, `Stacking.views`. Its dozens of arrays would otherwise be unpacked at every call.
"""

import math
from dataclasses import asdict
from typing import Any, NamedTuple, cast

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import allocating, helper, kernel, listed, subroutine
from torchbandits.kernels.lanes import LANES, largest, load, maximum, repeat, store, total
from torchbandits.kernels.logit import Lanes, clamp, exp
from torchbandits.kernels.processes import learn, predict, scratch_for
from torchbandits.kernels.processes import view as process_view
from torchbandits.kernels.trackers import (
    TrackerView,
    chance,
    common_part,
    fit_priors,
    own_part,
    track,
)

TINY = 1e-100
# What sums are for. Numba would compile a function again for each of Python's own integers.
MEANS, BOUNDS, ITEMS = cast(list[int], np.arange(3))
FIRST_RUN = cast(int, np.int64(0))


class MixtureArrays(NamedTuple):
    """A `Mixture` as the kernels see it."""

    weights: Any
    shares: Any
    leads: Any
    noise: Any
    level: Any
    level_variance: Any
    walks: Any
    walk_variances: Any
    walk_weights: Any
    priors: Any
    logistic: Any
    cuts: Any
    steps: Any
    walk_priors: Any
    owners: Any


class TallyArrays(NamedTuple):
    """A `Tally` as the kernels see it."""

    count: Any
    noise: Any
    centre: Any
    reach: Any
    total: Any
    rate: Any
    trust: Any
    pulls: Any
    wins: Any
    last: Any
    squares: Any
    idle: Any
    youth: Any
    risen: Any
    binary: bool
    samples_total: bool
    learns_noise: bool


class RoundArrays(NamedTuple):
    """A `FirstRounds` as the kernels see it."""

    played: Any
    arms: Any
    rewards: Any
    targets: Any


def _filled(kind: Any, module: Any, **given: Any) -> Any:
    parts = (given[name] if name in given else getattr(module, name) for name in kind._fields)
    return kind._make(part.numpy() if hasattr(part, "numpy") else part for part in parts)


def view(policy: Any) -> Any:
    """All state, as the kernels' first argument."""
    processes, trackers, numbers = [], [], asdict(policy.tuning)
    for block, part in policy.agents.each_block():
        if hasattr(block, "tracking"):
            facts = {"logistic": policy.tally.binary, "first": part.start}
            imagined = float(block.tracking.imagined_arms)
            trackers.append(_filled(TrackerView, block, imagined_arms=imagined, **facts))
        else:
            processes.append(process_view(block, part.start))
    tuning = np.array([tuple(numbers.values())], [(name, float) for name in numbers])
    mixture = _filled(MixtureArrays, policy.mixture, cuts=policy.mixture.cuts[1, 0])
    others = _filled(TallyArrays, policy.tally), _filled(RoundArrays, policy.first_rounds)
    return listed([(listed(processes), listed(trackers), mixture, *others, tuning)])


@kernel
def decide(held: Any, columns: ndarray, available: ndarray, out: ndarray) -> int:
    """`out` is `rule.choose`'s result. `available` may have no runs. Returns run 0's leader."""
    processes, trackers, mixture, tally, _, tuning = held[0]
    sums = np.empty((4, out.shape[2]))
    for run in range(out.shape[1]):
        rows = columns[min(run, len(columns) - 1)]
        _weigh(processes, trackers, mixture, tally, run, rows, BOUNDS, sums)
        _choose(tally, tuning[0], run, sums, available, BOUNDS, out)
    by_owner = np.zeros(mixture.owners[0] + 1)
    for agent in range(len(mixture.owners)):
        by_owner[mixture.owners[agent]] += mixture.weights[0, agent]
    leader = 0
    for owner in range(len(by_owner)):
        if by_owner[owner] > by_owner[leader]:
            leader = owner
    return leader


@kernel
def score_rows(held: Any, columns: ndarray, out: ndarray) -> None:
    """The first run's scores, `[rows, arms]`."""
    processes, trackers, mixture, tally, _, _ = held[0]
    sums, run = np.empty((4, out.shape[1])), FIRST_RUN
    for row in range(len(columns)):
        _weigh(processes, trackers, mixture, tally, run, columns[row], MEANS, sums)
        for arm in range(out.shape[1]):
            out[row, arm] = _limited(tally.centre[0] + sums[0, arm], tally.binary)


@kernel
def sum_items(held: Any, columns: ndarray, sums: ndarray) -> None:
    """`Stacking.item_sums` of the first run, `[4, items]`."""
    processes, trackers, mixture, tally, _, _ = held[0]
    _weigh(processes, trackers, mixture, tally, FIRST_RUN, columns, ITEMS, sums)


@kernel
def choose_items(held: Any, sums: ndarray, available: ndarray, out: ndarray) -> None:
    _, _, _, tally, _, tuning = held[0]
    _choose(tally, tuning[0], FIRST_RUN, sums, available, ITEMS, out)


@kernel
def teach(
    held: Any, columns: ndarray, arms: ndarray, rewards: ndarray, number: int, every: int
) -> None:
    """`Stacking._teach` for the rounds from `number` on, which are the first dimension."""
    processes, trackers, mixture, tally, first_rounds, tuning = held[0]
    found, c = np.empty((4, len(mixture.priors))), tuning[0]
    for turn in range(len(arms)):
        for run in range(arms.shape[1]):
            arm, reward = arms[turn, run], rewards[turn, run]
            rows = columns[turn, min(run, columns.shape[1] - 1)]
            row, target = rows[min(arm, len(rows) - 1)], _target(tally, c, run, reward)
            for block in processes:
                _teach_processes(block, mixture, run, row, arm, target, found)
            for block in trackers:
                _teach_trackers(block, mixture, tally, run, row, arm, target, found)
            _move_levels(mixture, tally, c, run, target, found)
            _reweigh(mixture, tally, c, run, arm, reward, target, found)
            _keep(first_rounds, number + turn - 1, run, row, arm, reward, target)
            if (number + turn) % every == 0:
                for block in trackers:
                    for model in range(len(block.columns)):
                        noise = mixture.noise[run, block.first + model * LANES :]
                        fit_priors(block, run, model, noise, TINY)
                if tally.samples_total:
                    sums = np.empty((4, tally.pulls.shape[1]))
                    _weigh(processes, trackers, mixture, tally, run, rows, MEANS, sums)
                    _record_total(tally, c, run, sums[0], every)


# Predictions.


@allocating
def _weigh(
    processes: Any,
    trackers: Any,
    mixture: Any,
    tally: Any,
    run: int,
    rows: ndarray,
    purpose: int,
    sums: ndarray,
) -> None:
    """`Agents.predict` and `Mixture.weigh` of one run. Agents of no share do no work."""
    for part in range(4):
        for arm in range(sums.shape[1]):
            sums[part, arm] = 0
    for block in processes:
        count = len(block.priors)
        if _any(mixture.shares[run], block.first, count):
            scratch = scratch_for(block), np.empty((2, count, sums.shape[1])), np.empty(count)
            _add_processes(block, mixture, tally.binary, run, rows, purpose, scratch, sums)
    for block in trackers:
        _add_trackers(block, mixture, tally, run, rows, purpose, sums)


@helper
def _any(shares: ndarray, first: int, count: int) -> bool:
    found = False
    for agent in range(first, first + count):
        found |= shares[agent] > 0
    return found


@helper
def _limited(value: float, binary: bool) -> float:
    return min(max(value, 0.0), 1.0) if binary else value


@subroutine
def _add_processes(
    block: Any,
    mixture: Any,
    binary: bool,
    run: int,
    rows: ndarray,
    purpose: int,
    scratch: Any,
    sums: ndarray,
) -> None:
    work, found, all_leads = scratch
    for model in range(len(block.columns)):
        first = block.first + block.starts[model]
        leads = all_leads[: block.starts[model + 1] - block.starts[model]]
        if not _any(mixture.shares[run], first, len(leads)):
            continue
        for p in range(len(leads)):
            leads[p] = mixture.leads[run, first + p] * (purpose != MEANS)
        predict(block, run, model, rows, leads, work, found)
        for p in range(len(leads)):
            share, lead = mixture.shares[run, first + p], leads[p] * mixture.noise[run, first + p]
            for arm in range(sums.shape[1]):
                mean = _limited(found[0, p, arm] + mixture.level[run, first + p], binary)
                sums[0, arm] += share * mean
                sums[1, arm] += share * mean * mean
                sums[2, arm] += lead * found[1, p, arm]
                sums[3, arm] += lead * mixture.level_variance[run, first + p]


@subroutine
def _add_trackers(
    block: Any, mixture: Any, tally: Any, run: int, rows: ndarray, purpose: int, sums: ndarray
) -> None:
    for model in range(len(block.columns)):
        at = run * len(mixture.priors) + block.first + model * LANES
        shares = load(mixture.shares, at, LANES)
        if largest(shares) <= 0:
            continue
        leads = load(mixture.leads, at, LANES) * load(mixture.noise, at, LANES)
        level = common = prior = shares
        for place in range(sums.shape[1]):
            row, arm = rows[min(place, len(rows) - 1)], place * (purpose != ITEMS)
            if place < len(rows):
                level, common, prior = common_part(block, run, model, row)
                level += load(mixture.level, at, LANES)
                common += load(mixture.level_variance, at, LANES)
            youth = tally.youth[run, arm] * (purpose != ITEMS)
            mean, own = own_part(block, run, model, arm, row, prior, tally.idle[run, arm], youth)
            mean, weights = mean + level, leads
            if block.logistic:
                mean, shrink = chance(mean, own + common)
                slope = shrink * mean * (1 - mean)
                weights = leads * slope * slope
            sums[0, place] += total(shares * mean)
            sums[1, place] += total(shares * mean * mean)
            sums[2, place] += total(weights * own)
            sums[3, place] += total(weights * common)


# The choice.


@subroutine
def _choose(
    tally: Any, c: Any, run: int, sums: ndarray, available: ndarray, purpose: int, out: ndarray
) -> None:
    """Until the estimates are written, `out` holds the arms' values, variances and spreads."""
    arms, noise, of_arms = sums.shape[1], tally.noise[run], purpose != ITEMS
    values, variances, spreads = out[0, run], out[1, run], out[2, run]
    lack, all_shares, widest = 1.0, 0.0, 0.0
    for arm in range(arms):
        variance = sums[2, arm] + c.disagreement * max(sums[1, arm] - sums[0, arm] ** 2, 0.0)
        if of_arms and c.imagined_rewards:
            usual = tally.squares[run, arm] / (noise + TINY) + c.imagined_rewards
            variance *= max(usual / (tally.pulls[run, arm] + c.imagined_rewards), 1.0)
            waited = tally.pulls[run, arm] / c.unvaried_plays
            variance *= 1 + c.unvaried / (1 + tally.wins[run, arm] ** 2 + waited**2)
        youth = tally.youth[run, arm] if of_arms else 0.0
        variances[arm] = variance
        spreads[arm] = math.sqrt(variance + TINY) * (1 + c.youth_bonus * youth)
        lack -= sums[0, arm]
        all_shares += variance + c.least_variance
        widest = max(widest, spreads[arm])
    trust, best = tally.trust[run] * of_arms, -np.inf
    bonus = c.exclusive_bonus * min(max(lack + c.settled, c.least_settled), 1.0)
    for arm in range(arms):
        value = sums[0, arm] + (1 - trust) * c.bonus * spreads[arm]
        if trust:
            wins = 1 + tally.wins[run, arm]
            patience = min(c.patience * arms * wins / (1 + tally.pulls[run, arm]), 1.0)
            discovery = c.discovery / widest * patience / math.sqrt(wins)
            shared = c.sharing * lack / all_shares * (variances[arm] + c.least_variance)
            value += trust * (shared + (bonus + discovery) * spreads[arm])
        values[arm] = value
        if _is_offered(available, run, arm):
            best = max(best, value)
    reach, whole = c.rise_width * math.sqrt(noise + TINY), 0.0
    for arm in range(arms):
        gap = best - values[arm]
        weight = (
            _tail(gap / ((c.width + trust * (c.exclusive_width - c.width)) * spreads[arm]))
            + c.least_chance
        )
        if of_arms:
            weight += c.rise_plays * tally.risen[run, arm] * _tail(gap / reach)
        values[arm] = weight * _is_offered(available, run, arm)
        whole += values[arm]
    for arm in range(arms):
        values[arm] /= whole
        between = max(sums[1, arm] - sums[0, arm] ** 2, 0.0)
        variance = sums[2, arm] + c.common_weight * sums[3, arm] + between
        score, width = tally.centre[run] + sums[0, arm], math.sqrt(variance) if noise > 0 else 1.0
        out[1, run, arm] = _limited(score, tally.binary)
        out[2, run, arm] = _limited(score - c.bound * width, tally.binary)
        out[3, run, arm] = _limited(score + c.bound * width, tally.binary)


@helper
def _is_offered(available: ndarray, run: int, arm: int) -> bool:
    return not len(available) or available[min(run, len(available) - 1), arm]


@helper
def _tail(z: float) -> float:
    return (1 / (1 + z * z / 4)) ** 2


# Learning.


@helper
def _target(tally: Any, c: Any, run: int, reward: float) -> float:
    whole, limit = reward - tally.centre[run], c.clip * tally.reach[run]
    if c.clip:
        tally.reach[run] = max(tally.reach[run], abs(whole))
    return min(max(whole, -limit), limit) if limit > 0 else whole


@helper
def _keep(
    rounds: Any, turn: int, run: int, row: ndarray, arm: int, reward: float, target: float
) -> None:
    if turn < len(rounds.arms):
        rounds.arms[turn, run], rounds.rewards[turn, run] = arm, reward
        rounds.targets[turn, run] = target
        for column in range(len(row)):
            rounds.played[turn, run, column] = row[column]


@allocating
def _teach_processes(
    block: Any, mixture: Any, run: int, row: ndarray, arm: int, target: float, found: ndarray
) -> None:
    count = len(block.priors)
    scratch, targets, out = scratch_for(block), np.empty(count), np.empty((2, count))
    for model in range(len(block.columns)):
        first = block.first + block.starts[model]
        count = block.starts[model + 1] - block.starts[model]
        for p in range(count):
            targets[p] = target - mixture.level[run, first + p]
        noise = mixture.noise[run, first + count - 1]
        learn(block, run, model, row, arm, targets, noise, scratch, out)
        for p in range(count):
            agent = first + p
            variance = out[1, p] + mixture.level_variance[run, agent]
            found[0, agent], found[1, agent] = mixture.level[run, agent] + out[0, p], variance
            found[2, agent], found[3, agent] = (targets[p] - out[0, p]) / variance, 1 / variance


@subroutine
def _teach_trackers(
    block: Any,
    mixture: Any,
    tally: Any,
    run: int,
    row: ndarray,
    arm: int,
    target: float,
    found: ndarray,
) -> None:
    agents, idle, youth = found.shape[1], tally.idle[run, arm], tally.youth[run, arm]
    for model in range(len(block.columns)):
        first = block.first + model * LANES
        at = run * agents + first
        level = load(mixture.level, at, LANES), load(mixture.level_variance, at, LANES)
        results = track(block, run, model, arm, row, target, level, idle, youth)
        for part in range(4):
            store(found, part * agents + first, LANES, results[part])


@helper
def _noise_rate(tally: Any, c: Any, run: int) -> float:
    return tally.learns_noise / min(tally.count[run] + 1 + c.imagined_clicks, c.memory)


@helper
def _grown(weights: Lanes, gains: Lanes, c: Any) -> Lanes:
    return weights * exp(clamp(gains, -c.largest_step, c.largest_step))


@subroutine
def _move_levels(mixture: Any, tally: Any, c: Any, run: int, target: float, found: ndarray) -> None:
    """Each agent's noise too."""
    (speeds, runs, agents), rate = mixture.walks.shape, _noise_rate(tally, c, run)
    for first in range(0, agents, LANES):
        count, at = min(agents - first, LANES), run * agents + first
        errors, noise = target - load(found, first, count), load(mixture.noise, at, count)
        squares = errors * errors / load(found, agents + first, count)
        noise += rate * (1 - load(mixture.logistic, first, count)) * (squares - noise)
        store(mixture.noise, at, count, noise)
        step = load(found, 2 * agents + first, count)
        curvature = load(found, 3 * agents + first, count)
        level, spread = load(mixture.level, at, count), load(mixture.level_variance, at, count)
        whole = new_level = new_spread = repeat(0, noise)
        for speed in range(speeds):
            place = speed * runs * agents + at
            walk, variance = (
                load(mixture.walks, place, count),
                load(mixture.walk_variances, place, count),
            )
            gap = walk - level
            gain = gap * (step - curvature * gap / 2) / (noise + TINY)
            weight = _grown(load(mixture.walk_weights, place, count), gain, c)
            whole += weight
            reach = variance / (1 + curvature * (variance - spread))
            gained = load(mixture.steps, speed * agents + first, count) * (1 - tally.trust[run])
            variance += gained - reach * curvature * variance
            store(mixture.walk_weights, place, count, weight)
            store(mixture.walks, place, count, walk + reach * (step - curvature * gap))
            store(mixture.walk_variances, place, count, variance)
        for speed in range(speeds):
            place = speed * runs * agents + at
            weight = load(mixture.walk_weights, place, count) / whole
            weight += c.level_share * (mixture.walk_priors[speed, 0, 0] - weight)
            store(mixture.walk_weights, place, count, weight)
            new_level += weight * load(mixture.walks, place, count)
            new_spread += weight * load(mixture.walk_variances, place, count)
        store(mixture.level, at, count, new_level)
        store(mixture.level_variance, at, count, new_spread)


@subroutine
def _reweigh(
    mixture: Any,
    tally: Any,
    c: Any,
    run: int,
    arm: int,
    reward: float,
    target: float,
    found: ndarray,
) -> None:
    weights, means, agents = mixture.weights[run], found[0], found.shape[1]
    mean = variance = whole = top = 0.0
    for agent in range(agents):
        means[agent] = _limited(means[agent], tally.binary)
        mean += weights[agent] * means[agent]
        variance += weights[agent] * found[1, agent]
    _record(tally, c, run, arm, reward, target - mean, variance)
    variance *= tally.noise[run]
    step = c.step / (variance + c.click_share * (mean * (1 - mean) - variance) + TINY)
    for first in range(0, agents, LANES):
        count = min(agents - first, LANES)
        gaps = load(means, first, count) - mean
        gains = gaps * (target - mean - c.solitude / 2 * gaps) * step
        grown = _grown(load(weights, first, count), gains, c)
        store(weights, first, count, grown)
        whole += total(grown)
    share = c.early_share / tally.count[run] + c.lasting_share
    for agent in range(agents):
        weights[agent] = (1 - share) / whole * weights[agent] + share * mixture.priors[agent]
        top = max(top, weights[agent])
    shares, leads, all_shares, all_leads = mixture.shares[run], mixture.leads[run], 0.0, 0.0
    for first in range(0, agents, LANES):
        count = min(agents - first, LANES)
        own = load(weights, first, count)
        above = maximum(own - c.least_for_mean * top, 0)
        ahead = maximum(own - load(mixture.cuts, first, count) * top, 0)
        store(shares, first, count, above)
        store(leads, first, count, ahead)
        all_shares += total(above)
        all_leads += total(ahead)
    for agent in range(agents):
        shares[agent] /= all_shares
        leads[agent] /= all_leads


@helper
def _record(
    tally: Any, c: Any, run: int, arm: int, reward: float, error: float, variance: float
) -> None:
    square, rate = error * error / variance, _noise_rate(tally, c, run)
    tally.noise[run] += rate * (square - tally.noise[run])
    tally.rate[run] += rate * (reward - tally.rate[run])
    tally.count[run] += 1
    if tally.binary:
        tally.wins[run, arm] += reward
    else:
        tally.wins[run, arm] += tally.pulls[run, arm] > 0 and reward != tally.last[run, arm]
        tally.last[run, arm] = reward
        tally.squares[run, arm] += square
    tally.pulls[run, arm] += 1
    evidence = c.rise * (error / math.sqrt(tally.noise[run] + TINY) - c.rise / 2) / variance
    risen, hazard = tally.risen[run], c.hazard / tally.risen.shape[1]
    odds = risen[arm] * math.exp(min(evidence, c.largest_step))
    risen[arm] = odds / (odds + 1 - risen[arm])
    for each in range(len(risen)):
        risen[each] = risen[each] * (1 - 2 * hazard) + hazard
        tally.idle[run, each] += 1
        tally.youth[run, each] *= 1 - 1 / c.youth_span
    tally.idle[run, arm] = 0


@helper
def _record_total(tally: Any, c: Any, run: int, means: ndarray, rewards: int) -> None:
    whole, start, rate = 0.0, c.total_start * len(means), tally.rate[run]
    for mean in means:
        whole += mean
    memory = min(tally.count[run] + start, c.total_memory)
    tally.total[run] += rewards / memory * (whole - tally.total[run])
    near = min(max(1.5 - abs(tally.total[run] - 1) / c.total_slack, 0.0), 1.0)
    skill = max(rate - 1 / len(means), 0.0) / (1 - 1 / len(means) + TINY)
    paying = min(max(skill / c.least_skill, 1 - tally.count[run] / (2 * start)), 1.0)
    foreseen = 2 - tally.noise[run] / (c.label_noise * rate * (1 - rate) + TINY)
    tally.trust[run] = max(near * paying**2, min(foreseen, 1.0))
