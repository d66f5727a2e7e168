"""Whole rounds of one UCB ECOLog agent on fixed arms: choosing, clicking and learning.

A group of runs plays all its rounds before the next begins, so its state stays in the cache. The
scores and the steps are those of a single round's kernels, which gives the same bits.

Among many arms only a few contend. A shortlist is `(columns, arms, spreads)` for each run of the
group: the `LANES` arms that last scored best, laid out as an offer, and the spreads that the others
had then. Those can only have shrunk since, so they rule the others out at O(dim) an arm.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from torchbandits.kernels.coverage import clear_group
from torchbandits.kernels.drawing import draw
from torchbandits.kernels.ecolog import OWN_ROWS, Certificate, Tally, learn_group
from torchbandits.kernels.gaussian import Belief
from torchbandits.kernels.groups import REWARD, prepare
from torchbandits.kernels.jit import helper, kernel, subroutine
from torchbandits.kernels.lanes import (
    LANES,
    bits,
    entry,
    largest,
    load,
    lowest_bit,
    maximum,
    repeat,
    store,
)
from torchbandits.kernels.mixture import Agents, Offer, best_arms

Shortlist = tuple[ndarray, ndarray, ndarray]

MANY_ARMS = 3 * LANES  # from which a shortlist saves time
MARGIN = 1e-3  # of a logit, by which an arm must be ruled out, against rounding


@kernel
def play(
    start: int,
    stop: int,
    chooser: tuple[Agents, Offer],
    learner: tuple[Belief, Certificate, Tally],
    arms: tuple[ndarray, ndarray, ndarray],
    uniform: tuple[ndarray, ndarray],
    watched: tuple[ndarray, ndarray],
    regret: ndarray,
) -> None:
    """`arms` are the features, click rates and best rates. `uniform` holds the numbers that draw
    the arms and the clicks, `[rounds, runs, 1]` and `[rounds, runs]`.

    `regret` is `[1 + rounds, runs]`, and each row becomes the one above plus a round's regret; NaN
    where no arm could be drawn. `watched` is θ* and `held`, for `clear_group` between the rounds,
    or has no runs.
    """
    (agents, offer), (belief, certificate, tally), (features, rates, best) = chooser, learner, arms
    (runs, count, dim), dtype, (truth, held) = features.shape, belief[0].dtype, watched
    x, table = np.empty((1, runs, dim), dtype), np.ones((4, 1, runs), dtype)
    samples, radii = (x, table, np.zeros((2, 1, runs), np.int64)), certificate[0].ravel()
    size, scratch = prepare(belief, OWN_ROWS)
    padded = offer[0].shape[1] * LANES
    scoring = np.empty(padded, dtype), np.zeros(padded, dtype), np.empty(padded, np.int64)
    scoring[1][count:] = -math.inf
    shortlist = (
        np.zeros((size, 1, dim, LANES), dtype),
        np.zeros((size, LANES), np.int64),
        np.empty((size, padded), dtype),
    )
    columns, chances = np.empty(dim * (dim + 1) * LANES, dtype), np.empty((1, count), dtype)
    played = np.empty(size, np.int64)
    for first in range(start, stop, size):
        last = min(first + size, stop)
        visit = first, last - first, len(x) - 1  # a literal 0 would compile the step once more
        shortlist[2].fill(math.inf)
        for turn in range(len(regret) - 1):
            if turn and len(held):
                clear_group(first, last - first, belief[0], belief[1], radii, truth, held, columns)
            luck = uniform[0][turn]
            if not _choose(visit, agents, offer[0], shortlist, scoring, luck, chances, played):
                regret[-1, first] = np.nan
                return
            for run in range(first, last):
                arm = played[run - first]
                for axis in range(dim):
                    x[0, run, axis] = features[run, arm, axis]
                table[REWARD, 0, run] = uniform[1][turn, run] < rates[run, arm]
                regret[turn + 1, run] = regret[turn, run] + max(best[run] - rates[run, arm], 0)
            learn_group(visit, belief, samples, certificate, tally, scratch)


@subroutine
def _choose(
    visit: Any,
    agents: Agents,
    columns: ndarray,
    shortlist: Shortlist,
    scoring: Any,
    uniform: ndarray,
    chances: ndarray,
    played: ndarray,
) -> bool:
    """Each run's arm. Returns False if a score is NaN."""
    (scores, barred, best), many = scoring, chances.shape[1] >= MANY_ARMS
    for lane in range(visit[1]):
        run = visit[0] + lane
        if many:
            few = scores[:LANES], barred, best
            ties = best_arms(agents, run, 0, shortlist[0], lane, few)
            if ties == 1 and _rules_out(agents, run, columns, shortlist[2][lane], scores[best[0]]):
                played[lane] = shortlist[1][lane, best[0]]
                continue
        ties = best_arms(agents, run, 0, columns, run, scoring)
        if ties == 0:
            return False
        played[lane] = best[0]
        if ties > 1:
            for arm in range(chances.shape[1]):
                chances[0, arm] = 1 / ties if scores[arm] >= scores[best[0]] else 0
            draw(chances, uniform[run : run + 1], played[lane : lane + 1])
        if many:
            _renew(agents, run, columns, shortlist, lane, scores)
    return True


@helper
def _means(agents: Agents, run: int, columns: ndarray, first: int) -> Any:
    """x·θ of the `LANES` arms from `first`."""
    _, groups, dim, _ = columns.shape
    start, means = (run * groups * LANES + first) * dim, repeat(0, columns)
    for axis in range(dim):
        means += entry(agents[0], run * dim + axis) * load(columns, start + axis * LANES, LANES)
    return means


@helper
def _bonus(agents: Agents, run: int) -> float:
    return math.sqrt(max(agents[3][min(run, len(agents[3]) - 1)], 0.0))


@helper
def _rules_out(agents: Agents, run: int, columns: ndarray, spreads: ndarray, top: float) -> bool:
    """Whether every arm outside the shortlist must score below `top`. A NaN says no."""
    bonus, below = _bonus(agents, run), 2**LANES - 1
    for first in range(0, len(spreads), LANES):
        bounds = _means(agents, run, columns, first) + bonus * load(spreads, first, LANES)
        below &= bits(bounds < top - MARGIN * (1 + abs(top)))
    return below == 2**LANES - 1


@helper
def _renew(
    agents: Agents, run: int, columns: ndarray, shortlist: Shortlist, lane: int, scores: ndarray
) -> None:
    """From the scores of all arms, which it overwrites."""
    spreads, bonus = shortlist[2][lane], _bonus(agents, run)
    for first in range(0, len(scores), LANES):
        bonuses = load(scores, first, LANES) - _means(agents, run, columns, first)
        store(spreads, first, LANES, bonuses / bonus)
    for place in range(LANES):
        tops = repeat(-math.inf, scores)
        for first in range(0, len(scores), LANES):
            tops = maximum(load(scores, first, LANES), tops)
        arm, top = 0, largest(tops)
        for first in range(0, len(scores), LANES):
            found = bits(load(scores, first, LANES) >= top)
            if found:
                arm = first + lowest_bit(found)
        shortlist[1][lane, place], scores[arm], spreads[arm] = arm, -math.inf, -math.inf
        for axis in range(columns.shape[2]):
            shortlist[0][lane, 0, axis, place] = columns[run, arm // LANES, axis, arm % LANES]
