"""The arms that narrow UCB agents play, with no score kept beyond one agent's.

An offer's `columns` are `[runs or 1, arms / LANES, columns, LANES]`, with zeros after the last arm.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torchbandits.kernels.gaussian import TILE, means, variances
from torchbandits.kernels.jit import allocating, helper, kernel
from torchbandits.kernels.lanes import (
    LANES,
    bits,
    entry,
    largest,
    load,
    lowest_bit,
    maximum,
    on_stack,
    repeat,
    sqrt,
    store,
)

NEGLIGIBLE = -60.0  # the log of a share too small to matter


class Agents(NamedTuple):
    mean: ndarray  # `[runs·models, 1, dim]`
    factor: ndarray  # `[runs·models, 1, dim, dim]`
    members: ndarray  # each map's columns, `[models, dim]`
    squared_bonus: ndarray  # `[runs·models or 1]`


class Ranking(NamedTuple):
    """One agent's view of the arms, which are padded to whole lanes."""

    scores: ndarray
    barred: ndarray  # 0 where an arm is available, and else −∞
    best: ndarray  # the list of those with the top score


@kernel
def mix(
    start: int,
    stop: int,
    agents: Agents,
    offer: tuple[ndarray, ndarray],
    weights: ndarray,
    softmax: tuple[float, ndarray, ndarray],
    out: ndarray,
) -> None:
    """`out`, `[runs, arms]`, += Σ_j weights_j·p_j. The offer's mask is `[runs or 1, arms]`.

    `softmax` is a rate, `estimates` and `log_mass`. If `log_mass` has any runs, the shares are
    softmax(rate·weights) instead, and it takes the log of their divisor. If `estimates`,
    `[runs, arms]`, has any runs, each agent's weight first gains the estimate of what it plays.
    """
    (columns, available), (rate, estimates, log_mass) = offer, softmax
    ranking, models, arms = ranking_for(columns, out.shape[1]), weights.shape[1], out.shape[1]
    for run in range(start, stop):
        for arm in range(arms if run == start or len(available) > 1 else 0):
            ranking.barred[arm] = 0 if available[run % len(available), arm] else -math.inf
        shown, mixed, top, mass = columns[run % len(columns)], out[run], -math.inf, 0.0
        for model in range(models):
            share = weights[run, model]
            if share == 0 and not len(log_mass):
                continue
            ties = best_arms(agents, run * models + model, model, shown, ranking)
            for tie in range(ties if len(estimates) else 0):
                weights[run, model] += estimates[run, ranking.best[tie]] / ties
            if len(log_mass):
                logit = rate * weights[run, model]
                if logit > top:
                    fading = math.exp(top - logit) if top - logit > NEGLIGIBLE else 0.0
                    _scale(mixed, fading)
                    top, mass = logit, mass * fading
                share = math.exp(logit - top) if logit - top > NEGLIGIBLE else 0.0
                mass += share
            for tie in range(ties):
                mixed[ranking.best[tie]] += share / ties
        if len(log_mass):
            _scale(mixed, 1 / mass)
            log_mass[run, 0] = top + math.log(mass)


@kernel
def add_shortfalls(
    start: int,
    stop: int,
    agents: Agents,
    columns: ndarray,
    below: tuple[ndarray, ...],
    out: ndarray,
) -> None:
    """`out` += Σ_j shares_j·(u_j − scores)₊², with u_j the upper bounds of agent j.

    `below` holds the shares, `[runs, models]`, and the scores, `[runs, arms]`.
    """
    (shares, scores), arms, models = below, out.shape[1], below[0].shape[1]
    ranking = ranking_for(columns, arms)
    for run in range(start, stop):
        for model in range(models):
            if shares[run, model] == 0:
                continue
            score_arms(agents, run * models + model, model, columns[run % len(columns)], ranking)
            for first in range(0, arms, LANES):
                place, count = run * arms + first, min(arms - first, LANES)
                gap = maximum(load(ranking.scores, first, LANES) - load(scores, place, count), 0)
                store(out, place, count, load(out, place, count) + shares[run, model] * gap * gap)


@allocating
def ranking_for(columns: ndarray, arms: int) -> Ranking:
    padded = columns.shape[1] * LANES
    room = np.zeros(2 * padded + LANES, columns.dtype)
    room = room[-room.ctypes.data % 64 // room.itemsize :]  # on a cache line
    for arm in range(arms, padded):
        room[padded + arm] = -math.inf
    return Ranking(room[:padded], room[padded : 2 * padded], np.empty(padded, np.int64))


@helper
def best_arms(agents: Agents, agent: int, model: int, columns: ndarray, ranking: Ranking) -> int:
    """Lists the best available arms of one run's `columns`, and returns how many there are."""
    top, ties = score_arms(agents, agent, model, columns, ranking), 0
    for first in range(0, len(columns) * LANES if top > -math.inf else 0, LANES):
        found = bits(load(ranking.scores, first, LANES) >= top)
        while found:
            ranking.best[ties] = first + lowest_bit(found)
            ties, found = ties + 1, found & (found - 1)
    return ties


@helper
def score_arms(agents: Agents, agent: int, model: int, columns: ndarray, ranking: Ranking) -> float:
    """Fills the scores, and returns the largest. A width that LLVM knows stays in registers."""
    dim = agents.members.shape[1]
    if dim == 2:
        return _score(agents, agent, model, columns, ranking, np.intp(2))
    if dim == 3:
        return _score(agents, agent, model, columns, ranking, np.intp(3))
    return _score(agents, agent, model, columns, ranking, dim)


@helper
def bonus_of(agents: Agents, agent: int) -> float:
    return math.sqrt(max(agents.squared_bonus[min(agent, len(agents.squared_bonus) - 1)], 0.0))


@helper
def _score(
    agents: Agents, agent: int, model: int, columns: ndarray, ranking: Ranking, dim: Any
) -> float:
    tile, top, bonus = on_stack(TILE, columns), repeat(-math.inf, columns), bonus_of(agents, agent)
    for group in range(len(columns)):
        for axis in range(dim):
            place = (group * columns.shape[1] + entry(agents.members, model * dim + axis)) * LANES
            store(tile, axis * LANES, LANES, load(columns, place, LANES))
        score = load(ranking.barred, group * LANES, LANES)
        score += means(agents.mean, agent * dim, tile, dim)
        if bonus != 0:
            score += bonus * sqrt(variances(agents.factor, agent * dim * dim, tile, dim))
        store(ranking.scores, group * LANES, LANES, score)
        top = maximum(score, top)
    return largest(top)


@helper
def _scale(values: ndarray, factor: float) -> None:
    for first in range(0, len(values), LANES):
        count = min(len(values) - first, LANES)
        store(values, first, count, factor * load(values, first, count))
