"""Whether many small ellipsoids hold their points, side by side so that the loops vectorise."""

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import kernel, subroutine

LANES = 64


@kernel
def clear_misses(
    mean: ndarray, factor: ndarray, squared_radius: ndarray, point: ndarray, held: ndarray
) -> None:
    """Set `held` to False where δᵀ(FᵀF)⁻¹δ is above `squared_radius`, with δ = `point` − `mean`.

    `factor` is `[n, dim, dim]`, the vectors are `[n, dim]`, and the others `[n]`. Gram–Schmidt
    makes the columns of F orthogonal, and δ, as one more row, takes the same steps.
    """
    count, dim = mean.shape
    columns = np.empty((dim, dim + 1, LANES), factor.dtype)
    scratch = np.empty((3, LANES), factor.dtype)
    lengths, shares, total = scratch[0], scratch[1], scratch[2]
    for first in range(0, count, LANES):
        lanes = min(LANES, count - first)
        for lane in range(lanes):
            total[lane] = 0
            for j in range(dim):
                columns[j, dim, lane] = point[first + lane, j] - mean[first + lane, j]
                for i in range(dim):
                    columns[j, i, lane] = factor[first + lane, i, j]
        for k in range(dim):
            _inner(columns[k], columns[k], lengths, lanes)
            for lane in range(lanes):
                total[lane] += columns[k, dim, lane] ** 2 / lengths[lane]
            for j in range(k + 1, dim):
                _inner(columns[k], columns[j], shares, lanes)
                for lane in range(lanes):
                    shares[lane] /= lengths[lane]
                for i in range(dim + 1):
                    row, pivot = columns[j, i], columns[k, i]
                    for lane in range(lanes):
                        row[lane] -= shares[lane] * pivot[lane]
        for lane in range(lanes):
            held[first + lane] &= total[lane] <= squared_radius[first + lane]


@subroutine
def _inner(one: ndarray, other: ndarray, result: ndarray, lanes: int) -> None:
    """The inner product in each lane, without the last row."""
    for lane in range(lanes):
        result[lane] = 0
    for i in range(len(one) - 1):
        for lane in range(lanes):
            result[lane] += one[i, lane] * other[i, lane]
