"""Bayesian ridge regression, one reward at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_positive
from torchbandits.estimators.fused import BeliefViews
from torchbandits.estimators.gaussian import Where
from torchbandits.estimators.online import Forecast, OnlineEstimator
from torchbandits.estimators.per_arm import PerArmGaussian

CREDIBLE_DEVIATIONS = 1.96
LOW_RANK_ERROR = 1e-3  # the most rounding error in p·I − UᵀU, as a share of σ²


class Ridge(OnlineEstimator):
    """The posterior of θ ~ N(θ₀, p·I) given rewards x·θ + N(0, σ²).

    `prior_variance` is p and `noise` is σ; the other options are `OnlineEstimator`'s. `interval`
    is the 95% credible interval under that model, and is not certified. In `learn`, `active` may
    hold weights.
    """

    def __init__(
        self, dim: int, prior_variance: float = 1.0, noise: float = 1.0, **options: Any
    ) -> None:
        require_positive("prior_variance", prior_variance)
        require_positive("noise", noise)
        super().__init__(dim, prior_variance, **options)
        self.noise = noise
        rounding = prior_variance * torch.finfo(self.theta.dtype).eps
        if isinstance(self.belief, PerArmGaussian) and rounding > LOW_RANK_ERROR * noise**2:
            self.belief.make_square()

    def radius(self, where: Where = ()) -> float:
        return CREDIBLE_DEVIATIONS

    def step(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        if self.belief.fuses(x, reward, arm, active):
            return self._step_fused(x, reward, arm, active)
        along = self.belief.project(x, arm)
        error, variance = reward - along.mean, along.variance + self.noise**2
        step, curvature = error / variance, torch.full_like(variance, self.noise**-2)
        log_likelihood = (error * step + (2 * math.pi * variance).log()) / -2
        if active is not None:  # a weight w divides the noise's variance by w
            step = error * active / (along.variance * active + self.noise**2)
            curvature = curvature * active
        self.belief.absorb(along, step, curvature)
        return Forecast(error, log_likelihood)

    def fuses(self, *inputs: Tensor | None) -> bool:
        return self.belief.fuses(*inputs) and self._steps_as(Ridge)

    def _kernel(self, views: BeliefViews) -> tuple[Callable[..., int], tuple[Any, ...]]:
        return kernels.ridge.learn, (float(self.noise),)
