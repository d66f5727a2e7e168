"""`ECOLog.step` over a block of rows, with the plain rule or the certified one and its tally.

`kernels.gaussian` describes the arguments. A certificate is `(squared_radius, origin, bound)`, of
`[beliefs, arms]` and `[beliefs, arms, dim]`; it has no beliefs under the plain rule. A tally is
`(probe, keys, used, rows, sums)`, each with a first axis of beliefs, or of none.

Sixteen problems at a time are projected, then step together in lanes, then absorb their steps.
"""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels.gaussian import (
    ERROR,
    LOG_LIKELIHOOD,
    REWARD,
    WEIGHT,
    Belief,
    Samples,
    absorb,
    find_fault,
    locate,
    project,
)
from torchbandits.kernels.jit import helper, kernel
from torchbandits.kernels.lanes import LANES, bits, load, lowest_bit, maximum, sqrt, store
from torchbandits.kernels.logit import (
    clamp,
    forecast_logit,
    implicit_step,
    loss_and_gradient,
    secant_curvature,
    softplus_and_sigmoid,
    touching_point,
)
from torchbandits.kernels.vectors import dot

Certificate = tuple[ndarray, ndarray, float]
Tally = tuple[ndarray, ndarray, ndarray, ndarray, ndarray]
Visit = tuple[int, int, int]  # the first problem, how many there are, and their turn

# The rows of `lanes`, with a column for each problem: what the step is given, then what it finds.
MEAN, VARIANCE, CLICK, SQUARED_RADIUS, MIDDLE, REACH = range(6)
MISS, LOSS, STEP, CURVATURE, GROWTH, VALUE_AT_0, GRADIENT_AT_0 = range(6, 13)


@kernel
def learn(
    start: int, stop: int, belief: Belief, samples: Samples, certificate: Certificate, tally: Tally
) -> int:
    """Returns a fault, before anything is changed, or else 0."""
    _, arms, dim = belief[0].shape
    fault = find_fault(samples, arms)
    if not fault:
        along = np.zeros((min(stop - start, LANES), 3, dim), belief[0].dtype)
        lanes = np.zeros((GRADIENT_AT_0 + 1, LANES))
        for first in range(start, stop, LANES):
            for turn in range(len(samples[0])):
                visit = first, min(stop - first, LANES), turn
                _project(visit, belief, samples, certificate, along, lanes)
                _step(lanes, dim, len(certificate[0]) > 0)
                _absorb(visit, belief, samples, certificate, tally, along, lanes)
    return fault


@helper
def _project(
    visit: Visit,
    belief: Belief,
    samples: Samples,
    certificate: Certificate,
    along: ndarray,
    lanes: ndarray,
) -> None:
    (first, count, turn), (squared_radius, origin, bound) = visit, certificate
    for lane in range(count):
        row, at, arm = locate(samples, first + lane, turn)
        x, dim = samples[0][row, at], along.shape[2]
        lanes[CLICK, lane] = samples[1][REWARD, row, first + lane]
        lanes[MEAN, lane], lanes[VARIANCE, lane] = project(belief, at, arm, x, along[lane], dim)
        if len(squared_radius):
            lanes[SQUARED_RADIUS, lane] = squared_radius[at, arm]
            lanes[MIDDLE, lane] = dot(origin[at, arm], x, dim)
            lanes[REACH, lane] = bound * math.sqrt(dot(x, x, dim))


@helper
def _step(lanes: ndarray, dim: int, certified: bool) -> None:
    mean, variance = load(lanes[MEAN], 0, LANES), load(lanes[VARIANCE], 0, LANES)
    reward = load(lanes[CLICK], 0, LANES)
    forecast_loss, miss = loss_and_gradient(forecast_logit(mean, variance), reward)
    step = implicit_step(mean, variance, reward)
    centre = mean + step * variance
    if certified:
        squared_width = maximum(load(lanes[SQUARED_RADIUS], 0, LANES), 0) * variance
        middle, reach = load(lanes[MIDDLE], 0, LANES), load(lanes[REACH], 0, LANES)
        low = clamp(mean - sqrt(squared_width), middle - reach, middle + reach)
        high = clamp(mean + sqrt(squared_width), middle - reach, middle + reach)
        point = touching_point(centre, squared_width * (1 / dim), low, high)
        value, gradient = loss_and_gradient(point, reward)
        curvature = secant_curvature(point, low, high)
        at_mean = gradient + curvature * (mean - point)
        step = -at_mean / (1 + curvature * variance)
        least = value + 0.5 * ((gradient + at_mean) * (mean - point) + at_mean * step * variance)
        at_0 = gradient - curvature * point
        store(lanes[GROWTH], 0, LANES, 2 * (forecast_loss - least))
        store(lanes[VALUE_AT_0], 0, LANES, value - 0.5 * (gradient + at_0) * point)
        store(lanes[GRADIENT_AT_0], 0, LANES, at_0)
    else:
        lesser = softplus_and_sigmoid(-abs(centre))[1]
        curvature = lesser - lesser * lesser
    store(lanes[MISS], 0, LANES, miss)
    store(lanes[LOSS], 0, LANES, forecast_loss)
    store(lanes[STEP], 0, LANES, step)
    store(lanes[CURVATURE], 0, LANES, curvature)


@helper
def _absorb(
    visit: Visit,
    belief: Belief,
    samples: Samples,
    certificate: Certificate,
    tally: Tally,
    along: ndarray,
    lanes: ndarray,
) -> None:
    (first, count, turn), (x, results, _) = visit, samples
    for lane in range(count):
        row, at, arm = locate(samples, first + lane, turn)
        results[ERROR, row, first + lane] = -lanes[MISS, lane]
        results[LOG_LIKELIHOOD, row, first + lane] = -lanes[LOSS, lane]
        weight = results[WEIGHT, row, first + lane]
        if weight == 0:
            continue
        step, curvature = weight * lanes[STEP, lane], weight * lanes[CURVATURE, lane]
        absorb(belief, at, arm, along[lane], lanes[VARIANCE, lane], step, curvature, x.shape[2])
        if len(certificate[0]):
            certificate[0][at, arm] += weight * lanes[GROWTH, lane]
        slot = _slot(tally, at, x[row, at]) if len(tally[0]) else -1
        if slot >= 0:
            sums = tally[4][at, slot]
            sums[0] += 1
            sums[1] += lanes[CLICK, lane]
            sums[2] += lanes[VALUE_AT_0, lane]
            sums[3] += lanes[GRADIENT_AT_0, lane]
            sums[4] += lanes[CURVATURE, lane]


@helper
def _slot(tally: Tally, at: int, x: ndarray) -> int:
    """The slot that holds x, taking a free one if x is new; -1 if there is none left."""
    probe, keys, used, rows, _ = tally
    slots = keys.shape[1] - 1
    taken, key = min(max(used[at], 0), slots), dot(probe[at], x, len(x))
    rounding = 1e-4 * len(x) * math.sqrt(dot(x, x, len(x)))  # torch may have found the stored keys
    for first in range(0, taken, LANES):
        count = min(taken - first, LANES)
        near = bits(abs(load(keys[at], first, count) - key) <= rounding) & ((1 << count) - 1)
        while near:
            slot = first + lowest_bit(near)
            same = True
            for axis in range(len(x)):
                same &= rows[at, slot, axis] == x[axis]
            if same:
                return slot
            near &= near - 1
    if taken == slots:
        return -1
    keys[at, taken], used[at] = key, taken + 1
    for axis in range(len(x)):
        rows[at, taken, axis] = x[axis]
    return taken
