"""Small positive definite systems. A matrix is the leading `size` rows and columns of an array."""

import math

from numpy import ndarray

from torchbandits.kernels.jit import subroutine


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
