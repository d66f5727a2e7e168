"""`estimators.trackers`, with a map's sixteen trackers as lanes.

A `block` is the `view` of a `Trackers`. Sums over features have the state's dtype, and the rest is
float64.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import helper, subroutine
from torchbandits.kernels.lanes import LANES, cast, load, repeat, sqrt, store, widened
from torchbandits.kernels.logit import Lanes, exp
from torchbandits.kernels.packs import Pack, arrays_of


def view(block: Any, first: int) -> Pack:
    """`first` is the place of the first of these agents among a policy's."""
    return Pack(
        **arrays_of(block),
        x=block.slopes.new_zeros(block.columns.shape[1]).numpy(),
        imagined_arms=float(block.tracking.imagined_arms),
        per_arm=block.per_arm,
        first=first,
    )


@helper
def _row(array: ndarray, at: int) -> Lanes:
    return load(array, at * LANES, LANES)


@helper
def _wide_row(array: ndarray, at: int) -> Lanes:
    return widened(load(array, at * LANES, LANES))


@helper
def _put(array: ndarray, at: int, values: Lanes) -> None:
    store(array, at * LANES, LANES, values)


@helper
def chance(z: Lanes, variance: Lanes) -> tuple[Lanes, Lanes]:
    shrink = 1 / sqrt(1 + math.pi / 8 * variance)
    return 1 / (1 + exp(-shrink * z)), shrink


@helper
def _gather(block: Any, model: int, row: ndarray) -> None:
    for at, column in enumerate(block.columns[model]):
        block.x[at] = row[np.uint64(column)]


@helper
def common_part(block: Any, run: int, model: int, row: ndarray) -> tuple[Lanes, Lanes, Lanes]:
    """w·x, its variance, and the prior variance of θ·x."""
    models, width = block.columns.shape
    _gather(block, model, row)
    z = variance = prior = repeat(0, block.shared)
    for at, x in enumerate(block.x, (run * models + model) * width):
        z += _row(block.shared, at) * x
        variance += _row(block.shared_variances, at) * (x * x)
        prior += _row(block.priors, at) * (x * x)
    return widened(z), widened(variance), widened(prior)


@helper
def own_part(
    block: Any, run: int, model: int, arm: int, prior: Lanes, idle: float, youth: float
) -> tuple[Lanes, Lanes]:
    """The mean and variance of all but the level and w·x, at the last row of `common_part`."""
    models, width = block.columns.shape
    place, like = run * models + model, block.slopes
    group = place * block.intercepts.shape[2] + arm * block.per_arm
    kept, kept_slopes = _kept(block, idle * block.per_arm)
    of_centre, of_x = cast(kept, like), cast(kept_slopes, like)
    z = sloped = repeat(0, like)
    for feature, x in enumerate(block.x):
        at, gap = group * width + feature, of_x * x
        gap -= of_centre * _row(block.centres, at)
        sloped += _row(block.unknown, at) * _row(block.priors, place * width + feature) * gap * gap
        z += _row(block.slopes, at) * x
    first = _wide_row(block.settings, 0)
    own = first + kept * kept * (_wide_row(block.intercept_variances, group) - first)
    own += widened(sloped) + (1 - kept_slopes * kept_slopes) * prior
    own += youth * youth * _wide_row(block.youth_variances, place)
    mean = kept * _wide_row(block.intercepts, group) + kept_slopes * widened(z)
    return mean + youth * _wide_row(block.youth, place), own


@helper
def _kept(block: Any, rewards: float) -> tuple[Lanes, Lanes]:
    rates = _wide_row(block.settings, 2), _wide_row(block.settings, 3)
    return exp(rates[0] * -rewards), exp(rates[1] * -rewards)


