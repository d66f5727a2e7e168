"""`ECOLog.step` over a block of rows, with the plain rule or the certified one and its tally.

`kernels.gaussian` describes the arguments. A certificate is `(squared_radius, origin, bound)`, of
`[beliefs, arms]` and `[beliefs, arms, dim]`; it has no beliefs under the plain rule. A tally is
`(probe, keys, used, rows, sums)`, each with a first axis of beliefs, or of none.

Sixteen problems at a time are projected, then step together in lanes, then absorb their steps.
"""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels.gaussian import Belief, Samples, absorb, find_fault, locate, project, read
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
from torchbandits.kernels.vectors import dot, pick

Certificate = tuple[ndarray, ndarray, float]
Tally = tuple[ndarray, ndarray, ndarray, ndarray, ndarray]

# The rows of a table that has a column for each lane: what the step is given, and what it finds.
MEAN, VARIANCE, REWARD, SQUARED_RADIUS, MIDDLE, REACH = range(6)
ERROR, LOSS, STEP, CURVATURE, GROWTH, VALUE_AT_0, GRADIENT_AT_0 = range(6, 13)


@kernel
def learn(
    start: int,
    stop: int,
    belief: Belief,
    samples: Samples,
    out: ndarray,
    certificate: Certificate,
    tally: Tally,
) -> int:
    """Returns a fault, before anything is changed, or else 0."""
    fault = find_fault(belief, samples, out)
    if not fault:
        along = np.zeros((min(stop - start, LANES), 3, belief[0].shape[2]), out.dtype)
        table = np.zeros((GRADIENT_AT_0 + 1, LANES))
        for first in range(start, stop, LANES):
            group = first, min(stop - first, LANES)
            for turn in range(out.shape[1]):
                _project(group, turn, belief, samples, out, certificate, along, table)
                _step(table, belief[0].shape[2], len(certificate[0]) > 0)
                _absorb(group, turn, belief, samples, out, certificate, tally, along, table)
    return fault


@helper
def _project(
    group: tuple[int, int],
    turn: int,
    belief: Belief,
    samples: Samples,
    out: ndarray,
    certificate: Certificate,
    along: ndarray,
    table: ndarray,
) -> None:
    squared_radius, origin, bound = certificate
    for lane in range(group[1]):
        place = locate(group[0] + lane, out)
        row, arm, table[REWARD, lane], _ = read(samples, place, turn, out)
        x = pick(samples[0][row], place[1], place[2])
        table[MEAN, lane], table[VARIANCE, lane] = project(belief, place[0], arm, x, along[lane])
        if len(squared_radius):
            table[SQUARED_RADIUS, lane] = squared_radius[place[0], arm]
            table[MIDDLE, lane] = dot(origin[place[0], arm], x)
            table[REACH, lane] = bound * math.sqrt(dot(x, x))


@helper
def _step(table: ndarray, dim: int, certified: bool) -> None:
    mean, variance = load(table[MEAN], 0, LANES), load(table[VARIANCE], 0, LANES)
    reward = load(table[REWARD], 0, LANES)
    forecast_loss, miss = loss_and_gradient(forecast_logit(mean, variance), reward)
    step = implicit_step(mean, variance, reward)
    centre = mean + step * variance
    if certified:
        squared_width = maximum(load(table[SQUARED_RADIUS], 0, LANES), 0) * variance
        middle, reach = load(table[MIDDLE], 0, LANES), load(table[REACH], 0, LANES)
        low = clamp(mean - sqrt(squared_width), middle - reach, middle + reach)
        high = clamp(mean + sqrt(squared_width), middle - reach, middle + reach)
        point = touching_point(centre, squared_width * (1 / dim), low, high)
        value, gradient = loss_and_gradient(point, reward)
        curvature = secant_curvature(point, low, high)
        at_mean = gradient + curvature * (mean - point)
        step = -at_mean / (1 + curvature * variance)
        least = value + 0.5 * ((gradient + at_mean) * (mean - point) + at_mean * step * variance)
        at_0 = gradient - curvature * point
        store(table[GROWTH], 0, LANES, 2 * (forecast_loss - least))
        store(table[VALUE_AT_0], 0, LANES, value - 0.5 * (gradient + at_0) * point)
        store(table[GRADIENT_AT_0], 0, LANES, at_0)
    else:
        lesser = softplus_and_sigmoid(-abs(centre))[1]
        curvature = lesser - lesser * lesser
    store(table[ERROR], 0, LANES, -miss)
    store(table[LOSS], 0, LANES, forecast_loss)
    store(table[STEP], 0, LANES, step)
    store(table[CURVATURE], 0, LANES, curvature)


@helper
def _absorb(
    group: tuple[int, int],
    turn: int,
    belief: Belief,
    samples: Samples,
    out: ndarray,
    certificate: Certificate,
    tally: Tally,
    along: ndarray,
    table: ndarray,
) -> None:
    for lane in range(group[1]):
        place = at, run, model, slot = locate(group[0] + lane, out)
        row, arm, reward, weight = read(samples, place, turn, out)
        out[0, row, run, model, slot] = table[ERROR, lane]
        out[1, row, run, model, slot] = -table[LOSS, lane]
        if weight == 0:
            continue
        step, curvature = weight * table[STEP, lane], weight * table[CURVATURE, lane]
        absorb(belief, at, arm, along[lane], table[VARIANCE, lane], step, curvature)
        if len(certificate[0]):
            certificate[0][at, arm] += weight * table[GROWTH, lane]
        x = pick(samples[0][row], run, model)
        kept = _slot(tally, at, x) if len(tally[0]) else -1
        if kept >= 0:
            sums = tally[4][at, kept]
            sums[0] += 1
            sums[1] += reward
            sums[2] += table[VALUE_AT_0, lane]
            sums[3] += table[GRADIENT_AT_0, lane]
            sums[4] += table[CURVATURE, lane]


@helper
def _slot(tally: Tally, at: int, x: ndarray) -> int:
    """The slot that holds x, taking a free one if x is new; -1 if there is none left."""
    probe, keys, used, rows, _ = tally
    slots = keys.shape[1] - 1
    taken, key = min(max(used[at], 0), slots), dot(probe[at], x)
    rounding = 1e-4 * len(x) * math.sqrt(dot(x, x))  # torch may have found the stored keys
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
