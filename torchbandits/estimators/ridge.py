"""Bayesian ridge regression, one reward at a time, with a known noise or with one that it finds."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_positive
from torchbandits.estimators.gaussian import BeliefViews, Kernel, PerArmGaussian, Where
from torchbandits.estimators.online import Forecast, OnlineEstimator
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
        along = self.belief.project(x, arm)
        error, variance = reward - along.mean, along.variance + self.noise**2
        step, curvature = error / variance, torch.full_like(variance, self.noise**-2)
        log_likelihood = (math.tau * variance).log().addcmul(error, step) / -2
        if active is not None:  # a weight w divides the noise's variance by w
            step = error * active / (along.variance * active + self.noise**2)
            curvature = curvature * active
        self.belief.absorb(along, step, curvature)
        return Forecast(error, log_likelihood)

    def _kernel(self, views: BeliefViews) -> Kernel:
        return kernels.ridge.learn, (float(self.noise),)


@dataclass(frozen=True)
class Calibration:
    narrow: float = 0.03  # the second prior's variance, as a share of the first's
    imagined_clicks: int = 4  # fair ones, from which the estimate of the noise starts
    compare_every: int = 64  # rewards between comparisons of the two priors
    usual_noise: float = 0.25  # the deviation at which a rule's constant holds as it stands


class CalibratedRidge(Ridge):
    """Ridge that finds the noise from its errors, and which of two priors suits the rewards.

    `belief` is the posterior under the prior that has predicted better; `rival` has the other.
    A narrower prior has the same means as a lower weight on each reward, so both beliefs start
    alike and can trade places. Rewards are taken to be clicks, or to have a click's deviation.
    The buffers are `[..., arms, entries]`, without the axis of arms in the shared form.
    """

    precise = ("sums",)
    weights: Tensor  # of a reward, in `belief` and in `rival`
    sums: Tensor  # the squared errors of the two, and the count of rewards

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
        self.rival = Ridge(dim, prior_variance, **options)
        shape = self.theta.shape[:-1]
        self.register_buffer(
            "weights", self.theta.new_tensor([1, self.constants.narrow]).repeat(*shape, 1)
        )
        self.register_buffer("sums", self.theta.new_zeros(*shape, 3, dtype=torch.float64))

    def deviations(self, where: Where = ()) -> tuple[Tensor, Tensor]:
        """The noise's deviation, and the unit of the belief's spreads, `[..., arms or 1]`."""
        sums = self._by_arm(self.sums[where]).sum(-2, keepdim=True).to(self.weights.dtype)
        imagined = self.constants.imagined_clicks
        noise = ((sums[..., 0] + imagined / 4) / (sums[..., 2] + imagined)).sqrt()
        return noise, noise * self._by_arm(self.weights[where])[..., 0].sqrt()

    def radius(self, where: Where = ()) -> Tensor:  # type: ignore[override]
        return CREDIBLE_DEVIATIONS * self.deviations(where)[1]

    def bonus(self, spread: Tensor, where: Where = ()) -> Tensor:
        noise, unit = self.deviations(where)
        scale = self.optimism / self.constants.usual_noise
        return scale * unit * spread + noise * self.neglect(spread, where)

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

    def count_step(self) -> None:
        super().count_step()
        self.rival.count_step()
        if self.updates % self.constants.compare_every == 0:
            self._lead_with_the_better()

    def _advance(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        at = () if arm is None else self.belief.locate(arm)  # type: ignore[operator]
        weights = self.weights[at] if active is None else self.weights[at] * active.unsqueeze(-1)
        own, rivals = weights.unbind(-1)
        forecast = super()._advance(x, reward, arm, own)
        error = self.rival._advance(x, reward, arm, rivals).error
        squares = torch.stack([forecast.error, error, torch.ones_like(error)], -1).square_()
        self.sums[at] += squares if active is None else squares * active.unsqueeze(-1)
        return forecast

    def _by_arm(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-2) if self.arms is None else values

    def _lead_with_the_better(self) -> None:
        """All arms take one prior. One that was added later may still have the other."""
        sums, weights = self._by_arm(self.sums), self._by_arm(self.weights)
        is_wide = weights[..., 0] > weights[..., 1]
        lead = (sums[..., 1] - sums[..., 0]) * (2 * is_wide - 1)
        trades = ((lead.sum(-1, keepdim=True) >= 0) != is_wide).view(self.weights.shape[:-1])
        pairs = [self.weights.unbind(-1), self.sums.unbind(-1)[:2]]
        pairs += zip(self.belief.buffers(), self.rival.belief.buffers(), strict=True)
        if trades.is_cpu and not trades.any():
            return
        for own, other in pairs:
            mask = trades.view(*trades.shape, *[1] * (own.ndim - trades.ndim))
            kept = own.clone()
            own.copy_(other.where(mask, own))
            other.copy_(kept.where(mask, other))
