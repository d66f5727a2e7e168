"""`ECOLog.step` over a block of rows, with the plain rule or the certified one and its tally.

`kernels.groups` describes the arguments. A certificate is `(squared_radius, origin, bound)`, of
`[beliefs, arms]` and `[beliefs, arms, dim]`; it has no beliefs under the plain rule. A tally is
`(probe, keys, used, rows, sums)`: one probe, and the rest with a first axis of beliefs; or none.
"""

import math

from numpy import ndarray

from torchbandits.kernels.gaussian import Belief
from torchbandits.kernels.groups import (
    CURVATURE,
    ERROR,
    LOG_LIKELIHOOD,
    MEAN,
    REWARD,
    RULES_OWN,
    STEP,
    VARIANCE,
    WEIGHT,
    Samples,
    Scratch,
    Visit,
    absorb_group,
    find_fault,
    prepare,
    project_group,
)
from torchbandits.kernels.jit import bare_kernel, helper, kernel, subroutine
from torchbandits.kernels.lanes import (
    LANES,
    bits,
    load,
    lowest_bit,
    maximum,
    prefetch,
    sqrt,
    store,
)
from torchbandits.kernels.linalg import dot
from torchbandits.kernels.logit import (
    clamp,
    forecast_logit,
    implicit_step,
    loss_and_gradient,
    secant_curvature,
    softplus_and_sigmoid,
    touching_point,
)

Certificate = tuple[ndarray, ndarray, float]
Tally = tuple[ndarray, ndarray, ndarray, ndarray, ndarray]

OWN_ROWS = 8
SQUARED_RADIUS, MIDDLE, LENGTH, KEY, LIKELY_SLOT, GROWTH, VALUE_AT_0, GRADIENT_AT_0 = range(
    RULES_OWN, RULES_OWN + OWN_ROWS
)
LEVEL, LEVEL_VARIANCE = RULES_OWN, RULES_OWN + 1  # in their place, for `learn_weighted`


@kernel
def learn(
    start: int, stop: int, belief: Belief, samples: Samples, certificate: Certificate, tally: Tally
) -> int:
    """Returns a fault, before anything is changed, or else 0."""
    fault = find_fault(samples, belief[0].shape[1])
    size, scratch = prepare(belief, OWN_ROWS)
    for first in range(start, start if fault else stop, size):
        for turn in range(len(samples[0])):
            visit = first, min(stop - first, size), turn
            learn_group(visit, belief, samples, certificate, tally, scratch)
    return fault


@kernel
def learn_weighted(start: int, stop: int, belief: Belief, samples: Samples, level: ndarray) -> int:
    """`WeightedECOLog.step`. `level` is `[beliefs, arms, 2]`, or has no beliefs."""
    fault = find_fault(samples, belief[0].shape[1])
    size, scratch = prepare(belief, 2)
    lanes, places, _ = scratch
    for first in range(start, start if fault else stop, size):
        for turn in range(len(samples[0])):
            visit = first, min(stop - first, size), turn
            project_group(visit, belief, samples, scratch)
            for lane in range(visit[1] if len(level) else 0):
                lanes[LEVEL, lane] = level[places[1, lane], 0, 0]
                lanes[LEVEL_VARIANCE, lane] = level[places[1, lane], 0, 1]
            _weighted_step(lanes)
            absorb_group(visit, belief, samples, scratch)
            for lane in range(visit[1] if len(level) else 0):
                for arm in range(level.shape[1]):
                    level[places[1, lane], arm, 0] = lanes[LEVEL, lane]
                    level[places[1, lane], arm, 1] = lanes[LEVEL_VARIANCE, lane]
    return fault


@subroutine
def _weighted_step(lanes: ndarray) -> None:
    level, level_variance = load(lanes[LEVEL], 0, LANES), load(lanes[LEVEL_VARIANCE], 0, LANES)
    reward, weight = load(lanes[REWARD], 0, LANES), load(lanes[WEIGHT], 0, LANES)
    mean, own_variance = load(lanes[MEAN], 0, LANES) + level, load(lanes[VARIANCE], 0, LANES)
    variance = (own_variance + level_variance) * weight
    forecast_loss, miss = loss_and_gradient(forecast_logit(mean, variance), reward)
    step = implicit_step(mean, variance, reward)
    lesser = softplus_and_sigmoid(-abs(mean + step * variance))[1]
    curvature = (lesser - lesser * lesser) * weight
    information = curvature / (1 + curvature * own_variance)
    store(lanes[ERROR], 0, LANES, -miss)
    store(lanes[LOG_LIKELIHOOD], 0, LANES, -forecast_loss)
    store(lanes[STEP], 0, LANES, step * weight)
    store(lanes[CURVATURE], 0, LANES, curvature / (1 + curvature * level_variance))
    store(lanes[LEVEL], 0, LANES, level + step * weight * level_variance)
    store(lanes[LEVEL_VARIANCE], 0, LANES, level_variance / (1 + information * level_variance))


@bare_kernel
def learn_group(
    visit: Visit,
    belief: Belief,
    samples: Samples,
    certificate: Certificate,
    tally: Tally,
    scratch: Scratch,
) -> None:
    certified = len(certificate[0]) > 0
    project_group(visit, belief, samples, scratch)
    _look_up(visit[1] * certified, samples[0], certificate, tally, scratch)
    _step(scratch[0], belief[0].shape[2], certified, certificate[2])
    absorb_group(visit, belief, samples, scratch)
    _record(visit[1] * certified, samples[0], certificate[0], tally, scratch)


