"""`Gaussian.squared_distance`, a belief at a time."""

import numpy as np
from numpy import ndarray

from torchbandits.kernels.gaussian import Belief
from torchbandits.kernels.jit import kernel
from torchbandits.kernels.linalg import factorise, forward, inner


@kernel
def squared_distances(start: int, stop: int, belief: Belief, points: ndarray, out: ndarray) -> None:
    """In the shared form. `points` is `[beliefs, dim]`."""
    dim = points.shape[1]
    columns, root, offset = np.empty((dim, dim)), np.empty((dim, dim)), np.empty(dim)
    for at in range(start, stop):
        for i in range(dim):
            offset[i] = points[at, i] - belief.mean[at, 0, i]
            for row in range(dim):
                columns[i, row] = belief.factor[at, 0, row, i]
            for j in range(i + 1):
                root[i, j] = inner(columns[i], columns[j], dim)
        definite = factorise(root, dim)
        forward(root, offset, dim)
        out[at] = inner(offset, offset, dim) if definite else np.inf
