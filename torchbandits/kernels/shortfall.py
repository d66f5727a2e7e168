"""`Shortfall`'s sum over narrow agents, with no score kept beyond one agent's."""

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import kernel
from torchbandits.kernels.lanes import LANES, load, maximum, store
from torchbandits.kernels.mixture import Agents, best_arms


@kernel
def add_squares(
    start: int,
    stop: int,
    agents: Agents,
    columns: ndarray,
    shares: ndarray,
    scores: ndarray,
    out: ndarray,
) -> None:
    """`out` += Σ_j shares_j·(u_j − `scores`)₊², with u_j the upper bounds of agent j.

    `agents` and `columns` are as in `kernels.mixture`. `shares` is `[runs, models]`, and the others
    are `[runs, arms]`.
    """
    padded, (_, arms), models = columns.shape[1] * LANES, out.shape, shares.shape[1]
    upper = np.empty(padded, out.dtype)
    scratch = upper, np.zeros(padded, out.dtype), np.empty(padded, np.int64)
    for run in range(start, stop):
        for model in range(models):
            share = shares[run, model]
            if share == 0:
                continue
            offer = min(run, len(columns) - 1)
            best_arms(agents, run * models + model, model, columns, offer, scratch)
            for first in range(0, arms, LANES):
                place, count = run * arms + first, min(arms - first, LANES)
                gap = maximum(load(upper, first, LANES) - load(scores, place, count), 0)
                store(out, place, count, load(out, place, count) + share * gap * gap)
