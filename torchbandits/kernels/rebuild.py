"""`CertifiedRule._rebuild` for narrow beliefs, with a belief's slots side by side in lanes.

With F the factor and u = F⁻ᵀ(θ − θ_t), the old set is the ball ‖u‖² ≤ β. The new parabolas change
that quadratic to uᵀ·metric·u + 2·pull·u.
"""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels.ecolog import Certificate
from torchbandits.kernels.gaussian import Belief, means
from torchbandits.kernels.jit import kernel, subroutine
from torchbandits.kernels.lanes import LANES, gather, load, repeat, sqrt, store, total
from torchbandits.kernels.linalg import factorise, forward, inner
from torchbandits.kernels.logit import minorant, softplus_and_sigmoid


@kernel
def rebuild(start: int, stop: int, belief: Belief, rule: Certificate) -> None:
    _, slots, dim = rule.vectors.shape
    tiles, fresh = np.empty((2, dim, LANES)), np.empty((3, slots))
    metric, pull, column = np.empty((dim, dim)), np.empty(dim), np.empty(dim)
    for at in range(start, stop):
        mean, factor, totals = belief.mean[at, 0], belief.factor[at, 0], rule.totals[at]
        used, beta = 0, rule.squared_radius[at, 0]
        while used < slots - 1 and totals[used, 0] > 0:
            used += 1
        for i in range(dim):
            pull[i] = 0
            for j in range(i + 1):
                metric[i, j] = i == j
        for first in range(0, used, LANES):
            count = min(used - first, LANES)
            beta -= 2 * _refit((at, first, count), belief, rule, (tiles, fresh, metric, pull))
        if not factorise(metric, dim):
            continue
        forward(metric, pull, dim)
        beta, log_shrinkage = beta + inner(pull, pull, dim), 0.0
        for i in range(dim):
            log_shrinkage -= 2 * math.log(metric[i, i]) / dim  # that holds 1/L
        if not 0 < beta < math.exp(log_shrinkage) * rule.squared_radius[at, 0]:
            continue
        rule.squared_radius[at, 0] = beta
        for j in range(dim):
            for i in range(dim):
                column[i] = factor[i, j]
            forward(metric, column, dim)
            mean[j] -= inner(pull, column, dim)
            for i in range(dim):
                factor[i, j] = column[i]
        for slot in range(used):
            for part in range(3):
                totals[slot, 2 + part] = fresh[part, slot]


@subroutine
def _refit(
    slots: tuple[int, int, int], belief: Belief, rule: Certificate, scratch: tuple[ndarray, ...]
) -> float:
    """Fit some slots' parabolas again, and add their change to the quadratic. Returns it at θ_t."""
    (at, first, count), (tiles, fresh, metric, pull) = slots, scratch
    x, whitened, dim, totals = tiles[0], tiles[1], len(pull), rule.totals[at, first]
    square = variance = repeat(0, x)
    for axis in range(dim):
        store(x, axis * LANES, LANES, gather(rule.vectors[at, first], axis, dim, count))
    for axis in range(dim):
        feature, row = (
            load(x[axis], 0, LANES),
            means(belief.factor, (at * dim + axis) * dim, x, dim),
        )
        square, variance = square + feature * feature, variance + row * row
        store(whitened[axis], 0, LANES, row)
    mean, middle = means(belief.mean, at * dim, x, dim), means(rule.origin, at * dim, x, dim)
    squared_width = max(rule.squared_radius[at, 0], 0.0) * variance
    point, curvature = minorant(mean, mean, squared_width, middle, rule.bound * sqrt(square), dim)
    samples, clicks = gather(totals, 0, 5, count), gather(totals, 1, 5, count)
    height, rise = softplus_and_sigmoid(point)
    curvature, at_point = samples * curvature, samples * rise - clicks
    gradient = at_point - curvature * point
    value = samples * height - clicks * point - 0.5 * (at_point + gradient) * point
    for part, new in enumerate((value, gradient, curvature)):
        store(fresh[part], first, count, new)
    value -= gather(totals, 2, 5, count)
    gradient -= gather(totals, 3, 5, count)
    curvature -= gather(totals, 4, 5, count)
    at_mean = gradient + curvature * mean
    for i in range(dim):
        row = load(whitened[i], 0, LANES)
        pull[i] += total(at_mean * row)
        for j in range(i + 1):
            metric[i, j] += total(curvature * row * load(whitened[j], 0, LANES))
    return total(value + 0.5 * (gradient + at_mean) * mean)
