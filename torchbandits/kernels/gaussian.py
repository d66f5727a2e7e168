"""The two halves of a rank-one update, and the samples that the learning kernels read.

A belief is `(mean, factor, pulls, prior)`, of `[beliefs, arms]` and then `[dim]`, `[rank, dim]`
and nothing; the shared form has one arm. Samples are `(x, table, arms)`:

- `x` is `[rows, beliefs, dim]`.
- `table` is `[4, rows, problems]`: rewards and weights, then room for the forecasts. A problem is
  a belief or, where every arm learns, one arm of a belief.
- `arms` is `[2, rows, problems]`: the arm that learns, and the rows in the order of their visits.
"""

import math

from numpy import ndarray

from torchbandits.kernels.jit import helper
from torchbandits.kernels.lanes import LANES, entry, load, repeat, store
from torchbandits.kernels.vectors import SHORT, all_finite, combine, dot

Belief = tuple[ndarray, ndarray, ndarray, float]
Samples = tuple[ndarray, ndarray, ndarray]

REWARD, WEIGHT, ERROR, LOG_LIKELIHOOD = range(4)


@helper
def find_fault(samples: Samples, arms: int) -> int:
    """0 if all can be learned. Otherwise an index into `estimators.fused.FAULTS`."""
    x, table, chosen = samples
    if not all_finite(x):
        return 1
    if not all_finite(table[:ERROR]):
        return 2
    outside = False
    for arm in chosen[0].flat:
        outside |= (arm < 0) | (arm >= arms)
    return 3 * outside


@helper
def locate(samples: Samples, problem: int, turn: int) -> tuple[int, int, int]:
    """The row, the belief and the arm of a problem's visit number `turn`."""
    x, table, arms = samples
    row, slots = arms[1, turn, problem], table.shape[2] // x.shape[1]
    return row, problem if slots == 1 else problem // slots, arms[0, row, problem]


@helper
def project(
    belief: Belief, at: int, arm: int, x: ndarray, along: ndarray, dim: int
) -> tuple[float, float]:
    """x·θ and xᵀΣx. Writes Fx to `along[0]` and Σx to `along[1]`; `along[2]` must hold zeros."""
    mean, factor, pulls, prior = belief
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
    if dim <= SHORT:
        for row in range(first, stop):
            combine(out, out, sign * weights[row], rows[row], dim)
        return
    for column in range(0, dim, LANES):
        count, sums = min(dim - column, LANES), repeat(0, out)
        for row in range(first, stop):
            sums += entry(weights, row) * load(rows, row * dim + column, count)
        store(out, column, count, load(out, column, count) + sign * sums)


@helper
def absorb(
    belief: Belief,
    at: int,
    arm: int,
    along: ndarray,
    variance: float,
    step: float,
    curvature: float,
    dim: int,
) -> None:
    """θ += step·Σx and W += curvature·xxᵀ."""
    mean, factor, pulls, _ = belief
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
