"""`estimators.processes.steps`, with one pass over each triangular factor.

`Arrays` holds the fields of `steps.State`, in order. `form` is the covariance's shape, rate and
constant, whether each arm has its own process, and the position of the first agent among all.
"""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels.constants import FREE_SHARE, LAPLACE, LINEAR, NUGGET, SURPRISE_SHARE
from torchbandits.kernels.jit import allocating, helper, kernel, subroutine
from torchbandits.kernels.lanes import LANES, load, prefetch, repeat, store, total
from torchbandits.kernels.linalg import combine, dot
from torchbandits.kernels.logit import exp

Arrays = tuple[ndarray, ...]

AHEAD = 8  # rows; a triangle's are too short for the processor to fetch ahead by itself


@kernel
def score(
    state: Arrays, form: ndarray, columns: ndarray, shares: ndarray, limits: ndarray, out: ndarray
) -> None:
    """Add the weighted means and spreads to `out`. Agents of no weight do no work."""
    _score(state, form, columns, shares, limits, out, *_scratch(state))


@kernel
def learn(state: Arrays, form: ndarray, columns: ndarray, lesson: ndarray, out: ndarray) -> None:
    """`lesson` is `[3, runs]`: the arms, the targets and the noise's deviations."""
    _learn(state, form, columns, lesson, out, *_scratch(state))


@allocating
def _scratch(state: Arrays) -> tuple[ndarray, ndarray, ndarray]:
    width, coefficients = state[0].shape[1], state[7]
    size, dtype = coefficients.shape[-1], coefficients.dtype
    return np.empty((2, width), dtype), np.empty((5, size), dtype), np.empty(size + 1)


@subroutine
def _score(
    state: Arrays,
    form: ndarray,
    columns: ndarray,
    shares: ndarray,
    limits: ndarray,
    out: ndarray,
    x: ndarray,
    work: ndarray,
    distances: ndarray,
) -> None:
    index, _, _, rows, _, whitener, factor, coefficients, priors = state
    for run in range(len(factor)):
        for model in range(len(index)):
            first = int(form[4]) + model * len(priors)
            weighed = leads = False
            for agent in range(first, first + len(priors)):
                weighed |= shares[0, run, agent] > 0
                leads |= shares[1, run, agent] > 0
            for arm in range(out.shape[2] * weighed):
                group, basis = arm * int(form[3]), work[0]
                if arm == 0 or columns.shape[1] > 1:
                    _gather(state, columns, run, model, arm, x)
                size, own, offset = _basis(state, form, run, model, group, x, basis, distances)
                residual = 0.0
                if leads and rows.shape[3]:
                    explained = _whiten(whitener[run, model, group], basis, size, work[1])
                    residual = max(own - explained, 0.0)
                for p in range(len(priors)):
                    weight, lead = shares[0, run, first + p], shares[1, run, first + p]
                    if weight > 0:
                        mean = offset + dot(coefficients[run, model, group, p], basis, size)
                        out[0, run, arm] += weight * min(max(mean, limits[0]), limits[1])
                    if lead > 0:
                        left = _whiten(factor[run, model, group, p], basis, size, work[1])
                        out[1, run, arm] += lead * math.sqrt(priors[p] * (residual + left))


@subroutine
def _learn(
    state: Arrays,
    form: ndarray,
    columns: ndarray,
    lesson: ndarray,
    out: ndarray,
    x: ndarray,
    work: ndarray,
    distances: ndarray,
) -> None:
    index, _, _, rows, sizes, whitener, factor, coefficients, priors = state
    budget, basis, gain = rows.shape[3], work[0], work[2]
    for run in range(len(factor)):
        arm, target, deviation = int(lesson[0, run]), lesson[1, run], lesson[2, run]
        for model in range(len(index) * (arm >= 0)):
            first, group = int(form[4]) + model * len(priors), arm * int(form[3])
            _gather(state, columns, run, model, arm, x)
            size, own, offset = _basis(state, form, run, model, group, x, basis, distances)
            for p in range(len(priors)):
                mean = offset + dot(coefficients[run, model, group, p], basis, size)
                out[0, run, first + p] = mean
            residual = 0.0
            if budget:
                root = whitener[run, model, group]
                residual = max(own - _whiten(root, basis, size, work[1]), 0.0)
                surprise = SURPRISE_SHARE * abs(target - out[0, run, first + len(priors) - 1])
                earned = (size / budget - FREE_SHARE) * deviation <= surprise
                if size < budget and residual > NUGGET and earned:
                    _append(root, factor[run, model, group], work[1], size, residual)
                    combine(rows[run, model, group, size], x[1], 0.0, x[1], x.shape[1])
                    basis[size], residual = own, residual * NUGGET / (residual + NUGGET)
                    sizes[run, model, group] = size = size + 1
            for p in range(len(priors)):
                noise = 1 / priors[p] + residual
                variance = _shrink(factor[run, model, group, p], size, noise, work, distances)
                out[1, run, first + p] = variance * priors[p]
                step, moved = (target - out[0, run, first + p]) / variance, coefficients[run, model]
                combine(moved[group, p], moved[group, p], step, gain, size)


