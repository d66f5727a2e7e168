"""Rank-one updates of up to sixteen problems at a time, whose steps are then found in lanes.

A belief is `(mean, factor, pulls, prior)`, of `[beliefs, arms]` and then `[dim]`, `[rank, dim]`
and nothing; the shared form has one arm. Samples are `(x, table, arms)`:

- `x` is `[rows, beliefs, dim]`.
- `table` is `[4, rows, problems]`: rewards and weights, then room for the forecasts. A problem is
  a belief or, where every arm learns, one arm of a belief.
- `arms` is `[2, rows, problems]`: the arm that learns, and the rows in the order of their visits.

Scratch is `(lanes, places, along)`. `lanes` has a column for each problem of the group, and the
rows named below; `places` has each one's row, belief and arm; `along` carries its projection.
"""

import numpy as np
from numpy import ndarray

from torchbandits.kernels.gaussian import Belief, absorb, project
from torchbandits.kernels.jit import allocating, helper, subroutine
from torchbandits.kernels.lanes import (
    LANES,
    cast,
    entry,
    gather,
    load,
    repeat,
    scatter,
    sqrt,
    store,
)
from torchbandits.kernels.linalg import all_finite

Samples = tuple[ndarray, ndarray, ndarray]
Scratch = tuple[ndarray, ndarray, ndarray]
Visit = tuple[int, int, int]  # the first problem of a group, how many it has, and their turn

REWARD, WEIGHT, ERROR, LOG_LIKELIHOOD, MEAN, VARIANCE, STEP, CURVATURE, RULES_OWN = range(9)
NARROW = 12  # up to this width, many beliefs are updated side by side in lanes
LARGE = 2048  # numbers in a factor, from which a group would push its own out of the cache


@subroutine
def find_fault(samples: Samples, arms: int) -> int:
    """0 if all can be learned. Otherwise an index into `estimators.fused.FAULTS`."""
    x, table, chosen = samples
    if not all_finite(x, x.size):
        return 1
    if not all_finite(table, table.size // 2):
        return 2
    outside = False
    for place in range(chosen.size // 2):
        outside |= (entry(chosen, place) < 0) | (entry(chosen, place) >= arms)
    return 3 * outside


@allocating
def prepare(belief: Belief, rows_of_rule: int) -> tuple[int, Scratch]:
    """The size of a group, and scratch for it."""
    _, _, rank, dim = belief[1].shape
    size = LANES if rank * dim < LARGE else 1
    along = np.zeros((size, 4 + dim if _side_by_side(belief) else 3, dim), belief[0].dtype)
    return size, (
        np.zeros((RULES_OWN + rows_of_rule, LANES)),
        np.zeros((3, LANES), np.int64),
        along,
    )


@helper
def _side_by_side(belief: Belief) -> bool:
    beliefs, arms, rank, dim = belief[1].shape
    return (beliefs >= LANES) & (arms == 1) & (rank == dim) & (dim <= NARROW)


@subroutine
def project_group(visit: Visit, belief: Belief, samples: Samples, scratch: Scratch) -> None:
    """Fills `places`, and the lanes of REWARD, WEIGHT, MEAN and VARIANCE."""
    (first, count, turn), (x, table, arms), (lanes, places, along) = visit, samples, scratch
    if _side_by_side(belief):
        for lane in range(count):
            places[0, lane], places[1, lane] = turn, first + lane
        for part in range(ERROR):
            store(lanes[part], 0, count, load(table[part, turn], first, count))
        _project_lanes(belief, x[turn], first, count, lanes, along)
        return
    for lane in range(count):
        row, at = arms[1, turn, first + lane], (first + lane) * x.shape[1] // table.shape[2]
        arm = arms[0, row, first + lane]
        places[0, lane], places[1, lane], places[2, lane] = row, at, arm
        for part in range(ERROR):
            lanes[part, lane] = table[part, row, first + lane]
        lanes[MEAN, lane], lanes[VARIANCE, lane] = project(belief, at, arm, x[row, at], along[lane])


@subroutine
def absorb_group(visit: Visit, belief: Belief, samples: Samples, scratch: Scratch) -> None:
    """Takes the lanes of STEP and CURVATURE, and hands ERROR and LOG_LIKELIHOOD to the table."""
    (first, count, turn), table, (lanes, places, along) = visit, samples[1], scratch
    if _side_by_side(belief):
        for part in range(ERROR, MEAN):
            store(table[part, turn], first, count, load(lanes[part], 0, count))
        _absorb_lanes(belief, first, count, lanes, along)
        return
    for lane in range(count):
        for part in range(ERROR, MEAN):
            table[part, places[0, lane], first + lane] = lanes[part, lane]
        if lanes[WEIGHT, lane] != 0:
            step = lanes[VARIANCE, lane], lanes[STEP, lane], lanes[CURVATURE, lane]
            absorb(belief, places[1, lane], places[2, lane], along[lane], step)


@helper
def _project_lanes(
    belief: Belief, x: ndarray, first: int, count: int, lanes: ndarray, along: ndarray
) -> None:
    """`along` is read as `[4 + dim, dim, LANES]`: x, θ, Fx, Σx, and the rows of F."""
    dim, zeros = x.shape[1], repeat(0, along)
    vector, mean, variance = dim * LANES, zeros, zeros
    for axis in range(dim):
        feature = gather(x, first * dim + axis, dim, count)
        theta = gather(belief[0], first * dim + axis, dim, count)
        mean += theta * feature
        store(along, axis * LANES, LANES, feature)
        store(along, vector + axis * LANES, LANES, theta)
        store(along, 3 * vector + axis * LANES, LANES, zeros)
    for row in range(dim):
        whitened, kept = zeros, (4 + row) * vector
        for axis in range(dim):
            factor = gather(belief[1], (first * dim + row) * dim + axis, dim * dim, count)
            whitened += factor * load(along, axis * LANES, LANES)
            store(along, kept + axis * LANES, LANES, factor)
        for at in range(0, vector, LANES):
            gain = load(along, 3 * vector + at, LANES) + whitened * load(along, kept + at, LANES)
            store(along, 3 * vector + at, LANES, gain)
        store(along, 2 * vector + row * LANES, LANES, whitened)
        variance += whitened * whitened
    store(lanes[MEAN], 0, LANES, mean)
    store(lanes[VARIANCE], 0, LANES, variance)


@helper
def _absorb_lanes(belief: Belief, first: int, count: int, lanes: ndarray, along: ndarray) -> None:
    dim, curvature = along.shape[2], load(lanes[CURVATURE], 0, LANES)
    vector, growth = dim * LANES, 1 + curvature * load(lanes[VARIANCE], 0, LANES)
    step = cast(load(lanes[STEP], 0, LANES), along)
    rate = cast(curvature / (growth + sqrt(growth)), along)
    for row in range(dim):
        theta = load(along, vector + row * LANES, LANES)
        theta += step * load(along, 3 * vector + row * LANES, LANES)
        scatter(belief[0], first * dim + row, dim, count, theta)
        scale = rate * load(along, 2 * vector + row * LANES, LANES)
        for axis in range(dim):
            factor = load(along, (4 + row) * vector + axis * LANES, LANES)
            factor -= scale * load(along, 3 * vector + axis * LANES, LANES)
            scatter(belief[1], (first * dim + row) * dim + axis, dim * dim, count, factor)
