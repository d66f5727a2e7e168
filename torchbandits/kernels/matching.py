"""`features.maps.matching`, which explains each term."""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import kernel
from torchbandits.kernels.linalg import combine, dot


@kernel
def keys(x: ndarray, scaling: ndarray, basis: ndarray, aligned: int, facts: ndarray) -> ndarray:
    """One side's summary, constant, distance and direction, `[rows, width + 2 + aligned]`.

    `scaling` holds the shift, gain and limit of each input that is summarised. `basis` is
    `[width, those inputs or 0]`. `facts` are the constant, and the usual and the longest length.
    """
    width, inputs, first = len(basis), scaling.shape[1], x.shape[1] - aligned
    found, scaled = np.empty((len(x), width + 2 + aligned), x.dtype), np.empty(inputs, x.dtype)
    for row in range(len(x)):
        key, last = found[row], x[row, first:]
        for at in range(inputs):
            value, limit = (x[row, at] - scaling[0, at]) * scaling[1, at], scaling[2, at]
            scaled[at] = min(max(value, -limit), limit) + 0 * x[row, at]
        for at in range(width):
            key[at] = dot(basis[at], scaled, inputs) if basis.shape[1] else scaled[at]
        key[width], key[width + 1] = facts[0], (dot(key, key, width) - 1) * facts[0]
        length = max(math.sqrt(dot(last, last, aligned)) / facts[2], facts[1])
        for at in range(aligned):
            key[width + 2 + at] = last[at] / length
    return found


@kernel
def products(contexts: ndarray, items: ndarray, aligned: int, gain: float, width: int) -> ndarray:
    """The features, `[rows, width]`, from the `keys` of both sides."""
    found = np.zeros((len(items), width), items.dtype)
    across, down = items.shape[1] - aligned - 1, contexts.shape[1] - aligned - 1
    end = across * down
    for row in range(len(items)):
        context, item, features = contexts[row], items[row], found[row]
        for at in range(down):
            combine(features[at * across :], features[at * across :], context[at], item, across)
        features[end] = item[across]
        if aligned:
            features[end + 1] = gain * dot(context[down + 1 :], item[across + 1 :], aligned)
        for at in range(width - end - 2):
            features[end + 2 + at] = aligned**0.5 * context[down + 1 + at] * item[across + 1 + at]
    return found
