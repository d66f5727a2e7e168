"""`estimators.processes`, with one pass over each triangular factor.

A `block` is a `ProcessArrays`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import allocating, helper, kernel, subroutine
from torchbandits.kernels.lanes import LANES, load, prefetch, repeat, store, total
from torchbandits.kernels.linalg import combine, dot
from torchbandits.kernels.logit import exp

Scratch = tuple[ndarray, ndarray, ndarray]

AHEAD = 8  # rows; a triangle's are too short for the processor to fetch ahead by itself


class ProcessArrays(NamedTuple):
    """A `Processes` as the kernels see it."""

    columns: Any
    offsets: Any
    priors: Any
    floors: Any
    scales: Any
    rows: Any
    sizes: Any
    whitener: Any
    factor: Any
    coefficients: Any
    starts: Any
    rates: Any
    powers: Any
    linear: bool
    per_arm: bool
    constant: float
    nugget: float
    free_share: float
    surprise_share: float
    first: int


def view(block: Any, first: int = 0) -> ProcessArrays:
    c = block.family
    arrays = (getattr(block, name).numpy() for name in ProcessArrays._fields[:13])
    numbers = map(float, (c.constant, c.nugget, c.free_share, c.surprise_share))
    return ProcessArrays._make((*arrays, c.shape == "linear", block.per_arm, *numbers, first))


@allocating
def scratch_for(block: Any) -> Scratch:
    size, dtype = block.coefficients.shape[-1], block.coefficients.dtype
    x = np.empty((2, block.columns.shape[1]), dtype)
    return x, np.empty((5, size), dtype), np.empty(size + 1)


@kernel
def learn_rounds(
    block: Any, played: ndarray, arms: ndarray, targets: ndarray, noise: ndarray
) -> None:
    """The loop of `Processes.relearn`."""
    scratch, out = scratch_for(block), np.empty((2, len(block.priors)))
    for turn in range(len(arms)):
        for run in range(arms.shape[1]):
            arm, row = arms[turn, run], played[turn, run]
            for model in range(len(block.columns)):
                a, b = block.starts[model], block.starts[model + 1]
                given = targets[turn, run, a:b], noise[turn, run, b - 1]
                learn(block, run, model, row, arm, given[0], given[1], scratch, out)


@subroutine
def predict(
    block: Any, run: int, model: int, rows: ndarray, leads: ndarray, scratch: Scratch, out: ndarray
) -> None:
    """Means and variances, `[2, priors, arms]`. A variance is 0 unless its prior `leads`."""
    x, work, distances = scratch
    basis, any_leads, a = work[0], False, block.starts[model]
    for lead in leads:
        any_leads |= lead > 0
    for arm in range(out.shape[2]):
        group = arm * block.per_arm
        if arm < len(rows):
            _gather(block, run, model, rows[arm], x)
        size, own, offset = _basis(block, run, model, group, x, basis, distances)
        residual = 0.0
        if any_leads and block.rows.shape[3]:
            explained = _whiten(block.whitener[run, group, model], basis, size, work[1])
            residual = max(own - explained, 0.0)
        for p in range(len(leads)):
            out[0, p, arm] = offset + dot(block.coefficients[run, group, a + p], basis, size)
            out[1, p, arm] = 0
            if leads[p] > 0:
                left = _whiten(block.factor[run, group, a + p], basis, size, work[1])
                out[1, p, arm] = block.priors[a + p] * (residual + left)


@subroutine
def learn(
    block: Any,
    run: int,
    model: int,
    row: ndarray,
    arm: int,
    targets: ndarray,
    noise: float,
    scratch: Scratch,
    out: ndarray,
) -> None:
    """`out`, `[2, priors]`, gets the means before and the targets' variances."""
    x, work, distances = scratch
    a, b = block.starts[model], block.starts[model + 1]
    priors, budget, group, basis = (
        block.priors[a:b],
        block.rows.shape[3],
        arm * block.per_arm,
        work[0],
    )
    factors, coefficients = block.factor[run, group, a:b], block.coefficients[run, group, a:b]
    _gather(block, run, model, row, x)
    size, own, offset = _basis(block, run, model, group, x, basis, distances)
    for p in range(len(priors)):
        out[0, p] = offset + dot(coefficients[p], basis, size)
    residual, last = 0.0, len(priors) - 1
    if budget:
        root = block.whitener[run, group, model]
        residual = max(own - _whiten(root, basis, size, work[1]), 0.0)
        surprise = block.surprise_share * abs(targets[last] - out[0, last])
        earned = (size / budget - block.free_share) * math.sqrt(noise) <= surprise
        if size < budget and residual > block.nugget and earned:
            _append(root, factors, work[1], size, residual + block.nugget)
            combine(block.rows[run, group, model, size], x[1], 0.0, x[1], x.shape[1])
            basis[size], residual = own, residual * block.nugget / (residual + block.nugget)
            block.sizes[run, group, model] = size = size + 1
    for p in range(len(priors)):
        unexplained, known = 1 / priors[p] + residual, _whiten(factors[p], basis, size, work[1])
        shrinking = max(1 - block.floors[a + p] / (priors[p] * known + 1e-30), 1e-12)
        _shrink(factors[p], size, unexplained / shrinking, work, distances)
        step = (targets[p] - out[0, p]) / (unexplained + known)
        combine(coefficients[p], coefficients[p], step, work[2], size)
        out[1, p] = (unexplained + known) * priors[p]


@helper
def _gather(block: Any, run: int, model: int, row: ndarray, x: ndarray) -> None:
    """A map's features into `x[0]`, and those times their scales into `x[1]`."""
    for at in range(x.shape[1]):
        x[0, at] = row[block.columns[model, at]]
        x[1, at] = x[0, at] * block.scales[run, model, at]


@subroutine
def _basis(
    block: Any, run: int, model: int, group: int, x: ndarray, basis: ndarray, distances: ndarray
) -> tuple[int, float, float]:
    """Fill `basis`. Returns its length, the prior variance at x, and the prior mean there."""
    width, scaled, constant = x.shape[1], x[1], block.constant
    offset = dot(block.offsets[model, group], x[0], width) if len(block.offsets) else 0.0
    if not block.rows.shape[3]:
        basis[0] = 1
        combine(basis[1:], scaled, 0.0, scaled, width)
        return width + 1, 0.0, offset
    size, dictionary = block.sizes[run, group, model], block.rows[run, group, model]
    if block.linear:
        for row in range(size):
            basis[row] = dot(dictionary[row], scaled, width) + constant
        return size, dot(scaled, scaled, width) + constant, offset
    _measure(dictionary, scaled, size, block.powers[model] == 1, distances)
    for at in range(0, size, LANES):
        count = min(size - at, LANES)
        store(basis, at, count, exp(load(distances, at, count) * -block.rates[model]) + constant)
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
def _append(root: ndarray, factors: ndarray, whitened: ndarray, size: int, variance: float) -> None:
    scale, new = 1 / math.sqrt(variance), root[size]
    for row in range(size):
        combine(new, new, -scale * whitened[row], root[row], row + 1)
    new[size] = scale
    for p in range(len(factors)):
        combine(factors[p, size], new, 0.0, new, size + 1)


@subroutine
def _shrink(factor: ndarray, size: int, noise: float, work: ndarray, variances: ndarray) -> None:
    """Carlson's update, which keeps the factor triangular, given factor·basis in `work[1]`.

    It goes down strips of columns, so that the running gains stay in a register.
    """
    along, gain, keeps, takes = work[1], work[2], work[3], work[4]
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
