"""Whether many small ellipsoids hold their points, side by side in lanes."""

from typing import Any

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import helper, kernel, subroutine
from torchbandits.kernels.lanes import LANES, bits, gather, load, repeat, store, widened


@kernel
def clear_misses(
    mean: ndarray, factor: ndarray, squared_radius: ndarray, point: ndarray, held: ndarray
) -> None:
    """Set `held` to False where δᵀ(FᵀF)⁻¹δ is above `squared_radius`, with δ = `point` − `mean`.

    `factor` is `[n, dim, dim]`, the vectors are `[n, dim]`, and the others `[n]`.
    """
    count, dim = mean.shape
    sets = np.ascontiguousarray(mean), np.ascontiguousarray(factor)
    radii, points = np.ascontiguousarray(squared_radius), np.ascontiguousarray(point)
    scratch = np.empty(dim * (dim + 1) * LANES, factor.dtype)
    for first in range(0, count, LANES):
        clear_group(
            first, min(LANES, count - first), sets[0], sets[1], radii, points, held, scratch
        )


@subroutine
def clear_group(
    first: int,
    count: int,
    mean: ndarray,
    factor: ndarray,
    squared_radius: ndarray,
    point: ndarray,
    held: ndarray,
    columns: ndarray,
) -> None:
    """`clear_misses` for up to `LANES` sets. `columns` is scratch, `[dim, dim + 1, LANES]`.

    Gram–Schmidt makes the columns of F orthogonal, and δ, as one more row, takes the same steps.
    """
    dim = point.shape[1]
    height, total = (dim + 1) * LANES, repeat(0, columns)
    for j in range(dim):
        for i in range(dim):
            entries = gather(factor, (first * dim + i) * dim + j, dim * dim, count)
            store(columns, j * height + i * LANES, LANES, entries)
        offset = gather(point, first * dim + j, dim, count) - gather(
            mean, first * dim + j, dim, count
        )
        store(columns, j * height + dim * LANES, LANES, offset)
    for pivot in range(0, dim * height, height):
        inverse = 1 / _inner(columns, pivot, pivot, dim)
        last = load(columns, pivot + dim * LANES, LANES)
        total += last * last * inverse
        for later in range(pivot + height, dim * height, height):
            share = _inner(columns, pivot, later, dim) * inverse
            for row in range(0, height, LANES):
                rest = load(columns, later + row, LANES) - share * load(columns, pivot + row, LANES)
                store(columns, later + row, LANES, rest)
    inside = bits(widened(total) <= load(squared_radius, first, count))
    for lane in range(count):
        held[first + lane] &= (inside >> lane) & 1 == 1


@helper
def _inner(columns: ndarray, one: int, other: int, dim: int) -> Any:
    """The inner product of two columns in each lane, without the last row."""
    result = repeat(0, columns)
    for row in range(0, dim * LANES, LANES):
        result += load(columns, one + row, LANES) * load(columns, other + row, LANES)
    return result
