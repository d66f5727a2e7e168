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

from torchbandits.kernels.gaussian import TILE, variances
from torchbandits.kernels.jit import helper, kernel
from torchbandits.kernels.lanes import (
    LANES,
    bits,
    entry,
    largest,
    load,
    lowest_bit,
    maximum,
    on_stack,
    prefetch,
    repeat,
    sqrt,
    store,
)

Agents = tuple[ndarray, ndarray, ndarray, ndarray]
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


@helper
def best_arms(
    agents: Agents, agent: int, model: int, columns: ndarray, offer: int, scratch: Any
) -> int:
    """Lists the best available arms in `best`, and returns how many there are."""
    scores, barred, best = scratch
    bonus = math.sqrt(max(agents[3][min(agent, len(agents[3]) - 1)], 0.0))
    if agents[2].shape[1] <= 3:
        top = _score_in_registers(agents, agent, model, bonus, columns[offer], scores, barred)
    else:
        top = _score(agents, agent, model, bonus, columns[offer], scores, barred)
    ties = 0
    for first in range(0, len(scores) if top > -math.inf else 0, LANES):
        found = bits(load(scores, first, LANES) >= top)
        while found:
            best[ties] = first + lowest_bit(found)
            ties, found = ties + 1, found & (found - 1)
    return ties


@helper
def _score(
    agents: Agents,
    agent: int,
    model: int,
    bonus: float,
    columns: ndarray,
    scores: ndarray,
    barred: ndarray,
) -> float:
    """Fills `scores`, and returns the largest. `columns` are one run's."""
    mean, factor, index, _ = agents
    dim, tile, top = index.shape[1], on_stack(TILE, scores), repeat(-math.inf, scores)
    for group in range(len(columns)):
        score = load(barred, group * LANES, LANES)
        for axis in range(dim):
            place = (group * columns.shape[1] + entry(index, model * dim + axis)) * LANES
            x = load(columns, place, LANES)
            store(tile, axis * LANES, LANES, x)
            score += entry(mean, agent * dim + axis) * x
            prefetch(columns, place + columns.size)  # the next run's
        if bonus != 0:
            score += bonus * sqrt(variances(factor, agent * dim * dim, tile, dim))
        store(scores, group * LANES, LANES, score)
        top = maximum(score, top)
    return largest(top)


@helper
def _score_in_registers(
    agents: Agents,
    agent: int,
    model: int,
    bonus: float,
    columns: ndarray,
    scores: ndarray,
    barred: ndarray,
) -> float:
    """`_score` for widths up to 3, which are padded with zeros. It is twice as fast."""
    mean, factor, index, _ = agents
    dim, top = index.shape[1], repeat(-math.inf, scores)
    places = _three(index, model * dim, dim)
    theta, first_row = _three(mean, agent * dim, dim), _three(factor, agent * dim * dim, dim)
    second_row = _three(factor, (agent * dim + 1) * dim, dim * (dim > 1))
    third_row = _three(factor, (agent * dim + 2) * dim, dim * (dim > 2))
    for group in range(len(columns)):
        start = group * columns.shape[1] * LANES
        x = (
            load(columns, start + places[0] * LANES, LANES),
            load(columns, start + places[1] * LANES, LANES),
            load(columns, start + places[2] * LANES, LANES),
        )
        a, b, c = _dot(first_row, x), _dot(second_row, x), _dot(third_row, x)
        score = _dot(theta, x) + load(barred, group * LANES, LANES)
        score += bonus * sqrt(a * a + b * b + c * c)
        store(scores, group * LANES, LANES, score)
        top = maximum(score, top)
    return largest(top)


@helper
def _three(values: ndarray, start: int, count: int) -> Any:
    zero = values.dtype.type(0)
    first = entry(values, start) if count > 0 else zero
    second = entry(values, start + 1) if count > 1 else zero
    return first, second, entry(values, start + 2) if count > 2 else zero


@helper
def _dot(a: Any, x: Any) -> Any:
    return a[0] * x[0] + a[1] * x[1] + a[2] * x[2]
