"""Dot products and sums of contiguous vectors, and small positive definite systems.

A matrix is the leading `size` rows and columns of an array.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numpy import ndarray

from torchbandits.kernels.jit import helper, subroutine
from torchbandits.kernels.lanes import INDEX, LANES, intrinsic, load, repeat, store, total


@helper
def dot(a: ndarray, b: ndarray, size: int) -> float:
    whole = size & -LANES
    sums = load(a, whole, size - whole) * load(b, whole, size - whole)
    for i in range(0, whole, LANES):
        sums += load(a, i, LANES) * load(b, i, LANES)
    return total(sums)


@intrinsic
def store_totals(typing: Any, out: Any, start: Any, four: Any) -> Any:
    """Write the totals of a tuple of `four` lanes. Summed together, they share their shuffles."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def added(a: Any, b: Any, places: list[int], apart: int) -> Any:
            picks = ([at + shift for at in places] for shift in (0, apart))
            masks = (ir.VectorType(INDEX, len(places))(pick) for pick in picks)
            return builder.fadd(*(builder.shuffle_vector(a, b, mask) for mask in masks))

        rows = (builder.extract_value(values[2], at) for at in range(4))
        a, b, c, d = (added(row, row, list(range(8)), 8) for row in rows)
        pairs = [0, 2, 8, 10, 4, 6, 12, 14]  # neighbours, as processors add them
        halves = added(added(a, b, pairs, 1), added(c, d, pairs, 1), pairs, 1)
        totals = added(halves, halves, list(range(4)), 4)
        place = builder.gep(context.make_array(out)(context, builder, values[0]).data, [values[1]])
        builder.store(totals, builder.bitcast(place, totals.type.as_pointer()), align=4)

    return types.void(out, types.intp, four), emit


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


@subroutine
def factorise(matrix: ndarray, size: int) -> bool:
    """Overwrite the lower triangle with L, but its diagonal with 1/L. False if there is no L."""
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[i, j] - inner(matrix[i], matrix[j], j)
            if j < i:
                matrix[i, j] = rest * matrix[j, j]
            elif rest > 0:
                matrix[i, i] = 1 / math.sqrt(rest)
            else:
                return False
    return True


@subroutine
def forward(root: ndarray, vector: ndarray, size: int) -> None:
    """vector ← L⁻¹·vector"""
    for i in range(size):
        vector[i] = (vector[i] - inner(root[i], vector, i)) * root[i, i]


@subroutine
def backward(root: ndarray, vector: ndarray, size: int) -> None:
    """vector ← L⁻ᵀ·vector"""
    for i in range(size - 1, -1, -1):
        vector[i] = solved = vector[i] * root[i, i]
        for j in range(i):
            vector[j] -= solved * root[i, j]


@subroutine
def inner(a: ndarray, b: ndarray, size: int) -> float:
    value = 0.0
    for i in range(size):
        value += a[i] * b[i]
    return value
