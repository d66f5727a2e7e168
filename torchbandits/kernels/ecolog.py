"""The steps of `ECOLog`, with the plain rule or the certified one, and of `WeightedECOLog`."""

from typing import NamedTuple

from numpy import ndarray

from torchbandits.kernels.gaussian import Belief
from torchbandits.kernels.groups import (
    Group,
    Samples,
    Scratch,
    absorb_group,
    belief_of,
    prepare,
    project_group,
    report,
    rewards_and_weights,
)
from torchbandits.kernels.jit import helper, kernel, subroutine
from torchbandits.kernels.lanes import LANES, gather, load, maximum, on_stack, sqrt, store, widened
from torchbandits.kernels.linalg import inner
from torchbandits.kernels.logit import (
    Lanes,
    forecast_logit,
    implicit_gradient,
    loss_and_gradient,
    minorant,
    slope,
)

ROWS = 4 * LANES  # room to take lanes apart, or to put them together


class Certificate(NamedTuple):
    """`CertifiedRule`'s state. The plain rule's has no beliefs, nor has a tally that is absent."""

    squared_radius: ndarray  # `[beliefs, arms or 1]`
    origin: ndarray  # `[beliefs, arms or 1, dim]`
    bound: float
    vectors: ndarray  # the tally's, `[beliefs, slots + 1, dim]`
    totals: ndarray  # `[beliefs, slots + 1, 5]`


@kernel
def learn(start: int, stop: int, belief: Belief, samples: Samples, rule: Certificate) -> None:
    size, scratch = prepare(belief)
    for first in range(start, stop, size):
        learn_group((first, min(stop - first, size)), belief, samples, rule, scratch)


@kernel
def learn_weighted(
    start: int, stop: int, belief: Belief, samples: Samples, levels: ndarray
) -> None:
    """`levels` is `[beliefs, arms, 2]`, or has no beliefs."""
    (size, scratch), arms = prepare(belief), levels.shape[1]
    for first in range(start, stop, size):
        group = first, min(stop - first, size)
        count = group[1] if len(levels) else 0
        level = widened(gather(levels, 2 * arms * first, 2 * arms, count))
        level_variance = widened(gather(levels, 2 * arms * first + 1, 2 * arms, count))
        own_mean, own_variance = project_group(group, belief, samples, scratch)
        reward, weight = rewards_and_weights(group, samples)
        mean, variance = own_mean + level, (own_variance + level_variance) * weight
        _, step = _forecast_and_step(group, samples, mean, variance, reward)
        curvature, step = slope(mean + step * variance) * weight, step * weight
        own_curvature = curvature / (1 + curvature * level_variance)
        absorb_group(group, belief, samples, scratch, step, own_curvature)
        information, moved = (
            curvature / (1 + curvature * own_variance),
            on_stack(ROWS, scratch.step),
        )
        store(moved, 0, LANES, level + step * level_variance)
        store(moved, LANES, LANES, level_variance / (1 + information * level_variance))
        for lane in range(count):
            for arm in range(arms):
                levels[first + lane, arm, 0] = moved[lane]
                levels[first + lane, arm, 1] = moved[LANES + lane]


@subroutine
def learn_group(
    group: Group, belief: Belief, samples: Samples, rule: Certificate, scratch: Scratch
) -> None:
    mean, variance = project_group(group, belief, samples, scratch)
    reward, weight = rewards_and_weights(group, samples)
    forecast_loss, step = _forecast_and_step(group, samples, mean, variance, reward)
    centre = mean + step * variance
    if len(rule.squared_radius):
        squared_radius, middle, reach = _look_up(group, samples, rule)
        squared_width = maximum(squared_radius, 0) * variance
        point, curvature = minorant(centre, mean, squared_width, middle, reach, samples.x.shape[1])
        value, gradient = loss_and_gradient(point, reward)
        offset = mean - point
        step = -(gradient + curvature * offset) / (1 + curvature * variance)
        growth = 2 * (forecast_loss - value) - gradient * (offset + step * variance) + offset * step
        at_0 = gradient - curvature * point
        parabola = value - 0.5 * (gradient + at_0) * point, at_0, curvature
        _record(group, samples, rule, squared_radius + weight * growth, parabola)
    else:
        curvature = slope(centre)
    absorb_group(group, belief, samples, scratch, step * weight, curvature * weight)


@helper
def _forecast_and_step(
    group: Group, samples: Samples, mean: Lanes, variance: Lanes, reward: Lanes
) -> tuple[Lanes, Lanes]:
    """Reports the forecast, and returns its loss and the implicit step."""
    loss, gradient = loss_and_gradient(forecast_logit(mean, variance), reward)
    report(group, samples, -gradient, -loss)
    return loss, -implicit_gradient(mean, variance, reward)


@helper
def _look_up(group: Group, samples: Samples, rule: Certificate) -> tuple[Lanes, Lanes, Lanes]:
    """β, and the middle and the reach of the logits that the norm bound allows."""
    (first, count), dim = group, samples.x.shape[1]
    found = on_stack(ROWS, rule.squared_radius)
    for lane in range(count):
        at, arm = belief_of(samples, first + lane), samples.arm[first + lane]
        x = samples.x[at]
        found[lane] = rule.squared_radius[at, arm]
        found[LANES + lane] = inner(rule.origin[at, arm], x, dim)
        found[2 * LANES + lane] = inner(x, x, dim)
    reach = rule.bound * sqrt(load(found, 2 * LANES, count))
    return load(found, 0, count), load(found, LANES, count), reach


@helper
def _record(
    group: Group, samples: Samples, rule: Certificate, beta: Lanes, parabola: tuple[Lanes, ...]
) -> None:
    """Keep the new β, and add each sample to the tally."""
    (first, count), rows = group, on_stack(ROWS, rule.totals)
    for row, values in enumerate((*parabola, beta)):
        store(rows, row * LANES, LANES, values)
    for lane in range(count):
        at, arm = belief_of(samples, first + lane), samples.arm[first + lane]
        rule.squared_radius[at, arm] = rows[3 * LANES + lane]
        if len(rule.totals) and samples.weight[first + lane] != 0:
            sums = rule.totals[at, _slot(rule.vectors[at], rule.totals[at], samples.x[at])]
            sums[0] += 1
            sums[1] += samples.reward[first + lane]
            for row in range(3):
                sums[2 + row] += rows[row * LANES + lane]


@helper
def _slot(vectors: ndarray, totals: ndarray, x: ndarray) -> int:
    """The slot that holds x, or else the first free one or the last, which then takes it."""
    slot, last = 0, len(x) - 1
    while slot < len(vectors) - 1 and totals[slot, 0] > 0:
        axis = last  # the first is often a constant
        while axis >= 0 and vectors[slot, axis] == x[axis]:
            axis -= 1
        if axis < 0:
            return slot
        slot += 1
    for axis in range(len(x)):
        vectors[slot, axis] = x[axis]
    return slot
