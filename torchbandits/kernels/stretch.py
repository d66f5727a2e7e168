"""Whole rounds of one UCB ECOLog agent on fixed arms: choosing, clicking and learning.

A group of runs plays all its rounds before the next begins, so its state stays in the cache. Each
step is the kernel that a single round calls, which gives the same bits.
"""

import numpy as np
from numpy import ndarray

from torchbandits.kernels.coverage import clear_misses
from torchbandits.kernels.drawing import draw, gather, pay_clicks
from torchbandits.kernels.ecolog import OWN_ROWS, Certificate, Tally, learn_group
from torchbandits.kernels.gaussian import Belief
from torchbandits.kernels.groups import REWARD, prepare
from torchbandits.kernels.jit import kernel
from torchbandits.kernels.mixture import Agents, Offer, mix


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
    where no arm could be drawn. `watched` is θ* and `held`, for `clear_misses` between the rounds,
    or has no runs.
    """
    (agents, offer), (belief, certificate, tally), (features, rates, best) = chooser, learner, arms
    (runs, count, dim), dtype, (truth, held) = features.shape, belief[0].dtype, watched
    chances, whole = np.empty((runs, 1, count), dtype), np.ones((runs, 1))
    x, table = np.empty((1, runs, dim), dtype), np.ones((4, 1, runs), dtype)
    samples, by_run = (x, table, np.zeros((2, 1, runs), np.int64)), chances.reshape(runs, count)
    means, factors = belief[0].reshape(runs, dim), belief[1].reshape(runs, dim, dim)
    radii, no_estimates, no_mass = certificate[0].ravel(), np.empty((0, 0), dtype), np.empty((0, 0))
    size, scratch = prepare(belief, OWN_ROWS)
    played, paid = np.empty(size, np.int64), np.empty((2, size), dtype)
    for first in range(start, stop, size):
        last = min(first + size, stop)
        group, arm = slice(first, last), played[: last - first]
        visit = first, last - first, len(x) - 1  # a literal 0 would compile the step once more
        for turn in range(len(regret) - 1):
            if turn and len(held):
                clear_misses(means[group], factors[group], radii[group], truth[group], held[group])
            by_run[group].fill(0)
            mix(first, last, agents, offer, whole, 0.0, no_estimates, chances, no_mass)
            if not draw(by_run[group], uniform[0][turn][group], arm):
                regret[-1, first] = np.nan
                return
            gather(features[group], agents[2][0], arm, x[0][group])
            pay_clicks(rates[group], best[group], arm, uniform[1][turn][group], paid)
            for run in range(first, last):
                table[REWARD, 0, run] = paid[0, run - first]
                regret[turn + 1, run] = regret[turn, run] + paid[1, run - first]
            learn_group(visit, belief, samples, certificate, tally, scratch)
