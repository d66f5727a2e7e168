"""Stacking's choice, and its rounds of learning, in one call each.

`policies.selection.stacking` defines and explains all that is computed here. `held` is the `view`
of a `Stacking`. It holds the scratch too, so no kernel allocates.
"""

import math
from dataclasses import asdict
from typing import Any, cast

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import helper, serial_kernel, subroutine
from torchbandits.kernels.lanes import LANES, largest, load, maximum, repeat, store, total
from torchbandits.kernels.logit import Lanes, clamp, exp
from torchbandits.kernels.packs import Pack, arrays_of
from torchbandits.kernels.processes import TILE, gather, learn, predict, prepare
from torchbandits.kernels.processes import view as view_processes
from torchbandits.kernels.trackers import chance, common_part, fit_priors, own_part, track
from torchbandits.kernels.trackers import view as view_trackers

TINY = 1e-100
# What sums are for. Numba would compile a function again for each of Python's own integers.
MEANS, BOUNDS, ITEMS = cast(list[int], np.arange(3))
FIRST_RUN = cast(int, np.int64(0))


def view(policy: Any) -> Pack:
    """All of a policy's state, shared with its tensors."""
    tally, processes, trackers = policy.tally, [], []
    for block, part in policy.agents.each_block():
        if hasattr(block, "tracking"):
            trackers.append(view_trackers(block, part.start))
        else:
            processes.append(view_processes(block, part.start))
    facts = {name: getattr(tally, name) for name in ("binary", "samples_total", "learns_noise")}
    return Pack(
        processes=processes,
        trackers=trackers,
        mixture=Pack(**arrays_of(policy.mixture)),
        tally=Pack(**arrays_of(tally), **facts),
        first_rounds=Pack(**arrays_of(policy.first_rounds)),
        tuning=Pack(**{name: float(value) for name, value in asdict(policy.tuning).items()}),
        found=np.zeros((4, len(policy.mixture.priors))),
        sums=np.zeros((TILE, policy.problem.arms, 4)),
        every_arm=np.ones(policy.problem.arms, bool),
        sweeps=np.zeros(1, np.int64),
        by_owner=np.zeros(len(policy.candidates)),
    )


@serial_kernel
def decide(held: Any, columns: ndarray, available: ndarray, out: ndarray) -> None:
    """`out` is `rule.choose`'s result. `available` may have no runs."""
    for run in range(out.shape[1]):
        offer = min(run, len(columns) - 1)
        mask = available[min(run, len(available) - 1)] if len(available) else held.every_arm
        _weigh(held, run, columns[offer : offer + 1], BOUNDS, held.sums)
        _choose(held, run, held.sums[0], mask, BOUNDS, out[:, run])


@serial_kernel
def decide_one(held: Any, columns: ndarray, available: ndarray, out: ndarray) -> int:
    """`decide` for one run, without its dimension. Returns the map that leads."""
    _weigh(held, FIRST_RUN, columns[None], BOUNDS, held.sums)
    _choose(held, FIRST_RUN, held.sums[0], available, BOUNDS, out)
    by_owner, leader = held.by_owner, 0
    for owner in range(len(by_owner)):
        by_owner[owner] = 0
    for agent, owner in enumerate(held.mixture.owners):
        by_owner[owner] += held.mixture.weights[0, agent]
    for owner, weight in enumerate(by_owner):
        leader = owner if weight > by_owner[leader] else leader
    return leader


@serial_kernel
def score_rows(held: Any, columns: ndarray, out: ndarray) -> None:
    """The first run's scores, `[rows, arms]`."""
    for row in range(len(columns)):
        if row % TILE == 0:
            _weigh(held, FIRST_RUN, columns[row : row + TILE], MEANS, held.sums)
        for arm in range(out.shape[1]):
            score = held.tally.centre[0] + held.sums[row % TILE, arm, 0]
            out[row, arm] = _limited(score, held.tally.binary)


@serial_kernel
def sum_items(held: Any, columns: ndarray, sums: ndarray) -> None:
    """`Stacking.item_sums` of the first run, `[items, 1, columns]` -> `[items, 1, 4]`."""
    for item in range(0, len(columns), TILE):
        _weigh(held, FIRST_RUN, columns[item : item + TILE], ITEMS, sums[item : item + TILE])


