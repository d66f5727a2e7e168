"""`estimators.processes`, for one group at a time. A `block` is the `view` of a `Processes`.

Vectors in scratch have zeros after their end, so that they can be read in whole lanes.
"""

import math
from typing import Any, cast

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import helper, serial_kernel, subroutine
from torchbandits.kernels.lanes import (
    LANES,
    entry,
    load,
    prefetch,
    repeat,
    sqrt,
    store,
    total,
    widened,
)
from torchbandits.kernels.linalg import combine, dot, store_totals
from torchbandits.kernels.logit import Lanes, exp
from torchbandits.kernels.packs import Pack, arrays_of

TILE = 16  # rows that are scored together, while a dictionary is in the cache
AHEAD = 8  # rows; a triangle's are too short for the processor to fetch ahead by itself
# Numba would compile a function again for each of Python's own integers.
FIRST, LINEAR, GAUSSIAN, LAPLACE, TRIANGLE = cast(list[int], np.arange(5))


def view(block: Any, first: int = 0) -> Pack:
    """`first` is the place of the first of these agents among a policy's."""
    family, zeros = block.family, block.scales.new_zeros  # torch aligns them to cache lines
    width, size = (-(-x.shape[-1] // LANES) * LANES for x in (block.scales, block.coefficients))
    numbers = "constant", "nugget", "free_share", "surprise_share"
    vectors = "basis", "along", "gain", "running", "keeps", "takes"
    return Pack(
        **arrays_of(block),
        **{name: float(getattr(family, name)) for name in numbers},
        **{name: zeros(size + 2 * LANES).numpy() for name in vectors},
        **{name: zeros(TILE, width).numpy() for name in ("x", "scaled")},
        **{name: np.zeros(len(block.priors)) for name in ("targets", "means", "variances")},
        linear=family.shape == "linear",
        per_arm=block.per_arm,
        first=first,
    )


@serial_kernel
def learn_rounds(
    block: Any, played: ndarray, arms: ndarray, targets: ndarray, noise: ndarray
) -> None:
    """The loop of `Processes.relearn`."""
    for turn in range(len(arms)):
        for run in range(arms.shape[1]):
            given = targets[turn, run], noise[turn, run]
            learn(block, run, played[turn, run], arms[turn, run], given[0], given[1])


@subroutine
def gather(block: Any, run: int, model: int, row: ndarray, slot: int) -> None:
    """Put a map's features, and those times their scales, in a slot of the tile."""
    x, scaled, scales = block.x[slot], block.scaled[slot], block.scales[run, model]
    for at, column in enumerate(block.columns[model]):
        x[at] = value = row[np.uint64(column)]
        scaled[at] = value * scales[at]


@helper
def predict(block: Any, run: int, model: int, arm: int, slot: int, leads: ndarray) -> None:
    """Fill in a model's `block.means`, and the `block.variances` of its agents with `leads`."""
    group, residual = arm * block.per_arm, -1.0
    size, own = _means(block, run, group, model, slot)
    for agent in range(block.starts[model], block.starts[model + 1] if len(leads) else 0):
        block.variances[agent] = 0
        if leads[agent] > 0:
            if residual < 0:
                residual = _residual(block, run, group, model, size, own)
            known = _whiten(block, block.factor[run, group, agent], size)
            block.variances[agent] = block.priors[agent] * (residual + known)


@subroutine
def learn(block: Any, run: int, row: ndarray, arm: int, targets: ndarray, noise: ndarray) -> None:
    """`block.means` gets the means before, and `block.variances` those of the `targets`."""
    budget, group = block.rows.shape[3], arm * block.per_arm
    factors, coefficients = block.factor[run, group], block.coefficients[run, group]
    for model in range(len(block.columns)):
        gather(block, run, model, row, FIRST)
        size, own = _means(block, run, group, model, FIRST)
        residual, last = _residual(block, run, group, model, size, own), block.lasts[model]
        if size < budget and residual > block.nugget:
            surprise = block.surprise_share * abs(targets[last] - block.means[last])
            if (size / budget - block.free_share) * math.sqrt(noise[last]) <= surprise:
                _append(block, run, group, model, residual + block.nugget)
                block.basis[size], size = own, size + 1
                residual *= block.nugget / (residual + block.nugget)
        for agent in range(block.starts[model], last + 1):
            prior, known = np.float64(block.priors[agent]), _whiten(block, factors[agent], size)
            unexplained, upcoming = 1 / prior + residual, factors[min(agent + 1, len(factors) - 1)]
            shrinking = max(1 - block.floors[agent] / (prior * known + 1e-30), 1e-12)
            _shrink(block, factors[agent], size, unexplained / shrinking, upcoming)
            step = (targets[agent] - block.means[agent]) / (unexplained + known)
            combine(coefficients[agent], coefficients[agent], step, block.gain, size)
            block.variances[agent] = (unexplained + known) * prior


@subroutine
def _means(block: Any, run: int, group: int, model: int, slot: int) -> tuple[int, float]:
    """Fill the basis, and the model's means. Returns the basis's length, and k(x, x)."""
    x, width, basis, own = block.scaled[slot], block.columns.shape[1], block.basis, 1.0
    size, dictionary = block.sizes[run, group, model], block.rows[run, group, model]
    if not len(dictionary):
        size, basis[0] = width + 1, 1
        _copy(x, basis[1:], len(x))
    elif block.linear:
        _sum_rows(dictionary, x, size, LINEAR, basis)
        own = dot(x, x, len(x))
    elif block.laplace[model]:
        _sum_rows(dictionary, x, size, LAPLACE, basis)
    else:
        _sum_rows(dictionary, x, size, GAUSSIAN, basis)
    for at in range(0, size if len(dictionary) else 0, LANES):
        sums = widened(load(basis, at, LANES))
        sums = sums if block.linear else exp(sums * -block.rates[model])
        store(basis, at, LANES, sums + block.constant)
    store(basis, size, LANES, repeat(0, basis))
    offset = dot(block.offsets[model, group], block.x[slot], width) if len(block.offsets) else 0.0
    for agent in range(block.starts[model], block.starts[model + 1]):
        block.means[agent] = offset + dot(block.coefficients[run, group, agent], basis, size)
    return size, own + block.constant


@helper
def _residual(block: Any, run: int, group: int, model: int, size: int, own: float) -> float:
    """The variance that the dictionary leaves out."""
    root = block.whitener[run, group, model]
    return max(own - _whiten(block, root, size), 0.0) if len(root) else 0.0


@subroutine
def _whiten(block: Any, triangle: ndarray, size: int) -> float:
    """`block.along` ← triangle·basis. Returns its squared length."""
    along = block.along
    _sum_rows(triangle, block.basis, size, TRIANGLE, along)
    store(along, size, LANES, repeat(0, along))
    squares = repeat(0, along)
    for at in range(0, size, LANES):
        squares += load(along, at, LANES) * load(along, at, LANES)
    return total(squares)


@helper
def _sum_rows(matrix: ndarray, x: ndarray, size: int, shape: int, out: ndarray) -> None:
    """The product or distance of x and each of `size` rows, four rows at a time."""
    length, last = matrix.shape[1], (size - 1) * matrix.shape[1]
    for row in range(0, size, 4):
        a = row * length
        b, c, d = min(a + length, last), min(a + 2 * length, last), min(a + 3 * length, last)
        first = second = third = fourth = repeat(0, x)
        for at in range(0, row + 1 if shape == TRIANGLE else length, LANES):
            part, count = load(x, at, LANES), length - at
            first += _term(load(matrix, a + at, count), part, shape)
            second += _term(load(matrix, b + at, count), part, shape)
            third += _term(load(matrix, c + at, count), part, shape)
            fourth += _term(load(matrix, d + at, count), part, shape)
            for ahead in range(AHEAD, AHEAD + 4):
                prefetch(matrix, a + ahead * length + at)
        store_totals(out, row, (first, second, third, fourth))


@helper
def _term(row: Lanes, x: Lanes, shape: int) -> Lanes:
    if shape == GAUSSIAN:
        return (row - x) * (row - x)
    return abs(row - x) if shape == LAPLACE else row * x


@helper
def _append(block: Any, run: int, group: int, model: int, variance: float) -> None:
    """The first slot joins the dictionary. `block.along` is its whitened basis."""
    root, size = block.whitener[run, group, model], block.sizes[run, group, model]
    scale, new = 1 / math.sqrt(variance), block.gain
    for at in range(0, size, LANES):
        sums = repeat(0, new)
        for row in range(at, size):
            sums += block.along[row] * load(root, row * len(root) + at, len(root) - at)
        store(new, at, LANES, -scale * sums)
    new[size] = scale
    _copy(new, root[size], size + 1)
    for agent in range(block.starts[model], block.starts[model + 1]):
        _copy(new, block.factor[run, group, agent, size], size + 1)
    _copy(block.scaled[0], block.rows[run, group, model, size], block.columns.shape[1])
    block.sizes[run, group, model] = size + 1


@subroutine
def _copy(source: ndarray, target: ndarray, count: int) -> None:
    for at in range(0, count, LANES):
        store(target, at, count - at, load(source, at, LANES))


@helper
def _shrink(block: Any, factor: ndarray, size: int, noise: float, upcoming: ndarray) -> None:
    """Carlson's update, which keeps the factor triangular, given factor·basis in `block.along`.

    It goes down strips of columns, so that the running gains stay in a register. Memory would be
    idle meanwhile, so it fetches the `upcoming` factor.
    """
    along, running, keeps, takes = block.along, block.running, block.keeps, block.takes
    running[0] = variance = noise
    for row in range(size):
        variance += along[row] * along[row]
        running[row + 1] = variance
    for at in range(0, size, LANES):
        before = load(running, at, LANES)
        keep = sqrt(before / load(running, at + 1, LANES))
        store(keeps, at, LANES, keep)
        store(takes, at, LANES, load(along, at, LANES) * keep / before)
    for at in range(0, size, LANES):
        count, gains = len(factor) - at, repeat(0, factor)
        for row in range(at, size):
            place = row * len(factor) + at
            old = load(factor, place, count)
            store(factor, place, count, entry(keeps, row) * old - entry(takes, row) * gains)
            gains += entry(along, row) * old
            prefetch(upcoming, place)
        store(block.gain, at, LANES, gains)
