"""`estimators.processes`, for one group at a time. A `block` is the `view` of a `Processes`.

Scratch is padded to whole lanes. The features and the basis have zeros after their end.
"""

import math
from typing import Any, cast

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import helper, serial_kernel, subroutine
from torchbandits.kernels.lanes import LANES, entry, load, prefetch, repeat, sqrt, store, widened
from torchbandits.kernels.linalg import combine, dot, store_totals
from torchbandits.kernels.logit import Lanes, exp
from torchbandits.kernels.packs import Pack, arrays_of

TILE = 16  # rows that are scored together, while a dictionary is in the cache
FORESEEN = 128  # rounds that can be prepared before their turn
# Numba would compile a function again for each of Python's own integers.
FIRST, LINEAR, GAUSSIAN, LAPLACE, TRIANGLE = cast(list[int], np.arange(5))


def view(block: Any, first: int = 0) -> Pack:
    """`first` is the place of the first of these agents among a policy's."""
    family, zeros = block.family, block.scales.new_zeros  # torch aligns them to cache lines
    width, size = (-(-x.shape[-1] // LANES) * LANES for x in (block.scales, block.coefficients))
    dtype = block.scales.numpy().dtype
    numbers = "constant", "nugget", "free_share", "surprise_share"
    vectors = "basis", "along", "running", "keeps", "takes"
    places, models, agents = FORESEEN if block.budget else 1, len(block.columns), len(block.priors)
    return Pack(
        **arrays_of(block),
        **{name: float(getattr(family, name)) for name in numbers},
        **{name: zeros(size + 2 * LANES).numpy() for name in vectors},
        **{name: zeros(TILE, width).numpy() for name in ("x", "scaled")},
        **{name: np.zeros(agents) for name in ("targets", "means", "variances")},
        # What `prepare` leaves for `learn`.
        is_ready=np.zeros((places, models), bool),
        bases=np.zeros((places, models, size), dtype),
        gains=np.zeros((places, agents, size), dtype),
        prior_means=np.zeros((places, models)),
        spreads=np.zeros((places, agents)),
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
            learn(block, run, played[turn, run], arms[turn, run], FIRST, given[0], given[1])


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
    size, own, offset = _basis(block, run, group, model, slot)
    for agent in range(block.starts[model], block.starts[model + 1]):
        block.means[agent] = offset + dot(block.coefficients[run, group, agent], block.basis, size)
        block.variances[agent] = 0
        if agent < len(leads) and leads[agent] > 0:
            if residual < 0:
                residual = _residual(block, run, group, model, size, own)
            known = _whiten(block, block.factor[run, group, agent], size)
            block.variances[agent] = block.priors[agent] * (residual + known)


@subroutine
def learn(
    block: Any, run: int, row: ndarray, arm: int, number: int, targets: ndarray, noise: ndarray
) -> None:
    """Round `number`. `block.means` gets the means before, and `block.variances` the targets'."""
    group, place = arm * block.per_arm, number % len(block.is_ready)
    for model, last in enumerate(block.lasts):
        if not block.is_ready[place, model]:
            prepare(block, run, group, model, row, place, targets[last], noise[last])
        block.is_ready[place, model] = False
        size, basis = _size(block, run, group, model), block.bases[place, model]
        for agent in range(block.starts[model], last + 1):
            own, spread = block.coefficients[run, group, agent], block.spreads[place, agent]
            mean = block.prior_means[place, model] + dot(own, basis, size)
            combine(own, own, (targets[agent] - mean) / spread, block.gains[place, agent], size)
            block.means[agent], block.variances[agent] = mean, spread * block.priors[agent]


@subroutine
def prepare(
    block: Any,
    run: int,
    group: int,
    model: int,
    row: ndarray,
    place: int,
    target: float,
    noise: float,
) -> None:
    """All of a model's learning but that of the coefficients.

    The `target` and `noise` of its last agent only decide whether the row joins the dictionary.
    So once that is full, a round can be prepared before the earlier ones have been learned.
    """
    budget, last, factors = block.rows.shape[3], block.lasts[model], block.factor[run, group]
    gather(block, run, model, row, FIRST)
    size, own, offset = _basis(block, run, group, model, FIRST)
    residual = _residual(block, run, group, model, size, own)
    if size < budget and residual > block.nugget:
        error = target - offset - dot(block.coefficients[run, group, last], block.basis, size)
        needed = (size / budget - block.free_share) * math.sqrt(noise)
        if needed <= block.surprise_share * abs(error):
            _append(block, run, group, model, residual + block.nugget)
            block.basis[size], size = own, size + 1
            residual *= block.nugget / (residual + block.nugget)
    _copy(block.basis, block.bases[place, model], (size + LANES - 1) & -LANES)
    block.is_ready[place, model], block.prior_means[place, model] = True, offset
    for agent in range(block.starts[model], last + 1):
        prior, known = np.float64(block.priors[agent]), _whiten(block, factors[agent], size)
        unexplained, upcoming = 1 / prior + residual, factors[min(agent + 1, last)]
        shrinking = max(1 - block.floors[agent] / (prior * known + 1e-30), 1e-12)
        gain = block.gains[place, agent]
        _shrink(block, factors[agent], size, unexplained / shrinking, gain, upcoming)
        block.spreads[place, agent] = unexplained + known


@helper
def _size(block: Any, run: int, group: int, model: int) -> int:
    return block.sizes[run, group, model] if block.rows.shape[3] else block.factor.shape[3]


@subroutine
def _basis(block: Any, run: int, group: int, model: int, slot: int) -> tuple[int, float, float]:
    """Fill `block.basis`. Returns its length, and the prior's variance and mean at the slot's x."""
    x, basis, own = block.scaled[slot], block.basis, 1.0
    size, dictionary = _size(block, run, group, model), block.rows[run, group, model]
    if not len(dictionary):
        basis[0] = 1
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
    offsets, width = block.offsets, block.columns.shape[1]
    offset = dot(offsets[model, group], block.x[slot], width) if len(offsets) else 0.0
    return size, own + block.constant, offset


@helper
def _residual(block: Any, run: int, group: int, model: int, size: int, own: float) -> float:
    """The variance that the dictionary leaves out."""
    root = block.whitener[run, group, model]
    return max(own - _whiten(block, root, size), 0.0) if len(root) else 0.0


@subroutine
def _whiten(block: Any, triangle: ndarray, size: int) -> float:
    """`block.along` ← triangle·basis. Returns its squared length."""
    _sum_rows(triangle, block.basis, size, TRIANGLE, block.along)
    return dot(block.along, block.along, size)


@helper
def _sum_rows(matrix: ndarray, x: ndarray, size: int, shape: int, out: ndarray) -> None:
    """The product or distance of x and each of `size` rows, four rows at a time."""
    length, last = matrix.shape[1], (size - 1) * matrix.shape[1]
    whole, zeros = length & -LANES, repeat(0, x)
    # Memory is fetched some rows ahead: a triangle's side by side, and whole rows in their order.
    skip, pace, step = (8, 1, length) if shape == TRIANGLE else (4, 4, LANES)
    for row in range(0, size, 4):
        a, used = row * length, row + 1 if shape == TRIANGLE else length
        starts = a, min(a + length, last), min(a + 2 * length, last), min(a + 3 * length, last)
        sums, ahead = (zeros, zeros, zeros, zeros), a + skip * length * (row + skip < size)
        for at in range(0, min(used, whole), LANES):
            sums = _added(sums, matrix, starts, x, at, LANES, shape)
            _prefetch_four(matrix, ahead + pace * at, step)
        if used > whole:
            sums = _added(sums, matrix, starts, x, whole, length & (LANES - 1), shape)
        store_totals(out, row, sums)


@helper
def _added(
    sums: Any, matrix: ndarray, starts: Any, x: ndarray, at: int, count: int, shape: int
) -> Any:
    part = load(x, at, LANES)
    return (
        sums[0] + _term(load(matrix, starts[0] + at, count), part, shape),
        sums[1] + _term(load(matrix, starts[1] + at, count), part, shape),
        sums[2] + _term(load(matrix, starts[2] + at, count), part, shape),
        sums[3] + _term(load(matrix, starts[3] + at, count), part, shape),
    )


@helper
def _prefetch_four(matrix: ndarray, start: int, step: int) -> None:
    prefetch(matrix, start)
    prefetch(matrix, start + step)
    prefetch(matrix, start + 2 * step)
    prefetch(matrix, start + 3 * step)


@helper
def _term(row: Lanes, x: Lanes, shape: int) -> Lanes:
    if shape == GAUSSIAN:
        return (row - x) * (row - x)
    return abs(row - x) if shape == LAPLACE else row * x


@helper
def _append(block: Any, run: int, group: int, model: int, variance: float) -> None:
    """The first slot joins the dictionary. `block.along` is its whitened basis."""
    root, size = block.whitener[run, group, model], block.sizes[run, group, model]
    scale, new = 1 / math.sqrt(variance), block.running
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
def _shrink(
    block: Any, factor: ndarray, size: int, noise: float, gain: ndarray, upcoming: ndarray
) -> None:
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
        if at + LANES <= len(factor):  # a whole strip's loop has no masks
            gains = _shrink_strip(block, factor, size, at, LANES, upcoming)
        else:
            gains = _shrink_strip(block, factor, size, at, len(factor) & (LANES - 1), upcoming)
        store(gain, at, LANES, gains)


@helper
def _shrink_strip(
    block: Any, factor: ndarray, size: int, at: int, count: int, upcoming: ndarray
) -> Lanes:
    along, keeps, takes, gains = block.along, block.keeps, block.takes, repeat(0, factor)
    for row in range(at, size):
        place = row * len(factor) + at
        old = load(factor, place, count)
        store(factor, place, count, entry(keeps, row) * old - entry(takes, row) * gains)
        gains += entry(along, row) * old
        prefetch(upcoming, place)
    return gains