@serial_kernel
def choose_items(held: Any, sums: ndarray, available: ndarray, out: ndarray) -> None:
    _choose(held, FIRST_RUN, sums, available, ITEMS, out)


@serial_kernel
def teach(
    held: Any, columns: ndarray, arms: ndarray, rewards: ndarray, number: int, every: int
) -> None:
    """`Stacking._teach` for the rounds from `number` on, which are the first dimension."""
    for run in range(arms.shape[1]):
        offer = min(run, columns.shape[1] - 1)
        for turn in range(len(arms)):
            for block in held.processes:
                _look_ahead(block, run, columns[turn:], arms[turn:, run], number + turn)
            arm, reward = arms[turn, run], rewards[turn, run]
            _teach(held, run, columns[turn, offer], arm, reward, number + turn, every)


@serial_kernel
def teach_one(
    held: Any, columns: ndarray, arm: int, reward: float, number: int, every: int
) -> None:
    _teach(held, FIRST_RUN, columns, arm, reward, number, every)


# Predictions.


@subroutine
def _weigh(held: Any, run: int, columns: ndarray, purpose: int, sums: ndarray) -> None:
    """`Agents.predict` and `Mixture.weigh`. Agents of no share do no work.

    `columns` is `[rows, arms or 1, columns]`, up to a tile of rows, and `sums` `[rows, arms, 4]`.
    """
    held.sweeps[0] += 1
    count = len(columns) * sums.shape[1] * 4
    for at in range(0, count, LANES):
        store(sums, at, count - at, repeat(0, sums))
    for block in held.processes:
        for model in range(len(block.columns)):
            _add_processes(held, block, run, model, columns, purpose, sums)
    for block in held.trackers:
        for model in range(len(block.columns)):
            _add_trackers(held, block, run, model, columns, purpose, sums)


@helper
def _limited(value: float, binary: bool) -> float:
    return min(max(value, 0.0), 1.0) if binary else value


@helper
def _add_processes(
    held: Any, block: Any, run: int, model: int, columns: ndarray, purpose: int, sums: ndarray
) -> None:
    mixture, first, whole = held.mixture, block.first, 0.0
    agents = range(first + block.starts[model], first + block.starts[model + 1])
    for agent in agents:
        whole += mixture.shares[run, agent]
    leads = mixture.leads[run, first : first if purpose == MEANS else agents.stop]
    for step in range(sums.shape[1] if whole > 0 else 0):
        # Every other sweep goes backwards, and so starts with what is still in the cache.
        arm = sums.shape[1] - 1 - step if held.sweeps[0] & 1 else step
        for row in range(len(columns)):
            if step < columns.shape[1]:
                gather(block, run, model, columns[row, min(arm, columns.shape[1] - 1)], row)
            predict(block, run, model, arm, row, leads)
            for agent in agents:
                mean = block.means[agent - first] + mixture.level[run, agent]
                mean, share = _limited(mean, held.tally.binary), mixture.shares[run, agent]
                sums[row, arm, 0] += share * mean
                if purpose != MEANS:
                    lead = mixture.leads[run, agent] * mixture.noise[run, agent]
                    sums[row, arm, 1] += share * mean * mean
                    sums[row, arm, 2] += lead * block.variances[agent - first]
                    sums[row, arm, 3] += lead * mixture.level_variance[run, agent]


@helper
def _add_trackers(
    held: Any, block: Any, run: int, model: int, columns: ndarray, purpose: int, sums: ndarray
) -> None:
    mixture, tally = held.mixture, held.tally
    at = run * len(mixture.priors) + block.first + model * LANES
    level = common = prior = shares = load(mixture.shares, at, LANES)
    leads = load(mixture.leads, at, LANES) * load(mixture.noise, at, LANES)
    for row in range(len(columns) if largest(shares) > 0 else 0):
        for arm in range(sums.shape[1]):
            if arm < columns.shape[1]:
                level, common, prior = common_part(block, run, model, columns[row, arm])
                level += load(mixture.level, at, LANES)
                common += load(mixture.level_variance, at, LANES)
            youth = tally.youth[run, arm] * (purpose != ITEMS)
            mean, own = own_part(block, run, model, arm, prior, tally.idle[run, arm], youth)
            mean, weights = mean + level, leads
            if tally.binary:
                mean, shrink = chance(mean, own + common)
                slope = shrink * mean * (1 - mean)
                weights = leads * slope * slope
            sums[row, arm, 0] += total(shares * mean)
            if purpose != MEANS:
                sums[row, arm, 1] += total(shares * mean * mean)
                sums[row, arm, 2] += total(weights * own)
                sums[row, arm, 3] += total(weights * common)


