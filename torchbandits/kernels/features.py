"""The library's own steps, and those that end every feature map, for all maps in one pass."""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import kernel


@kernel
def finish(
    raw: ndarray, scaling: ndarray, ends: ndarray, constants: ndarray, unit: ndarray
) -> ndarray:
    """Shift, scale and clip, append constants, and bring the maps in `unit` to unit length.

    `raw` is `[rows, outputs]`, and `scaling` holds each output's shift, gain and limit. Map j ends
    at `ends[0, j]` there, and at `ends[1, j]` in the result, `[rows, len(constants)]`, whose other
    columns keep their `constants`. The result has no rows if a value is not finite.
    """
    columns = np.empty((len(raw), len(constants)), raw.dtype)
    for row in range(len(raw)):
        columns[row] = constants
        source = target = 0
        for model in range(ends.shape[1]):
            x, y = raw[row, source : ends[0, model]], columns[row, target : ends[1, model]]
            shift, gain, limit = scaling[0, source:], scaling[1, source:], scaling[2, source:]
            size = 0.0
            for at in range(len(x)):
                y[at] = min(max((x[at] - shift[at]) * gain[at], -limit[at]), limit[at])
                size += abs(x[at])
            squares = 0.0
            for at in range(len(y)):
                squares += np.float64(y[at]) ** 2
            if not size + squares < np.inf:  # `isfinite` subtracts, which reordering cancels
                return columns[:0]
            if unit[model]:
                factor = raw.dtype.type(1 / max(math.sqrt(squares), 1e-12))
                for at in range(len(y)):
                    y[at] *= factor
            source, target = ends[0, model], ends[1, model]
    return columns


@kernel
def scale(x: ndarray, scaling: ndarray) -> ndarray:
    """`RobustScale` on `[rows, inputs]`. `scaling` holds each input's shift, gain and limit."""
    scaled = np.empty_like(x)
    for row in range(len(x)):
        for at in range(x.shape[1]):
            value, limit = (x[row, at] - scaling[0, at]) * scaling[1, at], scaling[2, at]
            scaled[row, at] = min(max(value, -limit), limit) + 0 * x[row, at]
    return scaled


@kernel
def ranks(x: ndarray, knots: ndarray, unit: float) -> ndarray:
    """`Ranks` on `[rows, inputs]`, by a search without branches in `[inputs, count]`."""
    found, count = np.empty_like(x), knots.shape[1]
    for at in range(x.shape[1]):
        for row in range(len(x)):
            value, left = x[row, at], count
            below = up_to = np.uint64(0)
            while left > 1:
                half = np.uint64(left >> 1)
                below += half * np.uint64(knots[at, below + half] < value)
                up_to += half * np.uint64(knots[at, up_to + half] <= value)
                left -= left >> 1
            last = int(knots[at, below] < value) + int(knots[at, up_to] <= value)
            found[row, at] = (np.int64(below + up_to) + last - count) * unit + 0 * value
    return found
