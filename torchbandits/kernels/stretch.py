"""Whole rounds of one UCB ECOLog agent on fixed arms: choosing, clicking and learning.

A group of runs plays all its rounds before the next begins, so its state stays in the cache. The
scores and the steps are those of a single round's kernels, which gives the same bits.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchbandits.kernels.ecolog import Certificate, learn_group
from torchbandits.kernels.gaussian import Belief, means
from torchbandits.kernels.groups import Group, Samples, Scratch, prepare
from torchbandits.kernels.jit import helper, kernel, subroutine
from torchbandits.kernels.lanes import (
    LANES,
    bits,
    largest,
    load,
    lowest_bit,
    maximum,
    repeat,
    store,
)
from torchbandits.kernels.linalg import inner
from torchbandits.kernels.mixture import Agents, Ranking, best_arms, bonus_of, ranking_for

MANY_ARMS = 3 * LANES  # from which a shortlist saves time
MARGIN = 1e-3  # of a logit, by which an arm must be ruled out, against rounding


class Game(NamedTuple):
    features: ndarray  # `[runs, arms, dim]`
    columns: ndarray  # the same, as `kernels.mixture` takes them
    rates: ndarray  # of clicks, `[runs, arms]`
    best: ndarray  # `[runs]`
    tie_draws: ndarray  # uniform numbers, `[rounds, runs]`
    click_draws: ndarray


class Watch(NamedTuple):
    """Whether the sets hold θ* between the rounds. It has no runs if nobody asks."""

    truth: ndarray  # `[runs, dim]`
    distances: ndarray  # ‖θ* − θ‖²_W, `[runs]`
    held: ndarray


class Shortlist(NamedTuple):
    """For each run of a group, the `LANES` arms that last scored best.

    The spreads of the others can only have shrunk since, so they rule those out at O(dim) an arm.
    """

    columns: ndarray  # `[runs, 1, dim, LANES]`
    arms: ndarray  # `[runs, LANES]`
    spreads: ndarray  # `[runs, arms]`, padded; −∞ on the shortlist


@kernel
def play(
    start: int,
    stop: int,
    agents: Agents,
    learner: tuple[Belief, Certificate],
    game: Game,
    watch: Watch,
    regret: ndarray,
) -> None:
    """Each row of `regret`, `[1 + rounds, runs]`, becomes the one above plus a round's regret.

    The last holds NaN if no arm could be drawn.
    """
    (belief, rule), (runs, arms, dim), dtype = learner, game.features.shape, game.rates.dtype
    x, reward, weight = np.empty((runs, dim), dtype), np.empty(runs, dtype), np.ones(runs, dtype)
    samples = Samples(x, np.zeros(runs, np.int64), reward, weight, np.empty((2, runs), dtype))
    (size, scratch), ranking = prepare(belief), ranking_for(game.columns, arms)
    columns, listed = np.zeros((size, 1, dim, LANES), dtype), np.zeros((size, LANES), np.int64)
    spreads, played = np.empty((size, len(ranking.scores)), dtype), np.empty(size, np.int64)
    shortlist = Shortlist(columns, listed, spreads)
    for first in range(start, stop, size):
        group = first, min(stop - first, size)
        spreads.fill(math.inf)
        for turn in range(len(regret) - 1):
            if turn and len(watch.held):
                _follow(group, watch, x, rule.squared_radius, scratch)
            if not _choose(group, agents, game, turn, shortlist, ranking, played):
                regret[-1, first] = np.nan
                return
            for run in range(first, first + group[1]):
                arm = played[run - first]
                for axis in range(dim):
                    x[run, axis] = game.features[run, arm, axis]
                rate = game.rates[run, arm]
                reward[run] = game.click_draws[turn, run] < rate
                regret[turn + 1, run] = regret[turn, run] + max(game.best[run] - rate, 0)
            learn_group(group, belief, samples, rule, scratch)


@subroutine
def _follow(group: Group, watch: Watch, x: ndarray, beta: ndarray, last: Scratch) -> None:
    """Carry the distances over the last update, at O(dim), and clear `held` where they are long."""
    for lane in range(group[1]):
        run, step = group[0] + lane, last.step[lane]
        before = inner(watch.truth[run], x[run], x.shape[1]) - last.mean[lane]
        after = before - step * last.variance[lane]
        watch.distances[run] += last.curvature[lane] * after**2 - step * (before + after)
        watch.held[run] &= watch.distances[run] <= beta[run, 0]


@subroutine
def _choose(
    group: Group,
    agents: Agents,
    game: Game,
    turn: int,
    shortlist: Shortlist,
    ranking: Ranking,
    played: ndarray,
) -> bool:
    """Each run's arm. Returns False if a score is NaN."""
    many, (scores, _, best) = game.rates.shape[1] >= MANY_ARMS, ranking
    for lane in range(group[1]):
        run = group[0] + lane
        columns, spreads = game.columns[run], shortlist.spreads[lane]
        alone = many and best_arms(agents, run, 0, shortlist.columns[lane], ranking) == 1
        if alone and _rules_out(agents, run, columns, spreads, scores[best[0]]):
            played[lane] = shortlist.arms[lane, best[0]]
            continue
        ties = best_arms(agents, run, 0, columns, ranking)
        if ties == 0:
            return False
        tie = math.ceil((1 - game.tie_draws[turn, run]) * ties) - 1 if ties > 1 else 0
        played[lane] = best[tie]  # the arm that `draw` would give
        if many:
            _renew(agents, run, columns, shortlist, lane, scores)
    return True


@helper
def _rules_out(agents: Agents, run: int, columns: ndarray, spreads: ndarray, top: float) -> bool:
    """Whether every arm outside the shortlist must score below `top`. A NaN says no."""
    bonus, dim, below = bonus_of(agents, run), columns.shape[1], 2**LANES - 1
    for group in range(len(columns)):
        bounds = means(agents.mean, run * dim, columns[group], dim)
        bounds += bonus * load(spreads, group * LANES, LANES)
        below &= bits(bounds < top - MARGIN * (1 + abs(top)))
    return below == 2**LANES - 1


@subroutine
def _renew(
    agents: Agents, run: int, columns: ndarray, shortlist: Shortlist, lane: int, scores: ndarray
) -> None:
    """From the scores of all arms, which it overwrites."""
    spreads, bonus, dim = shortlist.spreads[lane], bonus_of(agents, run), columns.shape[1]
    for group in range(len(columns)):
        mean = means(agents.mean, run * dim, columns[group], dim)
        store(spreads, group * LANES, LANES, (load(scores, group * LANES, LANES) - mean) / bonus)
    for place in range(LANES):
        tops = repeat(-math.inf, scores)
        for first in range(0, len(scores), LANES):
            tops = maximum(load(scores, first, LANES), tops)
        arm, top = 0, largest(tops)
        for first in range(0, len(scores), LANES):
            found = bits(load(scores, first, LANES) >= top)
            if found:
                arm = first + lowest_bit(found)
        shortlist.arms[lane, place], scores[arm], spreads[arm] = arm, -math.inf, -math.inf
        for axis in range(dim):
            shortlist.columns[lane, 0, axis, place] = columns[arm // LANES, axis, arm % LANES]
