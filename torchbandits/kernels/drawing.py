"""Drawing the arms to play, gathering their features, and paying clicks."""

import math

from numpy import ndarray

from torchbandits.kernels.jit import bare_kernel, helper
from torchbandits.kernels.lanes import (
    LANES,
    bits,
    entry,
    load,
    lowest_bit,
    prefetch,
    total,
    widened,
)


@bare_kernel
def draw(probabilities: ndarray, uniform: ndarray, out: ndarray) -> bool:
    """`policies.base.draw`. `uniform` is `[runs, 1]`. Returns False if a row has no mass."""
    rounded = probabilities.dtype.type  # as torch rounds, so that both draw the same
    for run in range(len(out)):
        _, mass = _first_to_reach(probabilities[run], rounded(math.inf))
        if not mass > 0:
            return False
        level = rounded(1 - uniform[run, 0]) * mass
        out[run], _ = _first_to_reach(probabilities[run], level)
    return True


@helper
def _first_to_reach(row: ndarray, level: float) -> tuple[int, float]:
    """The first choice whose cumulative sum reaches `level`, or else one above 0; and that sum."""
    choice, mass = 0, 0.0
    for first in range(0, len(row), LANES):
        chances = load(row, first, min(len(row) - first, LANES))
        positive = bits(chances > 0)
        if positive & (positive - 1):  # several: they may be passed over together
            after = mass + total(widened(chances))
            if row.dtype.type(after) < level:
                choice, mass, positive = first + lowest_bit(positive), after, 0
        while positive:
            choice = first + lowest_bit(positive)
            mass += row[choice]
            if row.dtype.type(mass) >= level:
                return choice, row.dtype.type(mass)
            positive &= positive - 1
    return choice, row.dtype.type(mass)


@bare_kernel
def gather(columns: ndarray, index: ndarray, arm: ndarray, out: ndarray) -> bool:
    """`offer.played(arm)[:, index]`, with `index` flat. Returns False if there is no such arm."""
    offers, arms, width = columns.shape
    for run in range(len(out)):
        if not 0 <= arm[run] < arms:
            return False
        prefetch(columns, (min(run, offers - 1) * arms + arm[run]) * width)
    for run in range(len(out)):
        start = (min(run, offers - 1) * arms + arm[run]) * width
        for place in range(len(index)):
            out[run, place] = entry(columns, start + index[place])
    return True


@bare_kernel
def pay_clicks(rates: ndarray, best: ndarray, arm: ndarray, uniform: ndarray, out: ndarray) -> bool:
    """Writes rewards and regrets to `out`, `[2, runs]`. Returns False if there is no such arm."""
    for run in range(len(rates)):
        if not 0 <= arm[run] < rates.shape[1]:
            return False
        rate = rates[run, arm[run]]
        out[0, run], out[1, run] = uniform[run] < rate, max(best[run] - rate, 0)
    return True
