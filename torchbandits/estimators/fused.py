"""The estimators' side of the kernels: tensors brought to the arrays and axes that those take."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels

MOST_SHARED_DIM = 64  # wider agents score many arms faster by torch's matrix products
FAULTS = (
    "",
    "the feature vector x holds NaN or infinity",
    "reward or active holds NaN or infinity",
    "an arm is out of range",
)


class Block(NamedTuple):
    """The arguments of `learn`, each with a first axis of rows."""

    x: ndarray
    reward: ndarray
    arm: ndarray | None = None
    active: ndarray | None = None


class Samples:
    """Rows laid out as `kernels.groups` describes, with an entry for every problem.

    `rows` is `(count,)`, or `()` for one row without an axis.
    """

    def __init__(self, belief: "BeliefViews", rows: tuple[int, ...], every_arm: bool) -> None:
        shape, count = (*rows, *belief.batch, *[belief.arms] * every_arm), math.prod(rows)
        self.chooses_arm = belief.per_arm and not every_arm
        self.x = np.empty((*rows, *belief.batch, belief.dim), belief.dtype)
        table, arms = np.empty((4, *shape), belief.dtype), np.zeros((2, *shape), np.int64)
        self.reward, self.weight, self.forecasts = table[0, ...], table[1, ...], table[2:]
        self.arm, self.order = arms[0, ...], arms[1, ...]
        if every_arm:
            self.arm[...] = np.arange(belief.arms)
        flat = table.reshape(4, count, -1), arms.reshape(2, count, -1)
        self.arrays = self.x.reshape(count, -1, belief.dim), *flat
        self.problems = flat[0].shape[2]
        self.work = count * self.problems * (3 * belief.factor.shape[2] * belief.dim + 1000)

    def fill(self, x: Any, reward: Any, arm: Any, active: Any) -> None:
        try:
            self.x[...], self.reward[...] = x, reward
            self.weight[...] = 1 if active is None else active
            if self.chooses_arm:
                self.arm[...] = arm
        except ValueError as error:
            raise ValueError(f"the samples do not fit the estimator's batch: {error}") from None

    def fill_block(self, block: Block) -> None:
        targets = self.x, self.reward, self.arm, self.weight
        self.fill(*map(_with_axes_of, block, targets))
        # An arm's rows are learned together, while its factor is in the cache.
        self.order[...] = self.arm.argsort(0, kind="stable")


class BeliefViews:
    """A belief's buffers as arrays of `[beliefs, arms or 1, ...]`, and the kernels over them."""

    def __init__(
        self, prior: float, mean: Tensor, factor: Tensor, pulls: Tensor | None = None
    ) -> None:
        self.per_arm = pulls is not None
        self.batch = tuple(mean.shape[: -2 if self.per_arm else -1])
        self.arms, self.dim = mean.shape[-2] if self.per_arm else 1, mean.shape[-1]
        self.mean = mean.numpy().reshape(-1, self.arms, self.dim)
        self.leading, self.dtype = self.mean.shape[:2], self.mean.dtype
        rank = min(factor.shape[-2], self.dim) if self.per_arm else self.dim
        self.factor = factor.numpy().reshape(*self.leading, rank, self.dim)
        self.low_rank = rank < self.dim
        counts = (
            np.zeros((1, 1), np.int64) if pulls is None else pulls.numpy().reshape(self.leading)
        )
        self.state = self.mean, self.factor, counts, float(prior)
        self._pairs: dict[tuple[int, ...], tuple[ndarray, tuple[int, ...]]] = {}
        self._one_row: dict[bool, Samples] = {}

    def score(self, x: ndarray, where: tuple[Any, ...], spreads: bool) -> ndarray:
        """Means and spreads, `[2, ..., arms]`, or `[1, ..., arms]` for the means alone."""
        pairs, batch = self._pair(x.shape, where)
        agents, arms = pairs.shape[1], self.arms if self.per_arm else x.shape[-2]
        out = np.empty((1 + spreads, agents, arms), self.dtype)
        work = agents * arms * self.dim * (1 + spreads * self.factor.shape[2])
        if self.per_arm:
            x = np.ascontiguousarray(x, self.dtype).reshape(-1, self.dim)
            kernels.in_threads(
                kernels.scoring.per_arm, agents * arms, work, *self.state, pairs, x, out
            )
        elif self.dim > MOST_SHARED_DIM:
            raise ValueError(f"no kernel scores more than {MOST_SHARED_DIM} shared features")
        elif work:
            x = np.ascontiguousarray(x.swapaxes(-1, -2), self.dtype).reshape(-1, self.dim, arms)
            kernels.in_threads(
                kernels.scoring.shared, agents, work, self.mean, self.factor, pairs, x, out
            )
        return out.reshape(1 + spreads, *batch, arms)

    def one_row(self, x: Any, reward: Any, arm: Any, active: Any) -> Samples:
        """Valid until the next call, which uses the same arrays."""
        every_arm = self.per_arm and arm is None
        samples = self._one_row.get(every_arm)
        if samples is None:
            samples = self._one_row[every_arm] = Samples(self, (), every_arm)
        samples.fill(x, reward, arm, active)
        return samples

    def many_rows(self, block: Block) -> Samples:
        samples = Samples(self, (len(block.x),), self.per_arm and block.arm is None)
        samples.fill_block(block)
        return samples

    def learn(
        self,
        samples: Samples,
        kernel: Callable[..., int],
        constants: tuple[Any, ...],
        problems: int,
    ) -> None:
        """Check all the samples, and then teach the first `problems`."""
        arguments = self.state, samples.arrays, *constants
        if fault := kernels.in_threads(kernel, problems, samples.work, *arguments):
            raise ValueError(FAULTS[fault])

    @cached_property
    def _numbers(self) -> ndarray:
        return np.arange(len(self.mean)).reshape(self.batch)

    def _pair(
        self, shape: tuple[int, ...], where: tuple[Any, ...]
    ) -> tuple[ndarray, tuple[int, ...]]:
        """Each agent's belief and its place in an x of `shape`; and the agents' batch shape."""
        if shape[-1] != self.dim:
            raise ValueError(f"x has {shape[-1]} features, not {self.dim}")
        if not where and (known := self._pairs.get(shape[:-2])):
            return known
        index = [part.numpy() if isinstance(part, Tensor) else part for part in where]
        beliefs = self._numbers[tuple(index)]
        places = np.arange(math.prod(shape[:-2])).reshape(shape[:-2])
        batch = np.broadcast(beliefs, places).shape
        pairs = np.empty((2, *batch), np.int64)
        pairs[0], pairs[1] = beliefs, places
        found = pairs.reshape(2, -1), batch
        if not where:
            self._pairs = {shape[:-2]: found}
        return found


def _with_axes_of(rows: ndarray | None, target: ndarray) -> ndarray | None:
    """Axes of 1 go after the first, so that each row broadcasts as it would alone."""
    if rows is None:
        return None
    return rows.reshape(len(rows), *[1] * (target.ndim - rows.ndim), *rows.shape[1:])