@helper
def _gather(state: Arrays, columns: ndarray, run: int, model: int, arm: int, x: ndarray) -> None:
    """A map's features into `x[0]`, and those times their scales into `x[1]`."""
    index, scales = state[0], state[2]
    row = columns[min(run, len(columns) - 1), min(arm, columns.shape[1] - 1)]
    for at in range(x.shape[1]):
        x[0, at] = row[index[model, at]]
        x[1, at] = x[0, at] * scales[run, model, at]


@subroutine
def _basis(
    state: Arrays,
    form: ndarray,
    run: int,
    model: int,
    group: int,
    x: ndarray,
    basis: ndarray,
    distances: ndarray,
) -> tuple[int, float, float]:
    """Fill `basis`. Returns its length, the prior variance at x, and the prior mean there."""
    _, offsets, _, rows, sizes = state[:5]
    width, scaled, constant = x.shape[1], x[1], form[2]
    offset = dot(offsets[model, group], x[0], width) if len(offsets) else 0.0
    if not rows.shape[3]:
        basis[0] = 1
        combine(basis[1:], scaled, 0.0, scaled, width)
        return width + 1, 0.0, offset
    size, dictionary = sizes[run, model, group], rows[run, model, group]
    if form[0] == LINEAR:
        for row in range(size):
            basis[row] = dot(dictionary[row], scaled, width) + constant
        return size, dot(scaled, scaled, width) + constant, offset
    _measure(dictionary, scaled, size, form[0] == LAPLACE, distances)
    for at in range(0, size, LANES):
        count = min(size - at, LANES)
        store(distances, at, count, exp(load(distances, at, count) * -form[1]) + constant)
    for row in range(size):
        basis[row] = distances[row]
    return size, 1 + constant, offset


@helper
def _measure(dictionary: ndarray, x: ndarray, size: int, absolute: bool, out: ndarray) -> None:
    width = len(x)
    whole = width & -LANES
    last = load(x, whole, width - whole)
    for row in range(size):
        gaps = load(dictionary, row * width + whole, width - whole) - last
        sums = abs(gaps) if absolute else gaps * gaps
        for at in range(0, whole, LANES):
            gaps = load(dictionary, row * width + at, LANES) - load(x, at, LANES)
            sums += abs(gaps) if absolute else gaps * gaps
        out[row] = total(sums)


@subroutine
def _whiten(triangle: ndarray, basis: ndarray, size: int, out: ndarray) -> float:
    """out = triangle·basis, four rows at a time. Returns its squared length."""
    length, last = len(triangle), size - 1
    for a in range(0, size, 4):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        first = second = third = fourth = repeat(0, basis)
        for row in range(a + AHEAD, min(a + AHEAD + 4, size)):
            for at in range(0, row + LANES, LANES):
                prefetch(triangle, row * length + at)
        for at in range(0, d + 1, LANES):
            count = min(size - at, LANES)
            part = load(basis, at, count)
            first += load(triangle, a * length + at, count) * part
            second += load(triangle, b * length + at, count) * part
            third += load(triangle, c * length + at, count) * part
            fourth += load(triangle, d * length + at, count) * part
        out[a], out[b], out[c], out[d] = total(first), total(second), total(third), total(fourth)
    return dot(out, out, size)


@subroutine
def _append(root: ndarray, factors: ndarray, whitened: ndarray, size: int, residual: float) -> None:
    scale, new = 1 / math.sqrt(residual + NUGGET), root[size]
    for row in range(size):
        combine(new, new, -scale * whitened[row], root[row], row + 1)
    new[size] = scale
    for p in range(len(factors)):
        combine(factors[p, size], new, 0.0, new, size + 1)


@subroutine
def _shrink(factor: ndarray, size: int, noise: float, work: ndarray, variances: ndarray) -> float:
    """Carlson's update, which keeps the factor triangular. Returns the reward's variance.

    It goes down strips of columns, so that the running gains stay in a register.
    """
    basis, along, gain, keeps, takes = work[0], work[1], work[2], work[3], work[4]
    _whiten(factor, basis, size, along)
    variances[0] = variance = noise
    for row in range(size):
        variance += along[row] * along[row]
        variances[row + 1] = variance
    for row in range(size):
        keep = math.sqrt(variances[row] / variances[row + 1])
        keeps[row], takes[row] = keep, along[row] * keep / variances[row]
    for at in range(0, size, LANES):
        count, gains = min(size - at, LANES), repeat(0, gain)
        for row in range(np.uint64(at), np.uint64(size)):
            place = np.int64(row) * len(factor) + at
            old = load(factor, place, count)
            new = repeat(keeps[row], gain) * old - repeat(takes[row], gain) * gains
            store(factor, place, count, new)
            gains += repeat(along[row], gain) * old
        store(gain, at, count, gains)
    return variance
