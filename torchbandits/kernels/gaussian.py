"""Gaussian beliefs: the two halves of a rank-one update, and means x·θ with spreads √(xᵀΣx).

In scoring, `x` is `[offers, dim, arms or 1]`, and `pairs` is `[2, agents]`: each agent's belief and
its offer. `out` is `[2, agents, arms]`, or `[1, agents, arms]` for the means alone.
"""

import math
from typing import Any, NamedTuple

from numpy import ndarray

from torchbandits.kernels.jit import bare_kernel, helper
from torchbandits.kernels.lanes import LANES, entry, load, on_stack, repeat, sqrt, store
from torchbandits.kernels.linalg import combine, dot

TILE = 64 * LANES  # room for x of the widest agents that `estimators.gaussian` sends here


class Belief(NamedTuple):
    mean: ndarray  # `[beliefs, arms or 1, dim]`
    factor: ndarray  # `[beliefs, arms or 1, rank, dim]`
    pulls: ndarray  # `[beliefs, arms]`, which only a low rank reads
    prior: float  # the variance


@helper
def project(belief: Belief, at: int, arm: int, x: ndarray, along: ndarray) -> tuple[float, float]:
    """x·θ and xᵀΣx. Writes Fx to `along[0]` and Σx to `along[1]`; `along[2]` must hold zeros."""
    (mean, factor, pulls, prior), dim = belief, len(x)
    rows, whitened, gain = factor[at, arm], along[0], along[1]
    low_rank = len(rows) < dim
    used = min(pulls[at, arm], len(rows)) if low_rank else dim
    combine(gain, along[2], prior if low_rank else 0.0, x, dim)
    for first in range(0, used, 8):  # eight rows stay in the nearest cache for their second use
        for row in range(first, min(first + 8, used)):
            whitened[row] = dot(rows[row], x, dim)
        _add_rows(gain, whitened, -1 if low_rank else 1, rows, first, min(first + 8, used), dim)
    variance = dot(gain if low_rank else whitened, x if low_rank else whitened, dim)
    return dot(mean[at, arm], x, dim), max(variance, 0.0)


@helper
def _add_rows(
    out: ndarray, weights: ndarray, sign: int, rows: ndarray, first: int, stop: int, dim: int
) -> None:
    """out += sign·Σ weights[i]·rows[i], over the rows from `first` to `stop`."""
    for column in range(0, dim, LANES):
        count, sums = min(dim - column, LANES), repeat(0, out)
        for row in range(first, stop):
            sums += entry(weights, row) * load(rows, row * dim + column, count)
        store(out, column, count, load(out, column, count) + sign * sums)


@helper
def absorb(
    belief: Belief, at: int, arm: int, along: ndarray, update: tuple[float, float, float]
) -> None:
    """θ += step·Σx and W += curvature·xxᵀ. `update` is xᵀΣx, the step and the curvature."""
    (mean, factor, pulls, _), (variance, step, curvature), dim = belief, update, along.shape[1]
    rows, whitened, gain = factor[at, arm], along[0], along[1]
    combine(mean[at, arm], mean[at, arm], step, gain, dim)
    growth = 1 + curvature * variance
    if len(rows) == dim:
        rate = curvature / (growth + math.sqrt(growth))
        for row in range(dim):
            combine(rows[row], rows[row], -rate * whitened[row], gain, dim)
    elif curvature > 0 and 0 <= pulls[at, arm] < len(rows):
        combine(rows[pulls[at, arm]], along[2], math.sqrt(curvature / growth), gain, dim)
        pulls[at, arm] += 1


@bare_kernel
def score_per_arm(
    start: int, stop: int, beliefs: Belief, pairs: ndarray, x: ndarray, out: ndarray
) -> None:
    """One problem is one arm of one agent."""
    (mean, factor, pulls, prior), (_, arms, rank, dim) = beliefs, beliefs.factor.shape
    for problem in range(start, stop):
        agent, arm = divmod(problem, arms)
        belief, context = pairs[0, agent], x[pairs[1, agent]]
        out[0, agent, arm] = dot(mean[belief, arm], context, dim)
        if len(out) == 1:
            continue
        rows, variance = factor[belief, arm], 0.0
        for row in range(min(pulls[belief, arm], rank) if rank < dim else dim):
            along = dot(rows[row], context, dim)
            variance += along * along
        if rank < dim:
            variance = max(prior * dot(context, context, dim) - variance, 0.0)
        out[1, agent, arm] = math.sqrt(variance)


@bare_kernel
def score_shared(
    start: int, stop: int, beliefs: Belief, pairs: ndarray, x: ndarray, out: ndarray
) -> None:
    """One problem is one agent, whose arms fill the lanes."""
    (mean, factor, _, _), (_, dim, arms) = beliefs, x.shape
    tile = on_stack(TILE, x)
    for agent in range(start, stop):
        belief, offer = pairs[0, agent], pairs[1, agent]
        for arm in range(0, arms, LANES):
            count, place = min(arms - arm, LANES), agent * arms + arm
            for axis in range(dim):
                store(tile, axis * LANES, LANES, load(x, (offer * dim + axis) * arms + arm, count))
            store(out, place, count, means(mean, belief * dim, tile, dim))
            if len(out) > 1:
                spreads = sqrt(variances(factor, belief * dim * dim, tile, dim))
                store(out, out.size // 2 + place, count, spreads)


@helper
def means(vectors: ndarray, start: int, tile: ndarray, dim: int) -> Any:
    """v·x for the arms of `tile`, `[dim, LANES]`. v lies at `start` of `vectors`, read as flat."""
    sums = entry(vectors, start) * load(tile, 0, LANES)
    for axis in range(1, dim):
        sums += entry(vectors, start + axis) * load(tile, axis * LANES, LANES)
    return sums


@helper
def variances(factor: ndarray, start: int, tile: ndarray, dim: int) -> Any:
    """‖Fx‖², with F at `start` of `factor`. Five rows at a time share each load of x."""
    squares, row = repeat(0, tile), start
    for _ in range(dim // 5):
        a = b = c = d = e = repeat(0, tile)
        for axis in range(dim):
            x, at = load(tile, axis * LANES, LANES), row + axis
            a += entry(factor, at) * x
            b += entry(factor, at + dim) * x
            c += entry(factor, at + 2 * dim) * x
            d += entry(factor, at + 3 * dim) * x
            e += entry(factor, at + 4 * dim) * x
        squares += (a * a + b * b) + (c * c + d * d) + e * e
        row += 5 * dim
    for rest in range(dim % 5):
        a = means(factor, row + rest * dim, tile, dim)
        squares += a * a
    return squares
