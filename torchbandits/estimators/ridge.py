"""Bayesian ridge regression, one reward at a time, with a known noise or with one that it finds."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_positive
from torchbandits.estimators.gaussian import Where
from torchbandits.estimators.online import Forecast, Kernel, OnlineEstimator
from torchbandits.estimators.priors import TwoPriors
from torchbandits.randomness import Randomness

CREDIBLE_DEVIATIONS = 1.96
LOW_RANK_ERROR = 1e-3  # the most rounding error in p·I − UᵀU, as a share of σ²


class Ridge(OnlineEstimator):
    """The posterior of θ ~ N(θ₀, p·I) given rewards x·θ + N(0, σ²).

    A reward r moves θ by Σx·(r − x·θ)/(xᵀΣx + σ²), and Σ⁻¹ by xxᵀ/σ²: recursive least squares.

    `prior_variance` is p and `noise` is σ; the other options are `OnlineEstimator`'s. `interval`
    is the 95% credible interval under that model, and is not certified. In `learn`, `active` may
    hold weights.
    """

    launches = 27  # to score and to learn; see `devices.launches`

    def __init__(
        self, dim: int, prior_variance: float = 1.0, noise: float = 1.0, **options: Any
    ) -> None:
        require_positive("prior_variance", prior_variance)
        require_positive("noise", noise)
        super().__init__(dim, prior_variance, **options)
        self.noise = noise
        rounding = prior_variance * torch.finfo(self.theta.dtype).eps
        if rounding > LOW_RANK_ERROR * noise**2:
            self.belief.make_square()

    def radius(self, where: Where = ()) -> float:
        return CREDIBLE_DEVIATIONS

    def step(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        along = self.belief.project(x, arm)
        error, variance = reward - along.mean, along.variance + self.noise**2
        step, curvature = error / variance, torch.full_like(variance, self.noise**-2)
        log_likelihood = (math.tau * variance).log().addcmul(error, step) / -2
        if active is not None:  # a weight w divides the noise's variance by w
            step = error * active / (along.variance * active + self.noise**2)
            curvature = curvature * active
        self.belief.absorb(along, step, curvature)
        return Forecast(error, log_likelihood)

    def _kernel(self) -> Kernel:
        return kernels.ridge.learn, float(self.noise)


@dataclass(frozen=True)
class Calibration:
    narrow: float = 0.03  # the second prior's variance, as a share of the first's
    imagined_clicks: int = 4  # fair ones, from which the estimate of the noise starts
    compare_every: int = 64  # rewards between comparisons of the two priors
    usual_noise: float = 0.25  # the deviation at which a rule's constant holds as it stands


class CalibratedRidge(TwoPriors, Ridge):
    """Ridge that finds the noise from its errors, and which of two priors suits the rewards.

    The priors' losses are their squared errors. Rewards are taken to be clicks, or to have a
    click's deviation.
    """

    launches = 80

    def __init__(
        self,
        dim: int,
        prior_variance: float,
        optimism: float = 0.3,
        constants: Calibration | None = None,
        **options: Any,
    ) -> None:
        """`optimism` is the β that `UCB()` takes at the usual noise."""
        super().__init__(dim, prior_variance, **options)
        self.optimism, self.constants = optimism, constants or Calibration()
        rival = Ridge(dim, prior_variance, **options)
        self.compete(rival, self.constants.narrow, 3, self.constants.compare_every)

    def deviations(self, where: Where = ()) -> tuple[Tensor, Tensor]:
        """The noise's deviation, and the unit of the belief's spreads, `[..., arms or 1]`."""
        sums = self._by_arm(self.sums[where]).sum(-2, keepdim=True).to(self.weights.dtype)
        imagined = self.constants.imagined_clicks
        noise = ((sums[..., 0] + imagined / 4) / (sums[..., 2] + imagined)).sqrt()
        return noise, noise * self._unit(where)

    def radius(self, where: Where = ()) -> Tensor:  # type: ignore[override]
        return CREDIBLE_DEVIATIONS * self.deviations(where)[1]

    def add_bonus(self, mean: Tensor, spread: Tensor, where: Where = ()) -> Tensor:
        noise, unit = self.deviations(where)
        scale = self.optimism / self.constants.usual_noise
        return mean.add_(scale * unit * spread + noise * self.neglect(spread, where))

    def sampled_scores(
        self, x: Tensor, scale: float, draws: int, random: Randomness, where: Where = ()
    ) -> Tensor:
        (noise, unit), (mean, spread) = self.deviations(where), self.belief.score(x, where)
        deviations = self.belief.deviations(x, draws, random, where)
        mean, scale = mean + noise * self.neglect(spread, where), scale / self.constants.usual_noise
        return mean.unsqueeze(-2) + scale * unit.unsqueeze(-2) * deviations

    def neglect(self, spread: Tensor, where: Where = ()) -> Tensor:
        """Anytime MOSS's bonus √(ln⁺(t/(K·n))/n), for an arm with n of the t rewards of K arms.

        In the shared form an arm's spread tells how many rewards bear on it.
        """
        counts = self._by_arm(self.sums[where])[..., 2].to(spread.dtype)
        share = counts.sum(-1, keepdim=True) / (self.arms or self.dim)
        if self.arms is None:
            counts = 1 / (spread.square() * self.weights[where][..., :1]).clamp_min(1e-12)
        return ((share / (counts + 1)).clamp_min(1).log() / (counts + 1) + 1e-12).sqrt()

    def _entries(self, own: Forecast, rivals: Forecast, reward: Tensor) -> list[Tensor]:
        return [own.error.square(), rivals.error.square(), torch.ones_like(own.error)]
