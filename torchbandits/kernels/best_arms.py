"""The arms that one narrow UCB agent plays. `kernels.mixture` describes the arguments."""

import math
from typing import Any

from numpy import ndarray

from torchbandits.kernels.jit import helper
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
from torchbandits.kernels.scoring import TILE, variances

Agents = tuple[ndarray, ndarray, ndarray, ndarray]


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
