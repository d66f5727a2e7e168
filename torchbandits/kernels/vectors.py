"""Dot products and sums of contiguous vectors."""

from numpy import ndarray

from torchbandits.kernels.jit import helper
from torchbandits.kernels.lanes import LANES, load, repeat, store, total

SHORT = 4  # up to this length, plain numbers beat lanes


@helper
def dot(a: ndarray, b: ndarray, size: int) -> float:
    if size <= SHORT:
        value = a[0] * b[0]
        for i in range(1, SHORT):
            if i < size:
                value += a[i] * b[i]
        return value
    whole = size & -LANES
    sums = load(a, whole, size - whole) * load(b, whole, size - whole)
    for i in range(0, whole, LANES):
        sums += load(a, i, LANES) * load(b, i, LANES)
    return total(sums)


@helper
def combine(out: ndarray, a: ndarray, scale: float, b: ndarray, size: int) -> None:
    """out = a + scale·b. `out` may be `a`."""
    if size <= SHORT:
        for i in range(SHORT):
            if i < size:
                out[i] = a[i] + scale * b[i]
        return
    whole = size & -LANES
    for i in range(0, whole, LANES):
        store(out, i, LANES, load(a, i, LANES) + scale * load(b, i, LANES))
    rest = size - whole
    store(out, whole, rest, load(a, whole, rest) + scale * load(b, whole, rest))


@helper
def all_finite(values: ndarray) -> bool:
    zeros = repeat(0, values)
    for i in range(0, values.size, LANES):
        zeros += 0 * load(values, i, min(values.size - i, LANES))
    return total(zeros) == 0
