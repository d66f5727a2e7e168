"""The estimators' side of the kernels: tensors brought to the arrays and axes that those take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels

MOST_AXES = 2  # of a batch: runs and models
MOST_SHARED_DIM = 32  # wider agents score many arms faster by torch's matrix products
FAULTS = (
    "",
    "the shapes of x, reward, arm and active do not fit the estimator's batch",
    "the feature vector x holds NaN or infinity",
    "reward holds NaN or infinity",
    "active holds NaN or infinity",
    "an arm is out of range",
)
FIRST = np.zeros((1, 1, 1, 1), np.int64)


class Block(NamedTuple):
    """The arguments of `learn`, each with a first axis of rows."""

    x: ndarray
    reward: ndarray
    arm: ndarray | None = None
    active: ndarray | None = None

    @classmethod
    def of_one(cls, *parts: Tensor | None) -> "Block":
        return cls(*[part if part is None else part.numpy()[None] for part in parts])  # type: ignore[arg-type]

    def rows(self, start: int, stop: int) -> "Block":
        return Block(*[part if part is None else part[start:stop] for part in self])  # type: ignore[arg-type]


class BeliefViews:
    """A belief's buffers as arrays of `[beliefs, arms or 1, ...]`, and the kernels over them."""

    def __init__(self, mean: Tensor, factor: Tensor, pulls: Tensor | None = None) -> None:
        self.per_arm = pulls is not None
        self.batch = tuple(mean.shape[: -2 if self.per_arm else -1])
        self.grid = _padded(self.batch, MOST_AXES)
        self.arms, self.dim = mean.shape[-2] if self.per_arm else 1, mean.shape[-1]
        self.mean = mean.numpy().reshape(-1, self.arms, self.dim)
        self.leading = self.mean.shape[:2]
        rank = min(factor.shape[-2], self.dim) if self.per_arm else self.dim
        self.factor = factor.numpy().reshape(*self.leading, rank, self.dim)
        self.pulls = FIRST[0, 0] if pulls is None else pulls.numpy().reshape(self.leading)
        self.dtype = self.mean.dtype
        self.numbers = np.arange(len(self.mean)).reshape(self.batch)
        self.unweighted = np.ones((1, 1, 1, 1), self.dtype)

    def picks(self, where: tuple[Any, ...]) -> ndarray:
        """The numbers of the beliefs at `where`."""
        if not where:
            return self.numbers
        index = tuple([part.numpy() if isinstance(part, Tensor) else part for part in where])
        return np.asarray(self.numbers[index], order="C")

    def score(self, x: ndarray, picks: ndarray, prior: float, spreads: bool = True) -> ndarray:
        """Means and spreads, `[2, ..., arms]`, or `[1, ..., arms]` for the means alone."""
        if x.shape[-1] != self.dim:
            raise ValueError(f"x has {x.shape[-1]} features, not {self.dim}")
        batch = picks.shape
        if batch != x.shape[:-2]:
            batch = _broadcast(batch, x.shape[:-2])
        arms = self.arms if self.per_arm else x.shape[-2]
        out = np.empty((1 + spreads, *batch, arms), self.dtype)
        gridded = out.reshape(1 + spreads, *_padded(batch, 2), arms)
        picks, count = picks.reshape(_padded(picks.shape, 2)), out.size // (1 + spreads)
        work = count * self.dim * (1 + spreads * self.factor.shape[2])
        if self.per_arm:
            x = np.asarray(x, self.dtype, order="C").reshape(*_padded(x.shape[:-2], 2), self.dim)
            state = self.mean, self.factor, self.pulls, prior
            kernels.in_threads(kernels.scoring.per_arm, count, work, *state, picks, x, gridded)
        elif count:
            arguments = self.mean, self.factor, picks, self.columns(x), gridded
            kernels.in_threads(kernels.scoring.shared, count // arms, work, *arguments)
        return out

    def columns(self, x: ndarray) -> ndarray:
        """`[..., arms, dim]` -> `[runs or 1, models or 1, dim, arms]`"""
        columns = np.asarray(x.swapaxes(-1, -2), self.dtype, order="C")
        return columns.reshape(_padded(columns.shape, 4))

    def learn(
        self,
        kernel: Callable[..., int],
        block: Block,
        prior: float,
        *constants: object,
        check_only: bool = False,
    ) -> ndarray:
        """Run a learning kernel. Returns the forecasts' two parts, `[2, rows, ...]`."""
        every_arm = self.per_arm and block.arm is None
        rows, slots = len(block.x), self.arms if every_arm else 1
        out = np.empty((2, rows, *self.grid, slots), self.dtype)
        count = 0 if check_only else len(self.mean) * slots
        work = count * rows * (3 * self.factor.shape[2] * self.dim + 1000)
        belief, samples = (
            (self.mean, self.factor, self.pulls, prior),
            self._samples(block, every_arm),
        )
        if fault := kernels.in_threads(kernel, count, work, belief, samples, out, *constants):
            raise ValueError(FAULTS[fault])
        return out.reshape((2, rows, *self.batch, slots) if every_arm else (2, rows, *self.batch))

    def _samples(self, block: Block, every_arm: bool) -> tuple[ndarray, ...]:
        x, reward, arm, active = block
        weight = self.unweighted if active is None else _gridded(active, self.dtype, every_arm)
        if arm is None or not self.per_arm:
            arm, order = FIRST, FIRST if len(x) == 1 else np.arange(len(x)).reshape(-1, 1, 1, 1)
        else:  # an arm's rows are learned together, while its factor is in the cache
            arm = _gridded(arm, np.int64, False)
            order = FIRST if len(x) == 1 else np.asarray(arm.argsort(0, kind="stable"), order="C")
        return (
            _gridded(x, self.dtype, True),
            _gridded(reward, self.dtype, every_arm),
            weight,
            arm,
            order,
        )


def _padded(shape: tuple[int, ...], axes: int) -> tuple[int, ...]:
    return (1,) * (axes - len(shape)) + shape


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """`numpy.broadcast_shapes`, in a fifth of its time."""
    pairs = list(zip(_padded(first, len(second)), _padded(second, len(first)), strict=True))
    if any(a != b and a != 1 != b for a, b in pairs):
        raise ValueError(f"x has batch shape {list(second)}, which does not fit {list(first)}")
    return tuple([a if b == 1 else b for a, b in pairs])


def _gridded(values: ndarray, dtype: Any, has_last_axis: bool) -> ndarray:
    """`[rows, ...]` -> `[rows, runs or 1, models or 1, last or 1]`"""
    shape = values.shape if has_last_axis else (*values.shape, 1)
    if len(shape) > 4:
        raise ValueError(FAULTS[1])
    return np.asarray(values, dtype, order="C").reshape(shape[:1] + _padded(shape[1:], 3))
