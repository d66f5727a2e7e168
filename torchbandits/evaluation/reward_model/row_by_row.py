"""The first edition's forecasts, each of which is from all the rows before it."""

import torch
from torch import Tensor

BLOCK_ROWS = 256


def errors_before_learning(x: Tensor, y: Tensor) -> Tensor:
    """What `Ridge` (prior and noise variance 1) would err by, fed `[rows, dim]` row by row.

    A block's rewards have the predictive covariance XΣXᵀ + I = LLᵀ, and the errors of predicting
    each from those before it are diag(L)·L⁻¹(y − Xθ). So the work is a few large products.
    """
    precision, moment = None, x.new_zeros(x.shape[1])
    errors: list[Tensor] = []
    size = max(BLOCK_ROWS, x.shape[1])
    for start in range(0, len(x), size):
        block, rewards = x[start : start + size], y[start : start + size]
        whitened = torch.cat([block.T, moment[:, None]], 1)
        if precision is not None:
            whitened = _solve_lower(torch.linalg.cholesky(precision), whitened)
        inputs, theta = whitened[:, :-1].T, whitened[:, -1]
        root = torch.linalg.cholesky(_plus_diagonal(inputs @ inputs.T, 1))
        surprise = (rewards - inputs @ theta)[:, None]
        errors.append(root.diagonal() * _solve_lower(root, surprise)[:, 0])
        if start + size < len(x):
            gram = block.T @ block
            precision = _plus_diagonal(gram, 1) if precision is None else precision.add_(gram)
            moment += block.T @ rewards
    return torch.cat(errors)


def _plus_diagonal(matrix: Tensor, diagonal: Tensor | float) -> Tensor:
    matrix.diagonal(dim1=-2, dim2=-1).add_(diagonal)
    return matrix


def _solve_lower(root: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root, values, upper=False)
