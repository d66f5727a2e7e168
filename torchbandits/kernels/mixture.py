"""Mixtures of the arms that narrow UCB agents play, with no score kept beyond one agent's.

Agents are `(mean, factor, index, bonus²)`: `[runs·models, 1, dim]`, `[runs·models, 1, dim, dim]`,
each map's columns `[models, dim]`, and `[runs·models or 1]`. An offer is `(columns, available)`:
`[runs or 1, arms / LANES, columns, LANES]` with zeros after the last arm, and `[runs or 1, arms]`.

One problem is one part of one run's maps. The parts do not depend on the number of threads.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from torchbandits.kernels.best_arms import Agents, best_arms
from torchbandits.kernels.jit import helper, kernel
from torchbandits.kernels.lanes import (
    LANES,
    load,
    store,
)

Offer = tuple[ndarray, ndarray]

NEGLIGIBLE = -60.0  # the log of a share too small to matter


@kernel
def mix(
    start: int,
    stop: int,
    agents: Agents,
    offer: Offer,
    weights: ndarray,
    rate: float,
    estimates: ndarray,
    out: ndarray,
    log_mass: ndarray,
) -> None:
    """Σ_j weights_j·p_j over each part. `weights` is `[runs, models]`, `out` `[runs, parts, arms]`.

    If `log_mass`, `[runs, parts]`, has any runs, the shares are softmax(rate·weights) instead, and
    it takes the log of their divisor. If `estimates`, `[runs, arms]`, has any runs, each agent's
    weight first gains the estimate of what it plays.
    """
    padded = offer[0].shape[1] * LANES
    scratch = np.zeros(2 * padded + LANES, out.dtype)
    scratch = scratch[-scratch.ctypes.data % 64 // scratch.itemsize :]  # on a cache line
    scores, barred, best = (
        scratch[:padded],
        scratch[padded : 2 * padded],
        np.empty(padded, np.int64),
    )
    for problem in range(start, stop):
        run, part = divmod(problem, out.shape[1])
        if problem == start or len(offer[1]) > 1:
            _bar(barred, offer[1], min(run, len(offer[1]) - 1))
        _mix_part(
            run,
            part,
            agents,
            offer[0],
            (scores, barred, best),
            weights,
            rate,
            estimates,
            out,
            log_mass,
        )


@helper
def _bar(barred: ndarray, available: ndarray, run: int) -> None:
    for arm in range(len(barred)):
        barred[arm] = 0 if arm < available.shape[1] and available[run, arm] else -math.inf


@helper
def _mix_part(
    run: int,
    part: int,
    agents: Agents,
    columns: ndarray,
    scratch: Any,
    weights: ndarray,
    rate: float,
    estimates: ndarray,
    out: ndarray,
    log_mass: ndarray,
) -> None:
    models, parts, best = weights.shape[1], out.shape[1], scratch[2]
    mixed, top, mass = out[run, part], -math.inf, 0.0
    for model in range(models * part // parts, models * (part + 1) // parts):
        share = weights[run, model]
        if share == 0 and not len(log_mass):
            continue
        ties = best_arms(
            agents, run * models + model, model, columns, min(run, len(columns) - 1), scratch
        )
        if len(estimates):
            gain = 0.0
            for tie in range(ties):
                gain += estimates[run, best[tie]]
            weights[run, model] += gain / ties
        if len(log_mass):
            logit = rate * weights[run, model]
            if logit > top:
                fading = math.exp(top - logit) if top - logit > NEGLIGIBLE else 0.0
                _scale(mixed, fading)
                top, mass = logit, mass * fading
            share = math.exp(logit - top) if logit - top > NEGLIGIBLE else 0.0
            mass += share
        for tie in range(ties):
            mixed[best[tie]] += share / ties
    if len(log_mass):
        _scale(mixed, 1 / mass)
        log_mass[run, part] = top + math.log(mass)


@helper
def _scale(values: ndarray, factor: float) -> None:
    for first in range(0, len(values), LANES):
        count = min(len(values) - first, LANES)
        store(values, first, count, factor * load(values, first, count))
