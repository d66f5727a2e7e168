"""The steps that end every feature map, for all maps in one pass."""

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