# The choice.


@subroutine
def _choose(
    held: Any, run: int, sums: ndarray, available: ndarray, purpose: int, out: ndarray
) -> None:
    """Until the estimates are written, `out` holds the arms' values, variances and spreads."""
    tally, c = held.tally, held.tuning
    arms, noise, of_arms = len(sums), tally.noise[run], purpose != ITEMS
    values, variances, spreads = out[0], out[1], out[2]
    lack, all_shares, widest, mean_plays = 1.0, 0.0, 0.0, 1.0
    for arm in range(arms):
        variance = sums[arm, 2] + c.disagreement * max(sums[arm, 1] - sums[arm, 0] ** 2, 0.0)
        if of_arms and c.imagined_rewards:
            usual = tally.squares[run, arm] / (noise + TINY) + c.imagined_rewards
            variance *= max(usual / (tally.pulls[run, arm] + c.imagined_rewards), 1.0)
            waited = tally.pulls[run, arm] / c.unvaried_plays
            variance *= 1 + c.unvaried / (1 + tally.wins[run, arm] ** 2 + waited**2)
        mean_plays += tally.pulls[run, arm] / arms if of_arms else 0.0
        variances[arm] = variance
        spreads[arm] = math.sqrt(variance + TINY)
        lack -= sums[arm, 0]
        all_shares += variance + c.least_variance
        widest = max(widest, spreads[arm])
    trust, best = tally.trust[run] * of_arms, -np.inf
    bonus = c.exclusive_bonus * min(max(lack + c.settled, c.least_settled), 1.0)
    for arm in range(arms):
        neglect = math.log(1 + mean_plays / (1 + tally.pulls[run, arm])) if of_arms else 1.0
        value = sums[arm, 0] + (1 - trust) * c.bonus * neglect * spreads[arm]
        if trust:
            wins = 1 + tally.wins[run, arm]
            patience = min(c.patience * arms * wins / (1 + tally.pulls[run, arm]), 1.0)
            discovery = c.discovery / widest * patience / math.sqrt(wins)
            shared = c.sharing * lack / all_shares * (variances[arm] + c.least_variance)
            value += trust * (shared + (bonus + discovery) * spreads[arm])
        values[arm] = value
        if available[arm]:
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
        values[arm] = weight * available[arm]
        whole += values[arm]
    for arm in range(arms):
        values[arm] /= whole
        between = max(sums[arm, 1] - sums[arm, 0] ** 2, 0.0)
        variance = sums[arm, 2] + c.common_weight * sums[arm, 3] + between
        score, width = tally.centre[run] + sums[arm, 0], math.sqrt(variance) if noise > 0 else 1.0
        out[1, arm] = _limited(score, tally.binary)
        out[2, arm] = _limited(score - c.bound * width, tally.binary)
        out[3, arm] = _limited(score + c.bound * width, tally.binary)


@helper
def _tail(z: float) -> float:
    return (1 / (1 + z * z / 4)) ** 2


# Learning.


@subroutine
def _teach(
    held: Any, run: int, columns: ndarray, arm: int, reward: float, number: int, every: int
) -> None:
    mixture, tally, c, found = held.mixture, held.tally, held.tuning, held.found
    row, target = columns[min(arm, len(columns) - 1)], _target(tally, c, run, reward)
    for block in held.processes:
        _teach_processes(block, mixture, run, row, arm, number, target, found)
    for block in held.trackers:
        _teach_trackers(block, mixture, tally, run, row, arm, target, found)
    _move_levels(mixture, tally, c, run, target, found)
    _reweigh(mixture, tally, c, run, arm, reward, target, found)
    _keep(held.first_rounds, number - 1, run, row, arm, reward, target)
    if number % every:
        return
    for block in held.trackers:
        for model in range(len(block.columns)):
            fit_priors(block, run, model, mixture.noise[run, block.first + model * LANES :], TINY)
    if tally.samples_total:
        _weigh(held, run, columns[None], MEANS, held.sums)
        _record_total(tally, c, run, held.sums[0, :, 0], every)