@subroutine
def _look_up(
    count: int, x: ndarray, certificate: Certificate, tally: Tally, scratch: Scratch
) -> None:
    """What the certified step needs besides the projection, and each sample's likely slot."""
    (squared_radius, origin, _), (lanes, places, _), dim = certificate, scratch, x.shape[2]
    for lane in range(count):
        row, at, arm = places[0, lane], places[1, lane], places[2, lane]
        features = x[row, at]
        lanes[LENGTH, lane] = math.sqrt(dot(features, features, dim))
        lanes[SQUARED_RADIUS, lane] = squared_radius[at, arm]
        lanes[MIDDLE, lane] = dot(origin[at, arm], features, dim)
        if len(tally[0]):
            lanes[KEY, lane] = dot(tally[0][0], features, dim)
    # A slot comes into the cache while the step is found, and is only then compared with x.
    (_, keys, _, rows, sums) = tally
    for lane in range(count if len(keys) else 0):
        at = places[1, lane]
        slot = _next_near(tally, at, 0, lanes[KEY, lane], lanes[LENGTH, lane])
        lanes[LIKELY_SLOT, lane], place = slot, at * keys.shape[1] + slot
        for end in range(2):
            prefetch(rows, (place + end) * dim - end)
            prefetch(sums, (place + end) * sums.shape[2] - end)


@subroutine
def _step(lanes: ndarray, dim: int, certified: bool, bound: float) -> None:
    mean, variance = load(lanes[MEAN], 0, LANES), load(lanes[VARIANCE], 0, LANES)
    reward = load(lanes[REWARD], 0, LANES)
    forecast_loss, miss = loss_and_gradient(forecast_logit(mean, variance), reward)
    step = implicit_step(mean, variance, reward)
    centre = mean + step * variance
    if certified:
        squared_width = maximum(load(lanes[SQUARED_RADIUS], 0, LANES), 0) * variance
        middle, reach = load(lanes[MIDDLE], 0, LANES), bound * load(lanes[LENGTH], 0, LANES)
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
    store(lanes[ERROR], 0, LANES, -miss)
    store(lanes[LOG_LIKELIHOOD], 0, LANES, -forecast_loss)
    store(lanes[STEP], 0, LANES, step * load(lanes[WEIGHT], 0, LANES))
    store(lanes[CURVATURE], 0, LANES, curvature * load(lanes[WEIGHT], 0, LANES))


@subroutine
def _record(
    count: int, x: ndarray, squared_radius: ndarray, tally: Tally, scratch: Scratch
) -> None:
    lanes, places, _ = scratch
    for lane in range(count):
        row, at, weight = places[0, lane], places[1, lane], lanes[WEIGHT, lane]
        squared_radius[at, places[2, lane]] += weight * lanes[GROWTH, lane]
        if weight == 0 or not len(tally[0]):
            continue
        likely, key, length = int(lanes[LIKELY_SLOT, lane]), lanes[KEY, lane], lanes[LENGTH, lane]
        slot = _slot(tally, at, x[row, at], likely, key, length)
        if slot >= 0:
            sums = tally[4][at, slot]
            sums[0] += 1
            sums[1] += lanes[REWARD, lane]
            sums[2] += lanes[VALUE_AT_0, lane]
            sums[3] += lanes[GRADIENT_AT_0, lane]
            sums[4] += lanes[CURVATURE, lane]


@helper
def _next_near(tally: Tally, at: int, slot: int, key: float, length: float) -> int:
    """The first slot from `slot` on whose key is about `key`, or else the first free one."""
    probe, keys, used, _, _ = tally
    taken, start = min(max(used[at], 0), keys.shape[1] - 1), at * keys.shape[1]
    rounding = 1e-5 * probe.shape[1] * length  # torch may have found the stored keys
    for first in range(slot, taken, LANES):
        count = min(taken - first, LANES)
        for end in (first, first + count - 1):
            prefetch(keys, start + end + LANES * keys.shape[1])  # for the next group
        near = bits(abs(load(keys, start + first, count) - key) <= rounding) & ((1 << count) - 1)
        if near:
            return first + lowest_bit(near)
    return taken


@helper
def _slot(tally: Tally, at: int, x: ndarray, slot: int, key: float, length: float) -> int:
    """The slot from `slot` on that holds x, taking a free one if x is new; -1 if none is left."""
    (_, keys, used, rows, _), dim = tally, len(x)
    while slot < min(used[at], keys.shape[1] - 1):
        differences = 0
        for axis in range(0, dim, LANES):
            rest = min(dim - axis, LANES)
            stored = load(rows, (at * keys.shape[1] + slot) * dim + axis, rest)
            differences |= bits(abs(stored - load(x, axis, rest)) > 0)
        if not differences:
            return slot
        slot = _next_near(tally, at, slot + 1, key, length)
    if slot == keys.shape[1] - 1:
        return -1
    keys[at, slot], used[at] = key, slot + 1
    for axis in range(dim):
        rows[at, slot, axis] = x[axis]
    return slot
