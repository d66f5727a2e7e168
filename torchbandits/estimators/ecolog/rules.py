"""How a reward moves ECOLog's belief, and how wide a set that leaves."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits.estimators.ecolog.logit import implicit_step, slope
from torchbandits.estimators.gaussian import Gaussian, Projection, Where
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