@helper
def track(
    block: Any,
    run: int,
    model: int,
    arm: int,
    row: ndarray,
    target: float,
    level: tuple[Lanes, Lanes],
    idle: float,
    youth: float,
    logistic: bool,
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Learn a target. Returns `surprise`'s results."""
    models, width = block.columns.shape
    _gather(block, model, row)
    place, like = run * models + model, block.slopes
    group = place * block.intercepts.shape[2] + arm * block.per_arm
    kept, wide_kept = _kept(block, idle * block.per_arm + 1)
    kept_slopes, lost = cast(wide_kept, like), cast(1 - wide_kept * wide_kept, like)
    z = loosened = sloped = linked = common = repeat(0, like)
    for feature, x in enumerate(block.x):
        at, of_map = group * width + feature, place * width + feature
        before, centre = _row(block.unknown, at), _row(block.centres, at)
        prior, unknown = _row(block.priors, of_map), before + lost * (1 - before)
        staying, slope = kept_slopes * before / unknown, kept_slopes * _row(block.slopes, at)
        loosened += prior * before * centre * centre * (1 - kept_slopes * staying)
        centre = centre * staying * cast(kept, like)
        gain = prior * unknown * (x - centre)
        sloped += gain * (x - centre)
        linked += gain * centre
        common += _row(block.shared_variances, of_map) * (x * x)
        z += (slope + _row(block.shared, of_map)) * x
        _put(block.slopes, at, slope)
        _put(block.unknown, at, unknown)
        _put(block.centres, at, centre)
    first, intercept = _wide_row(block.settings, 0), kept * _wide_row(block.intercepts, group)
    variance = widened(_row(block.intercept_variances, group) + loosened)
    variance = first + kept * kept * (variance - first)
    youth_mean = _wide_row(block.youth, place)
    youth_variance = _wide_row(block.youth_variances, place)
    youth_gain = youth_variance * youth
    mean = level[0] + intercept + youth * youth_mean + widened(z)
    spread = level[1] + variance + youth * youth_gain + widened(sloped) + widened(common)
    if logistic:
        mean, shrink = chance(mean, spread)
        step, curvature = shrink * (target - mean), shrink * shrink * mean * (1 - mean)
        spread = repeat(1, mean)
    else:
        spread = 1 + spread
        step, curvature = (target - mean) / spread, 1 / spread
    moved = variance * curvature / (1 - curvature * widened(sloped))
    _put(block.intercepts, group, intercept + (variance - widened(linked)) * step)
    _put(block.intercept_variances, group, variance * (1 - moved))
    _put(block.youth, place, youth_mean + youth_gain * step)
    _put(block.youth_variances, place, youth_variance - youth_gain * youth_gain * curvature)
    g, h, moved_by = cast(step, like), cast(curvature, like), cast(moved, like)
    for feature, x in enumerate(block.x):
        at, of_map = group * width + feature, place * width + feature
        unknown, centre = _row(block.unknown, at), _row(block.centres, at)
        gain = _row(block.priors, of_map) * unknown * (x - centre)
        _put(block.slopes, at, _row(block.slopes, at) + gain * g)
        _put(block.unknown, at, unknown * (1 - gain * (x - centre) * h))
        _put(block.centres, at, centre + moved_by * (x - centre))
        common = _row(block.shared_variances, of_map)
        _put(block.shared, of_map, _row(block.shared, of_map) + common * x * g)
        _put(block.shared_variances, of_map, common - (common * x) * (common * x) * h)
    return mean, spread, step, curvature


@subroutine
def fit_priors(block: Any, run: int, model: int, noise: ndarray, tiny: float) -> None:
    models, width = block.columns.shape
    place, groups, imagined = run * models + model, block.intercepts.shape[2], block.imagined_arms
    for feature in range(width):
        squares, known = repeat(0, noise), repeat(0, block.unknown)
        for group in range(place * groups, (place + 1) * groups):
            slope = _wide_row(block.slopes, group * width + feature)
            squares += slope * slope
            known += 1 - _row(block.unknown, group * width + feature)
        prior = imagined * _wide_row(block.settings, 1) + squares / (_row(noise, 0) + tiny)
        new = cast(prior / (imagined + widened(known)), known)
        ratio = new / _row(block.priors, place * width + feature)
        _put(block.priors, place * width + feature, new)
        for group in range(place * groups, (place + 1) * groups):
            at = group * width + feature
            unknown, old = _row(block.unknown, at), _row(block.slopes, at)
            scale = unknown + (1 - unknown) * ratio
            move = old * (ratio / scale - 1)
            moved = _row(block.intercepts, group) - _row(block.centres, at) * move
            _put(block.intercepts, group, moved)
            _put(block.slopes, at, old + move)
            _put(block.unknown, at, unknown / scale)
