"""Dot products and sums of contiguous vectors, and reading from arrays that broadcast."""

from typing import Any

from numpy import ndarray

from torchbandits.kernels.jit import helper, inlined
from torchbandits.kernels.lanes import LANES, load, repeat, store, total

SHORT = 4  # up to this length, plain numbers beat lanes


@helper
def dot(a: ndarray, b: ndarray) -> float:
    if len(a) <= SHORT:
        value = a[0] * b[0]
        for i in range(1, len(a)):
            value += a[i] * b[i]
        return value
    rest = len(a) % LANES
    whole = len(a) - rest
    sums = load(a, whole, rest) * load(b, whole, rest)
    for i in range(0, whole, LANES):
        sums += load(a, i, LANES) * load(b, i, LANES)
    return total(sums)


@helper
def combine(out: ndarray, a: ndarray, scale: float, b: ndarray) -> None:
    """out = a + scale·b. `out` may be `a`."""
    if len(a) <= SHORT:
        for i in range(len(a)):
            out[i] = a[i] + scale * b[i]
        return
    rest = len(a) % LANES
    whole = len(a) - rest
    for i in range(0, whole, LANES):
        store(out, i, LANES, load(a, i, LANES) + scale * load(b, i, LANES))
    store(out, whole, rest, load(a, whole, rest) + scale * load(b, whole, rest))


@helper
def all_finite(values: ndarray) -> bool:
    zeros = repeat(0, values)
    for i in range(0, values.size, LANES):
        zeros += 0 * load(values, i, min(values.size - i, LANES))
    return total(zeros) == 0


@inlined
def pick(values: ndarray, first: int, second: int) -> Any:
    """`values[first, second]`, where an axis of size 1 serves every index."""
    return values[first * (values.shape[0] > 1), second * (values.shape[1] > 1)]


@helper
def element(values: ndarray, a: int, b: int, c: int, d: int) -> Any:
    """As `pick`, on four axes."""
    size = values.shape
    return values[a * (size[0] > 1), b * (size[1] > 1), c * (size[2] > 1), d * (size[3] > 1)]


@helper
def fits(size: int, full: int) -> bool:
    return (size == 1) | (size == full)
