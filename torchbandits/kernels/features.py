"""The library's own steps, and those that end every feature map, for all maps in one pass."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import bare_kernel, helper, kernel


@bare_kernel
def finish(ending: Any, raw: ndarray, columns: ndarray) -> bool:
    """Shift, scale and clip, append constants, and bring the maps in `unit` to unit length.

    `raw` is `[rows, outputs]`. In `ending`, `scaling` holds each output's shift, gain and limit.
    Map j ends at `ends[0, j]` there, and at `ends[1, j]` in `columns`, `[rows, len(constants)]`,
    whose others get their `constants`. Returns whether every value is finite.
    """
    scaling, ends, constants, unit = ending.scaling, ending.ends, ending.constants, ending.unit
    for row in range(len(raw)):
        for at in range(len(constants)):
            columns[row, at] = constants[at]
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
                return False
            if unit[model]:
                factor = raw.dtype.type(1 / max(math.sqrt(squares), 1e-12))
                for at in range(len(y)):
                    y[at] *= factor
            source, target = ends[0, model], ends[1, model]
    return True


@bare_kernel
def affine(held: Any, x: ndarray, out: ndarray) -> None:
    """Each layer's weight·x + bias, side by side. `x` and `out` have one row."""
    at = 0
    for layer in held.layers:
        weight, bias = layer.weight, layer.bias
        for row in range(len(weight)):
            total = bias[row]
            for column in range(weight.shape[1]):
                total += weight[row, column] * x[0, column]
            out[0, at + row] = total
        at += len(weight)


@kernel
def scale(x: ndarray, scaling: ndarray) -> ndarray:
    """`Scale` on `[rows, inputs]`. `scaling` holds each input's shift, gain and limit."""
    scaled = np.empty_like(x)
    for row in range(len(x)):
        for at in range(x.shape[1]):
            value, limit = (x[row, at] - scaling[0, at]) * scaling[1, at], scaling[2, at]
            scaled[row, at] = min(max(value, -limit), limit) + 0 * x[row, at]
    return scaled


@kernel
def ranks(x: ndarray, knots: ndarray, unit: float, ramps: ndarray) -> ndarray:
    """`Ranks` on `[rows, inputs]`, by a search without branches in `[inputs, count]`.

    All inputs take each step together, so that no load waits for the one before it.
    """
    found, (inputs, count) = np.empty_like(x), knots.shape
    below, up_to = np.empty(inputs, np.uint64), np.empty(inputs, np.uint64)
    for row in range(len(x)):
        left = count
        for at in range(inputs):
            below[at] = up_to[at] = 0
        while left > 1:
            half = np.uint64(left >> 1)
            for at in range(inputs):
                below[at] += half * np.uint64(knots[at, below[at] + half] < x[row, at])
                up_to[at] += half * np.uint64(knots[at, up_to[at] + half] <= x[row, at])
            left -= left >> 1
        for at in range(inputs):
            value = x[row, at]
            last = int(knots[at, below[at]] < value) + int(knots[at, up_to[at]] <= value)
            found[row, at] = (np.int64(below[at] + up_to[at]) + last - count) * unit + 0 * value
    _climb(x, ramps, found)
    return found


@kernel
def bend(x: ndarray, straight: ndarray, ramps: ndarray) -> ndarray:
    """`[rows, inputs]` clipped to `straight`, `[2, inputs]`, plus the ramps of `Following`."""
    bent = np.empty_like(x)
    for row in range(len(x)):
        for at in range(x.shape[1]):
            bent[row, at] = min(max(x[row, at], straight[0, at]), straight[1, at]) + 0 * x[row, at]
    _climb(x, ramps, bent)
    return bent


@helper
def _climb(x: ndarray, ramps: ndarray, out: ndarray) -> None:
    for ramp in range(len(ramps)):
        at, start, stop, rise = int(ramps[ramp, 0]), ramps[ramp, 1], ramps[ramp, 2], ramps[ramp, 3]
        for row in range(len(x)):
            out[row, at] += rise * min(max((x[row, at] - start) / (stop - start), 0.0), 1.0)


@kernel
def fold(x: ndarray, places: ndarray, width: int) -> ndarray:
    """`FoldUnused` on `[rows, inputs]`."""
    folded = np.zeros((len(x), width), x.dtype)
    for row in range(len(x)):
        for at in range(x.shape[1]):
            folded[row, places[at]] += x[row, at]
    return folded


@bare_kernel
def most_outside(x: ndarray, usual: ndarray) -> int:
    """The largest count, in any input of `[rows, inputs]`, of values outside `[2, inputs]`."""
    most = 0
    for at in range(min(x.shape[1], usual.shape[1])):
        count = 0
        for row in range(len(x)):
            count += (x[row, at] < usual[0, at]) | (x[row, at] > usual[1, at])
        most = max(most, count)
    return most
