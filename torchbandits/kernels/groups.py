"""Rank-one updates of up to sixteen problems at a time, whose steps are then found in lanes.

A problem is a belief or, where every arm learns, one arm of a belief. A rule's kernel calls
`project_group`, finds the steps, and calls `absorb_group`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torchbandits.kernels.gaussian import Belief, absorb, project
from torchbandits.kernels.jit import allocating, bare_kernel, helper, subroutine
from torchbandits.kernels.lanes import (
    LANES,
    cast,
    gather,
    load,
    repeat,
    scatter,
    sqrt,
    store,
    widened,
)
from torchbandits.kernels.linalg import all_finite

Lanes = Any
Group = tuple[int, int]  # its first problem, and how many it has

NARROW = 12  # up to this width, many beliefs are updated side by side in lanes
LARGE = 2048  # numbers in a factor, from which a group would push its own out of the cache


class Samples(NamedTuple):
    x: ndarray  # `[beliefs, dim]`
    arm: ndarray  # `[problems]`, as are the next two
    reward: ndarray
    weight: ndarray
    forecasts: ndarray  # room for the errors and the log likelihoods, `[2, problems]`


class Scratch(NamedTuple):
    """The last group's update, with an entry for each lane."""

    mean: ndarray
    variance: ndarray
    step: ndarray
    curvature: ndarray
    along: ndarray  # the vectors that go from the projection to the update


@bare_kernel
def find_fault(samples: Samples, arms: int) -> int:
    """0 if all can be learned. Otherwise an index into `estimators.online.FAULTS`."""
    x, arm, reward, weight, _ = samples
    if not all_finite(x, x.size):
        return 1
    if not (all_finite(reward, len(arm)) and all_finite(weight, len(arm))):
        return 2
    outside = False
    for problem in range(len(arm)):
        outside |= (arm[problem] < 0) | (arm[problem] >= arms)
    return 3 * outside


@allocating
def prepare(belief: Belief) -> tuple[int, Scratch]:
    """The size of a group, and scratch for it."""
    (_, _, rank, dim), lanes = belief.factor.shape, np.zeros((4, LANES))
    size = LANES if rank * dim < LARGE else 1
    along = np.zeros((size, 4 + dim if _side_by_side(belief) else 3, dim), belief.mean.dtype)
    return size, Scratch(lanes[0], lanes[1], lanes[2], lanes[3], along)


@helper
def belief_of(samples: Samples, problem: int) -> int:
    beliefs, problems = len(samples.x), len(samples.arm)
    return problem if beliefs == problems else problem * beliefs // problems


@helper
def rewards_and_weights(group: Group, samples: Samples) -> tuple[Lanes, Lanes]:
    first, count = group
    return widened(load(samples.reward, first, count)), widened(load(samples.weight, first, count))


@helper
def report(group: Group, samples: Samples, error: Lanes, log_likelihood: Lanes) -> None:
    store(samples.forecasts[0], group[0], group[1], error)
    store(samples.forecasts[1], group[0], group[1], log_likelihood)


@subroutine
def project_group(
    group: Group, belief: Belief, samples: Samples, scratch: Scratch
) -> tuple[Lanes, Lanes]:
    """x·θ and xᵀΣx, in float64."""
    (first, count), (means, variances, _, _, along) = group, scratch
    if _side_by_side(belief):
        _project_lanes(first, count, belief, samples.x, scratch)
    else:
        for lane in range(count):
            at, arm = belief_of(samples, first + lane), samples.arm[first + lane]
            means[lane], variances[lane] = project(belief, at, arm, samples.x[at], along[lane])
    return load(means, 0, LANES), load(variances, 0, LANES)


@subroutine
def absorb_group(
    group: Group, belief: Belief, samples: Samples, scratch: Scratch, step: Lanes, curvature: Lanes
) -> None:
    """θ += step·Σx and W += curvature·xxᵀ."""
    first, count = group
    store(scratch.step, 0, LANES, step)
    store(scratch.curvature, 0, LANES, curvature)
    if _side_by_side(belief):
        _absorb_lanes(first, count, belief, scratch)
        return
    for lane in range(count):
        if samples.weight[first + lane] != 0:
            at, arm = belief_of(samples, first + lane), samples.arm[first + lane]
            update = scratch.variance[lane], scratch.step[lane], scratch.curvature[lane]
            absorb(belief, at, arm, scratch.along[lane], update)


@helper
def _side_by_side(belief: Belief) -> bool:
    beliefs, arms, rank, dim = belief.factor.shape
    return (beliefs >= LANES) & (arms == 1) & (rank == dim) & (dim <= NARROW)


@helper
def _project_lanes(first: int, count: int, belief: Belief, x: ndarray, scratch: Scratch) -> None:
    """`along` is read as `[4 + dim, dim, LANES]`: x, θ, Fx, Σx, and the rows of F."""
    dim, along, zeros = x.shape[1], scratch.along, repeat(0, x)
    vector, mean, variance = dim * LANES, zeros, zeros
    for axis in range(dim):
        feature = gather(x, first * dim + axis, dim, count)
        theta = gather(belief.mean, first * dim + axis, dim, count)
        mean += theta * feature
        store(along, axis * LANES, LANES, feature)
        store(along, vector + axis * LANES, LANES, theta)
        store(along, 3 * vector + axis * LANES, LANES, zeros)
    for row in range(dim):
        whitened, kept = zeros, (4 + row) * vector
        for axis in range(dim):
            factor = gather(belief.factor, (first * dim + row) * dim + axis, dim * dim, count)
            whitened += factor * load(along, axis * LANES, LANES)
            store(along, kept + axis * LANES, LANES, factor)
        for at in range(0, vector, LANES):
            gain = load(along, 3 * vector + at, LANES) + whitened * load(along, kept + at, LANES)
            store(along, 3 * vector + at, LANES, gain)
        store(along, 2 * vector + row * LANES, LANES, whitened)
        variance += whitened * whitened
    store(scratch.mean, 0, LANES, mean)
    store(scratch.variance, 0, LANES, variance)


@helper
def _absorb_lanes(first: int, count: int, belief: Belief, scratch: Scratch) -> None:
    dim, along, curvature = belief.mean.shape[2], scratch.along, load(scratch.curvature, 0, LANES)
    vector, growth = dim * LANES, 1 + curvature * load(scratch.variance, 0, LANES)
    step = cast(load(scratch.step, 0, LANES), along)
    rate = cast(curvature / (growth + sqrt(growth)), along)
    for row in range(dim):
        theta = load(along, vector + row * LANES, LANES)
        theta += step * load(along, 3 * vector + row * LANES, LANES)
        scatter(belief.mean, first * dim + row, dim, count, theta)
        scale = rate * load(along, 2 * vector + row * LANES, LANES)
        for axis in range(dim):
            factor = load(along, (4 + row) * vector + axis * LANES, LANES)
            factor -= scale * load(along, 3 * vector + axis * LANES, LANES)
            scatter(belief.factor, (first * dim + row) * dim + axis, dim * dim, count, factor)
