"""Ridge regression on any segments of one arm's rows of a log.

It calls BLAS and LAPACK through SciPy. Unlike torch's, those calls fill one triangle of XᵀX and
solve in place, which halves the time of a ranking's thousands of small fits.
"""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np

from torchbandits.evaluation.reward_model.design import Design

MOST_SINGLE_ROWS = 20_000  # past this, float32 rounds XᵀX by more than the weakest prior adds
NO_VARIANCE = 1e-12  # stands for 0, which has no inverse


class ArmRidge:
    """The arm's segment s lies from `ends[s]` to `ends[s + 1]` in the `design` and in `y`.

    The noise has variance 1. XᵀX and Xᵀy are summed once along the segments, however many fits
    use them.
    """

    def __init__(self, design: Design, y: np.ndarray, ends: list[int]) -> None:
        self.design, self.y, self.ends = design, y, ends
        self.dtype = np.dtype(np.float64) if ends[-1] - ends[0] > MOST_SINGLE_ROWS else design.dtype
        self.sums: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def fit(self, left_out: range, variances: np.ndarray, mean: float) -> np.ndarray:
        """θ for y − `mean` on all segments but those `left_out`, `[priors, dim]`.

        `variances` is `[priors, dim]`, and each prior's are equal but for the last.
        """
        first, last = self.ends[0], self.ends[-1]
        start, stop = self.ends[left_out.start], self.ends[left_out.stop]
        kept = slice(first, start), slice(stop, last)
        y = np.concatenate([self.y[part] for part in kept]) - mean
        theta = np.zeros(variances.shape, self.design.dtype)
        theta[:, -1] = y.sum() / (len(y) + 1 / variances[:, -1])  # where features are ignored
        priors = np.flatnonzero(variances[:, 0] > NO_VARIANCE)
        if self.design.dim == 1 or not len(y) or not len(priors):
            return theta
        if len(y) < self.design.dim:
            x = np.concatenate([self.design.at(part) for part in kept])
            theta[priors] = _from_few_rows(x, y, variances[priors].astype(x.dtype))
            return theta
        gram, moment = self._sums(start)
        if stop < last:
            (gram_all, moment_all), (gram_to, moment_to) = self._sums(last), self._sums(stop)
            later, moment = gram_all - gram_to, moment_all - moment_to + moment
            gram = np.add(later, gram, out=later)
        values = moment - mean * gram[-1]
        for prior in priors:
            is_spare = stop < last and prior == priors[-1]
            theta[prior] = _solve(
                gram if is_spare else gram.copy("F"), 1 / variances[prior], values
            )
        return theta

    def _sums(self, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The lower triangle of XᵀX, and Xᵀy, of the arm's rows before `end`."""
        if end not in self.sums:
            dim, (syrk, _) = self.design.dim, _routines(self.dtype)
            start = max((known for known in self.sums if known < end), default=self.ends[0])
            if start in self.sums:
                gram, moment = (part.copy("F") for part in self.sums[start])
            else:
                gram, moment = np.zeros((dim, dim), self.dtype, "F"), np.zeros(dim, self.dtype)
            for part, x in self.design.blocks(start, end):
                gram = syrk(1, x.T, 1, gram, lower=True, overwrite_c=True)
                moment += self.y[part].astype(self.dtype) @ x
            self.sums[end] = gram, moment
        return self.sums[end]


def on_one_thread() -> AbstractContextManager[Any]:
    """NumPy, SciPy and torch each have threads, which would spin while the others work."""
    return _thread_pools().limit(limits=1, user_api="blas")


def _from_few_rows(x: np.ndarray, y: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The same θ from a system with a row for each of x's, and not for each of its columns."""
    products = (x @ x.T).T
    duals = [_solve(each[0] * products + (each[-1] - each[0]), 1, y) for each in variances]
    return np.stack(duals) @ x * variances


def _solve(matrix: np.ndarray, diagonal: Any, values: np.ndarray) -> np.ndarray:
    """(matrix + diagonal)⁻¹·values, by the lower triangle of `matrix`, which is overwritten."""
    np.einsum("ii->i", matrix)[:] += diagonal
    _, solved, failed = _routines(matrix.dtype)[1](matrix, values, lower=True, overwrite_a=True)
    if failed:
        raise ValueError("a map's features differ too much in size for a ridge to be fitted")
    return solved


@cache
def _routines(dtype: np.dtype) -> tuple[Any, Any]:
    from scipy.linalg import get_blas_funcs, get_lapack_funcs  # slow to import

    return get_blas_funcs("syrk", dtype=dtype), get_lapack_funcs("posv", dtype=dtype)


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    _routines(np.dtype(np.float32))  # it finds only the libraries that are loaded
    return ThreadpoolController()
