"""The two halves of one belief's rank-one update. `kernels.groups` describes a belief."""

import math

from numpy import ndarray

from torchbandits.kernels.jit import helper
from torchbandits.kernels.lanes import LANES, entry, load, repeat, store
from torchbandits.kernels.vectors import combine, dot

Belief = tuple[ndarray, ndarray, ndarray, float]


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
