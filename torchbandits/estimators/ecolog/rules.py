"""How a reward moves ECOLog's belief, and how wide a set that leaves."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbandits.estimators.ecolog.logit import implicit_step, slope
from torchbandits.estimators.gaussian import BeliefViews, Gaussian, Projection, Where
from torchbandits.estimators.ridge import CREDIBLE_DEVIATIONS
from torchbandits.state import Stateful


class Sample(NamedTuple):
    """One reward for each belief that `along` picks. `x` is `[..., dim]`, the others `[...]`."""

    x: Tensor
    reward: Tensor
    along: Projection
    forecast_loss: Tensor
    active: Tensor | None

    def masked(self, values: Tensor) -> Tensor:
        """`values`, with 0 for the beliefs that do not learn."""
        return values if self.active is None else values * self.active


class PlainRule(Stateful):
    """The talk's step. W is then a Laplace approximation, which certifies nothing."""

    def advance(self, belief: Gaussian, sample: Sample) -> None:
        along = sample.along
        step = implicit_step(along.mean, along.variance, sample.reward)
        curvature = slope(torch.addcmul(along.mean, step, along.variance))
        belief.absorb(along, sample.masked(step), sample.masked(curvature))

    def revise(self, belief: Gaussian, updates: int) -> None:
        """Work after a step that is not compiled."""

    def radius(self, where: Where) -> Tensor | float:
        """One for each belief."""
        return CREDIBLE_DEVIATIONS

    def stretch(self, updates: int, rows: int) -> int:
        """How many of `rows` can follow `updates` before `revise` has work to do."""
        return rows

    def arrays(self, belief: BeliefViews) -> tuple[Any, Any]:
        """The certificate and the tally, as `kernels.ecolog` takes them."""
        return _empty_arrays(belief.dtype)


@cache
def _empty_arrays(dtype: np.dtype) -> tuple[Any, Any]:
    matrix, cube = np.zeros((0, 0), dtype), np.zeros((0, 0, 0), dtype)
    tally = matrix, matrix, np.zeros(0, np.int64), cube, np.zeros((0, 0, 0))
    return (np.zeros((0, 0)), cube, 0.0), tally
