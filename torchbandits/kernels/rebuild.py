"""`CertifiedRule._rebuild` for many narrow beliefs, a belief in each lane of float64.

The arguments are those of `kernels.ecolog`, in the shared form. In scratch, the last axis is the
lanes. With F the factor and u = F⁻ᵀ(θ − θ_t), the old set is the ball ‖u‖² ≤ β.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from torchbandits.kernels.ecolog import Certificate, Tally
from torchbandits.kernels.gaussian import Belief
from torchbandits.kernels.jit import helper, kernel, subroutine
from torchbandits.kernels.lanes import LANES, gather, load, maximum, sqrt, store, widened
from torchbandits.kernels.logit import (
    clamp,
    exp,
    log,
    secant_curvature,
    softplus_and_sigmoid,
    touching_point,
)


@kernel
def rebuild(start: int, stop: int, belief: Belief, certificate: Certificate, tally: Tally) -> None:
    (mean, factor, _, _), (radii, origin, bound), (_, _, used, rows, sums) = (
        belief,
        certificate,
        tally,
    )
    dim = mean.shape[2]
    # Rows 0 to dim − 1 are F. The two after them are θ and the origin.
    state, vectors = np.zeros((dim + 2, dim, LANES)), np.zeros((3, dim, LANES))
    metric, fresh = np.zeros((dim, dim, LANES)), np.zeros((rows.shape[1], 3, LANES))
    betas = np.zeros((3, LANES))  # the old β, the new one, and what that must be below
    for first in range(start, stop, LANES):
        count = min(stop - first, LANES)
        for lane in range(count):
            betas[0, lane] = betas[1, lane] = radii[first + lane, 0]
            for j in range(dim):
                state[dim, j, lane] = mean[first + lane, 0, j]
                state[dim + 1, j, lane] = origin[first + lane, 0, j]
                for i in range(dim):
                    state[i, j, lane], metric[i, j, lane] = factor[first + lane, 0, i, j], i == j
                vectors[2, j, lane] = 0
        slots = used[first : first + count].max()
        for slot in range(slots):
            _refit(first, count, slot, rows, sums, bound, state, vectors, metric, fresh, betas)
        _complete_square(state, vectors, metric, betas)
        for lane in range(count):
            if 0 < betas[1, lane] < betas[2, lane]:  # a failed Cholesky step leaves NaN
                radii[first + lane, 0] = betas[1, lane]
                for j in range(dim):
                    mean[first + lane, 0, j] = state[dim, j, lane]
                    for i in range(dim):
                        factor[first + lane, 0, i, j] = state[i, j, lane]
                for slot in range(slots):
                    for part in range(3):
                        sums[first + lane, slot, 2 + part] = fresh[slot, part, lane]


@helper
def _get(scratch: ndarray, i: int, j: int) -> Any:
    return load(scratch, (i * scratch.shape[1] + j) * LANES, LANES)


@helper
def _set(scratch: ndarray, i: int, j: int, values: Any) -> None:
    store(scratch, (i * scratch.shape[1] + j) * LANES, LANES, values)


@helper
def _dot(one: ndarray, i: int, other: ndarray, j: int) -> Any:
    result = _get(one, i, 0) * _get(other, j, 0)
    for axis in range(1, one.shape[1]):
        result += _get(one, i, axis) * _get(other, j, axis)
    return result


@subroutine
def _refit(
    first: int,
    count: int,
    slot: int,
    rows: ndarray,
    sums: ndarray,
    bound: float,
    state: ndarray,
    vectors: ndarray,
    metric: ndarray,
    fresh: ndarray,
    betas: ndarray,
) -> None:
    """One slot's new parabola, and what its change adds to the quadratic in u.

    `vectors` holds x, Fx and the quadratic's gradient. `metric` is its lower triangle.
    """
    _, slots, dim = rows.shape
    place = first * slots + slot
    for axis in range(dim):
        _set(vectors, 0, axis, widened(gather(rows, place * dim + axis, slots * dim, count)))
    for axis in range(dim):
        _set(vectors, 1, axis, _dot(state, axis, vectors, 0))
    mean, middle = _dot(state, dim, vectors, 0), _dot(state, dim + 1, vectors, 0)
    squared_width = maximum(load(betas, 0, LANES), 0) * _dot(vectors, 1, vectors, 1)
    width, reach = sqrt(squared_width), bound * sqrt(_dot(vectors, 0, vectors, 0))
    low = clamp(mean - width, middle - reach, middle + reach)
    high = clamp(mean + width, middle - reach, middle + reach)
    point = touching_point(mean, squared_width * (1 / dim), low, high)
    samples, clicks = (
        gather(sums, place * 5, slots * 5, count),
        gather(sums, place * 5 + 1, slots * 5, count),
    )
    height, rise = softplus_and_sigmoid(point)
    curvature, at_point = samples * secant_curvature(point, low, high), samples * rise - clicks
    gradient = at_point - curvature * point
    value = samples * height - clicks * point - 0.5 * (at_point + gradient) * point
    for part, new in enumerate((value, gradient, curvature)):
        _set(fresh, slot, part, new)
    value -= gather(sums, place * 5 + 2, slots * 5, count)
    gradient -= gather(sums, place * 5 + 3, slots * 5, count)
    curvature -= gather(sums, place * 5 + 4, slots * 5, count)
    at_mean = gradient + curvature * mean
    store(betas, LANES, LANES, load(betas, LANES, LANES) - 2 * value - (gradient + at_mean) * mean)
    for i in range(dim):
        _set(vectors, 2, i, _get(vectors, 2, i) + at_mean * _get(vectors, 1, i))
        scaled = curvature * _get(vectors, 1, i)
        for j in range(i + 1):
            _set(metric, i, j, _get(metric, i, j) + scaled * _get(vectors, 1, j))


@subroutine
def _complete_square(state: ndarray, vectors: ndarray, metric: ndarray, betas: ndarray) -> None:
    """With LLᵀ = `metric` and g its gradient: F ← L⁻¹F, θ −= FᵀL⁻¹g and β += ‖L⁻¹g‖²."""
    dim, beta = len(metric), load(betas, LANES, LANES)
    log_determinant = beta * 0
    for k in range(dim):
        log_determinant += log(_get(metric, k, k))
        inverse = 1 / sqrt(_get(metric, k, k))
        pull = _get(vectors, 2, k) * inverse
        beta += pull * pull
        for j in range(dim):
            _set(state, k, j, _get(state, k, j) * inverse)
            _set(state, dim, j, _get(state, dim, j) - pull * _get(state, k, j))
        for i in range(k + 1, dim):
            below = _get(metric, i, k) * inverse
            _set(vectors, 2, i, _get(vectors, 2, i) - below * pull)
            for j in range(dim):
                _set(state, i, j, _get(state, i, j) - below * _get(state, k, j))
            for j in range(k + 1, i + 1):
                _set(metric, i, j, _get(metric, i, j) - below * inverse * _get(metric, j, k))
    store(betas, LANES, LANES, beta)
    store(betas, 2 * LANES, LANES, exp(log_determinant * (1 / dim)) * load(betas, 0, LANES))
