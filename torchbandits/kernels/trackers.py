"""`estimators.trackers`, with a map's sixteen trackers as lanes. A `block` is a `TrackerView`.

Sums over features have the state's dtype, and the rest is float64.
"""

import math
from typing import Any, NamedTuple

from numpy import ndarray

from torchbandits.kernels.jit import helper, subroutine
from torchbandits.kernels.lanes import LANES, cast, load, maximum, repeat, sqrt, store, widened
from torchbandits.kernels.logit import Lanes, exp


class TrackerView(NamedTuple):
    """A `Trackers` as the kernels see it."""

    columns: Any
    settings: Any
    intercepts: Any
    intercept_variances: Any
    slopes: Any
    unknown: Any
    centres: Any
    priors: Any
    shared: Any
    shared_variances: Any
    youth: Any
    youth_variances: Any
    logistic: bool
    per_arm: bool
    imagined_arms: float
    first: int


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
def common_part(block: Any, run: int, model: int, row: ndarray) -> tuple[Lanes, Lanes, Lanes]:
    """w·x, its variance, and the prior variance of θ·x."""
    models, width = block.columns.shape
    z = variance = prior = repeat(0, block.shared)
    for feature in range(width):
        x, at = row[block.columns[model, feature]], (run * models + model) * width + feature
        z += _row(block.shared, at) * x
        variance += _row(block.shared_variances, at) * (x * x)
        prior += _row(block.priors, at) * (x * x)
    return widened(z), widened(variance), widened(prior)


@helper
def own_part(
    block: Any,
    run: int,
    model: int,
    arm: int,
    row: ndarray,
    prior: Lanes,
    idle: float,
    youth: float,
) -> tuple[Lanes, Lanes]:
    """The mean and variance of all but the level and w·x. `prior` is `common_part`'s."""
    models, width = block.columns.shape
    place = run * models + model
    group = place * block.intercepts.shape[2] + arm * block.per_arm
    z = sloped = linked = centred = repeat(0, block.slopes)
    for feature in range(width):
        x, at = row[block.columns[model, feature]], group * width + feature
        variance = _row(block.unknown, at) * _row(block.priors, place * width + feature)
        centre = _row(block.centres, at)
        z += _row(block.slopes, at) * x
        sloped += variance * (x * x)
        linked += variance * centre * x
        centred += variance * centre * centre
    kept, kept_slopes = _kept(block, idle * block.per_arm)
    first, at_zero = _wide_row(block.settings, 0), _row(block.intercept_variances, group) + centred
    own = first + kept * kept * (widened(at_zero) - first)
    own += prior + kept_slopes * (
        kept_slopes * (widened(sloped) - prior) - 2 * kept * widened(linked)
    )
    own += youth * youth * _wide_row(block.youth_variances, place)
    mean = kept * _wide_row(block.intercepts, group) + kept_slopes * widened(z)
    return mean + youth * _wide_row(block.youth, place), maximum(own, 0)


@helper
def _kept(block: Any, rewards: float) -> tuple[Lanes, Lanes]:
    return exp(_wide_row(block.settings, 2) * -rewards), exp(
        _wide_row(block.settings, 3) * -rewards
    )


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
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    models, width = block.columns.shape
    place, like = run * models + model, block.slopes
    group = place * block.intercepts.shape[2] + arm * block.per_arm
    kept, wide_kept = _kept(block, idle * block.per_arm + 1)
    kept_slopes, lost = cast(wide_kept, like), cast(1 - wide_kept * wide_kept, like)
    z = loosened = sloped = linked = common = repeat(0, like)
    for feature in range(width):
        x = row[block.columns[model, feature]]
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
    if block.logistic:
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
    for feature in range(width):
        x = row[block.columns[model, feature]]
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
