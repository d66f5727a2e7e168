"""Ridge regression on one arm's rows of a log: on any of their segments, or row by row."""

from itertools import accumulate

import torch
from torch import Tensor

BLOCK_ROWS = 256
MOST_SINGLE_ROWS = 20_000  # past this, float32 rounds XᵀX by more than the weakest prior adds


class ArmRidge:
    """`x` is `[rows, dim]` and ends in a column of ones, and `y` is `[rows]`.

    The rows lie in segments of the given `sizes`. The noise has variance 1. XᵀX and Xᵀy are summed
    once along the segments, however many fits use them.
    """

    def __init__(self, x: Tensor, y: Tensor, sizes: list[int]) -> None:
        self.x = x.double() if len(x) > MOST_SINGLE_ROWS else x
        self.y, self.ends = y.to(self.x.dtype), [0, *accumulate(sizes)]
        self.sums: dict[int, tuple[Tensor, Tensor]] = {}

    def rows(self, segment: int) -> Tensor:
        return self.x[self.ends[segment] : self.ends[segment + 1]]

    def fit(self, left_out: range, variances: Tensor, mean: float) -> Tensor:
        """θ for y − `mean` on all segments but those `left_out`, `[priors, dim]`.

        `variances` is `[priors, dim]`, and each prior's are equal but for the last.
        """
        start, stop, count = self.ends[left_out.start], self.ends[left_out.stop], len(self.x)
        variances = variances.to(self.x.dtype)
        if (kept := count - (stop - start)) == 0:
            return torch.zeros_like(variances)
        if kept < variances.shape[1]:  # fewer rows than columns
            x, y = (torch.cat([part[:start], part[stop:]]) for part in (self.x, self.y))
            shared, last = variances[:, :1, None], variances[:, -1:, None]
            kernels = torch.addcmul(last - shared, shared, x @ x.T)
            return (_solve(kernels, 1, y - mean) @ x).mul_(variances)
        gram, moment = self._sums(start)
        if stop < count:
            (gram_all, moment_all), (gram_to, moment_to) = self._sums(count), self._sums(stop)
            gram, moment = (gram_all - gram_to).add_(gram), moment + moment_all - moment_to
        return _solve(gram.repeat(len(variances), 1, 1), 1 / variances, moment - mean * gram[-1])

    def _sums(self, end: int) -> tuple[Tensor, Tensor]:
        """XᵀX and Xᵀy of the rows before `end`."""
        if end not in self.sums:
            start = max((known for known in self.sums if known < end), default=0)
            x, y = self.x[start:end], self.y[start:end]
            gram, moment = self.sums.get(start, (x.new_zeros(()), x.new_zeros(())))
            self.sums[end] = torch.addmm(gram, x.T, x), moment + y @ x
        return self.sums[end]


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


def _solve(matrices: Tensor, diagonal: Tensor | float, values: Tensor) -> Tensor:
    """(matrix + diagonal)⁻¹·values for each of `[count, n, n]`, which are overwritten."""
    root = torch.linalg.cholesky(_plus_diagonal(matrices, diagonal).mT)  # LAPACK's own layout
    half = _solve_lower(root, values.expand(len(root), -1)[..., None])
    return torch.linalg.solve_triangular(root.mT, half, upper=True)[..., 0]


def _plus_diagonal(matrix: Tensor, diagonal: Tensor | float) -> Tensor:
    matrix.diagonal(dim1=-2, dim2=-1).add_(diagonal)
    return matrix


def _solve_lower(root: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root, values, upper=False)
