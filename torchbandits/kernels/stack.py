"""Stacking's choice, and its rounds of learning, in one call each.

`held` is a list with one entry: a list of each block's state and form, the tally, the weights and
the limits. Its dozens of arrays would otherwise be checked and unpacked at every call.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import kernel
from torchbandits.kernels.processes import learn, score
from torchbandits.kernels.tally import choose, prepare, record


@kernel
def decide(held: Any, columns: ndarray, available: ndarray, means_only: bool, out: ndarray) -> None:
    """`out` is `[6, runs, arms]`, of zeros. It gets the four rows of `tally.choose`, and after them
    the weighted means and spreads. With `means_only`, the other rows stay 0."""
    blocks, tally, stack, limits = held[0]
    shares = stack[0]
    if means_only:
        shares = shares.copy()
        shares[1].fill(0)
    for state, form in blocks:
        score(state, form, columns, shares, limits, out[4:])
    if not means_only:
        choose(tally, out[4:], available, out[:4])


@kernel
def teach(held: Any, columns: ndarray, lessons: ndarray) -> None:
    """`columns` and `lessons` are `learn`'s, with the rounds as a first dimension."""
    blocks, tally, stack, limits = held[0]
    forecasts = np.empty(stack[0].shape)
    for turn in range(len(lessons)):
        prepare(tally, lessons[turn])
        for state, form in blocks:
            learn(state, form, columns[turn], lessons[turn], forecasts)
        record(tally, stack, lessons[turn], forecasts, limits)