@helper
def _look_ahead(block: Any, run: int, columns: ndarray, arms: ndarray, number: int) -> None:
    """Where the next round's dictionary is full, prepare that arm's later rounds with it.

    Its triangles are then fetched from memory once for them all. No result changes.
    """
    places, group = len(block.is_ready), arms[0] * block.per_arm
    offer, budget = min(run, columns.shape[1] - 1), block.rows.shape[3]
    for model in range(len(block.columns) if budget else 0):
        if block.sizes[run, group, model] < budget or block.is_ready[number % places, model]:
            continue
        for turn, arm in enumerate(arms[:places]):
            if arm * block.per_arm == group:
                row = columns[turn, offer, min(arm, columns.shape[2] - 1)]
                prepare(block, run, group, model, row, (number + turn) % places, 0.0, 0.0)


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


@helper
def _teach_processes(
    block: Any,
    mixture: Any,
    run: int,
    row: ndarray,
    arm: int,
    number: int,
    target: float,
    found: ndarray,
) -> None:
    level, targets = mixture.level[run, block.first :], block.targets
    for own in range(len(targets)):
        targets[own] = target - level[own]
    learn(block, run, row, arm, number, targets, mixture.noise[run, block.first :])
    for own, mean in enumerate(block.means):
        agent = block.first + own
        variance = block.variances[own] + mixture.level_variance[run, agent]
        found[0, agent], found[1, agent] = level[own] + mean, variance
        found[2, agent], found[3, agent] = (targets[own] - mean) / variance, 1 / variance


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
        results = track(block, run, model, arm, row, target, level, idle, youth, tally.binary)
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
        precision = 1 / (noise + TINY)
        for speed in range(speeds):
            place = speed * runs * agents + at
            walk, variance = (
                load(mixture.walks, place, count),
                load(mixture.walk_variances, place, count),
            )
            gap = walk - level
            gain = gap * (step - curvature * gap * 0.5) * precision
            weight = _grown(load(mixture.walk_weights, place, count), gain, c)
            whole += weight
            reach = variance / (1 + curvature * (variance - spread))
            gained = load(mixture.steps, speed * agents + first, count) * (1 - tally.trust[run])
            variance += gained - reach * curvature * variance
            store(mixture.walk_weights, place, count, weight)
            store(mixture.walks, place, count, walk + reach * (step - curvature * gap))
            store(mixture.walk_variances, place, count, variance)
        scale = 1 / whole
        for speed in range(speeds):
            place = speed * runs * agents + at
            weight = load(mixture.walk_weights, place, count) * scale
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
    for at in range(0, agents, LANES):
        gaps = load(means, at, agents - at) - mean
        gains = gaps * (target - mean - c.solitude / 2 * gaps) * step
        grown = _grown(load(weights, at, agents - at), gains, c)
        store(weights, at, agents - at, grown)
        whole += total(grown)
    share = c.early_share / tally.count[run] + c.lasting_share
    for at in range(0, agents, LANES):
        own = (1 - share) / whole * load(weights, at, agents - at)
        own += share * load(mixture.priors, at, agents - at)
        store(weights, at, agents - at, own)
        top = max(top, largest(own))
    _share_out(weights, mixture.cuts[0, 0], top, mixture.shares[run])
    _share_out(weights, mixture.cuts[1, 0], top, mixture.leads[run])


@subroutine
def _share_out(weights: ndarray, cuts: ndarray, top: float, out: ndarray) -> None:
    agents, whole = len(weights), 0.0
    for at in range(0, agents, LANES):
        above = maximum(load(weights, at, agents - at) - load(cuts, at, agents - at) * top, 0)
        store(out, at, agents - at, above)
        whole += total(above)
    for at in range(0, agents, LANES):
        store(out, at, agents - at, load(out, at, agents - at) * (1 / whole))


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
