"""The two halves of a rank-one update, and the samples that the learning kernels read.

A belief is `(mean, factor, pulls, prior)`, of `[beliefs, arms]` and then `[dim]`, `[rank, dim]`
and nothing; the shared form has one arm. Samples are `(x, reward, weight, arm, order)`. Each is
`[rows, runs or 1, models or 1]`, and then `[dim]` for x, and `[arms or 1]` for the others.
`order` lists the rows as they are to be visited. Forecasts go to `out`, which is
`[2, rows, runs, models, slots]`. With several slots every arm learns, and `arm` is not read.

One problem is one slot of one belief, through all the rows.
"""

import math
from typing import Any

from numpy import ndarray

from torchbandits.kernels.jit import helper
from torchbandits.kernels.vectors import all_finite, combine, dot, element, fits

Belief = tuple[ndarray, ndarray, ndarray, float]
Samples = tuple[ndarray, ndarray, ndarray, ndarray, ndarray]
Place = tuple[int, int, int, int]  # the belief, its run and model, and the slot


@helper
def find_fault(belief: Belief, samples: Samples, out: ndarray) -> int:
    """0 if all can be learned. Otherwise an index into `estimators.fused.FAULTS`."""
    x, reward, weight, arm, _ = samples
    _, rows, runs, models, slots = out.shape
    sound = (x.shape[3] == belief[0].shape[2]) & (len(x) == rows)
    sound &= fits(reward.shape[3], slots) & fits(weight.shape[3], slots)
    for shape in (x.shape, reward.shape, weight.shape, arm.shape):
        sound &= fits(shape[0], rows) & fits(shape[1], runs) & fits(shape[2], models)
    if not sound:
        return 1
    for fault, values in ((2, x), (3, reward), (4, weight)):
        if not all_finite(values):
            return fault
    for chosen in arm.flat:
        sound &= (chosen >= 0) & (chosen < belief[0].shape[1])
    return 0 if sound else 5


@helper
def locate(problem: int, out: ndarray) -> Place:
    belief, slot = divmod(problem, out.shape[4])
    run, model = divmod(belief, out.shape[3])
    return belief, run, model, slot


@helper
def read(samples: Samples, place: Place, turn: int, out: ndarray) -> Any:
    """The row, arm, reward and weight that a problem learns at its `turn`."""
    _, reward, weight, arm, order = samples
    _, run, model, slot = place
    row = element(order, turn, run, model, 0)
    chosen = slot if out.shape[4] > 1 else element(arm, row, run, model, 0)
    paid, share = element(reward, row, run, model, slot), element(weight, row, run, model, slot)
    return row, chosen, paid, share


@helper
def project(belief: Belief, at: int, arm: int, x: ndarray, along: ndarray) -> tuple[float, float]:
    """x·θ and xᵀΣx. Writes Fx to `along[0]` and Σx to `along[1]`; `along[2]` must hold zeros."""
    mean, factor, pulls, prior = belief
    rows, whitened, gain, zeros = factor[at, arm], along[0], along[1], along[2]
    low_rank = len(rows) < len(x)
    used = min(pulls[at, arm], len(rows)) if low_rank else len(x)
    for row in range(used):
        whitened[row] = dot(rows[row], x)
    combine(gain, zeros, prior if low_rank else 0.0, x)
    for row in range(used):
        combine(gain, gain, -whitened[row] if low_rank else whitened[row], rows[row])
    variance = dot(gain if low_rank else whitened, x if low_rank else whitened)
    return dot(mean[at, arm], x), max(variance, 0.0)


@helper
def absorb(
    belief: Belief,
    at: int,
    arm: int,
    along: ndarray,
    variance: float,
    step: float,
    curvature: float,
) -> None:
    """θ += step·Σx and W += curvature·xxᵀ."""
    mean, factor, pulls, _ = belief
    rows, whitened, gain, zeros = factor[at, arm], along[0], along[1], along[2]
    combine(mean[at, arm], mean[at, arm], step, gain)
    growth = 1 + curvature * variance
    if len(rows) == len(gain):
        rate = curvature / (growth + math.sqrt(growth))
        for row in range(len(rows)):
            combine(rows[row], rows[row], -rate * whitened[row], gain)
    elif curvature > 0 and 0 <= pulls[at, arm] < len(rows):
        combine(rows[pulls[at, arm]], zeros, math.sqrt(curvature / growth), gain)
        pulls[at, arm] += 1
