"""Dot products and sums of contiguous vectors."""

from numpy import ndarray

from torchbandits.kernels.jit import helper
from torchbandits.kernels.lanes import LANES, load, repeat, store, total


@helper
def dot(a: ndarray, b: ndarray, size: int) -> float:
    whole = size & -LANES
    sums = load(a, whole, size - whole) * load(b, whole, size - whole)
    for i in range(0, whole, LANES):
        sums += load(a, i, LANES) * load(b, i, LANES)
    return total(sums)


@helper
def combine(out: ndarray, a: ndarray, scale: float, b: ndarray, size: int) -> None:
    """out = a + scale·b. `out` may be `a`."""
    whole = size & -LANES
    for i in range(0, whole, LANES):
        store(out, i, LANES, load(a, i, LANES) + scale * load(b, i, LANES))
    rest = size - whole
    store(out, whole, rest, load(a, whole, rest) + scale * load(b, whole, rest))


@helper
def all_finite(values: ndarray, size: int) -> bool:
    """Whether the first `size` numbers are, read as flat."""
    zeros = repeat(0, values)
    for i in range(0, size, LANES):
        zeros += 0 * load(values, i, min(size - i, LANES))
    return total(zeros) == 0
