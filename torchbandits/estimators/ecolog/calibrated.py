"""ECOLog for data, where no bound on θ* is known: it finds its own prior, level and exploration."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels
from torchbandits.estimators.ecolog.logit import (
    check_clicks,
    forecast_logit,
    implicit_step,
    log_loss,
    slope,
)
from torchbandits.estimators.gaussian import BeliefViews, Kernel, PerArmGaussian, Where
from torchbandits.estimators.online import Forecast, OnlineEstimator
from torchbandits.estimators.ridge import CREDIBLE_DEVIATIONS
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Reindex
from torchbandits.state import Stateful


@dataclass(frozen=True)
class LogitCalibration:
    """Variances are those of a logit, for features of unit length."""

    wide_prior: float = 40.0  # suits labels, which the features all but decide
    narrow_prior: float = 3.0  # suits noisy clicks
    level_prior: float = 1.0  # of the logit that all arms share
    head_start: float = 5.0  # nats for the wide prior, whose first forecasts are the vaguer
    compare_every: int = 16  # rewards between comparisons of the two priors
    optimism: float = 0.5  # the deviations that `UCB()` adds
    sampling: float = 0.15  # of the deviations, in Thompson's draws at a scale of 1
    sampling_optimism: float = 0.25  # deviations added to them, since such narrow draws stick
    neglect: float = 1.0  # times the bonus of arms that have had under their share of the plays


class Level(Stateful):
    """The mean and variance of the logit that all arms share. Each arm holds a copy."""

    moments: Tensor  # `[..., arms, 2]`

    def __init__(self, like: Tensor, mean: float, variance: float) -> None:
        super().__init__()
        self.register_buffer("moments", like.new_tensor([mean, variance]).repeat(*like.shape, 1))

    @cached_property
    def views(self) -> ndarray:
        return self.array("moments").reshape(-1, *self.moments.shape[-2:])


class LevelledGaussian(PerArmGaussian):
    """Scores an arm by b + x·θ. The level b starts where exactly one arm is expected to pay."""

    def __init__(self, prior_mean: Tensor, prior_variance: float, level_variance: float) -> None:
        super().__init__(prior_mean, prior_variance)
        first = -math.log(max(prior_mean.shape[-2] - 1, 1))
        self.level = Level(prior_mean[..., 0], first, level_variance)

    def predict(self, x: Tensor, where: Where = ()) -> Tensor:
        return super().predict(x, where).add_(self.level.moments[where][..., 0])

    def score(self, x: Tensor, where: Where = ()) -> tuple[Tensor, Tensor]:
        mean, spread = super().score(x, where)
        return mean.add_(self.level.moments[where][..., 0]), spread


class WeightedECOLog(OnlineEstimator):
    """ECOLog's plain step (Faury et al., 2022) on losses with weights, which `active` holds.

    A weight w on every reward gives the means of a prior that is w times as wide. In the per-arm
    form the step is taken in θ and the level b together, and their covariance is dropped.
    """

    def __init__(
        self, dim: int, prior_variance: float, level_variance: float, **options: Any
    ) -> None:
        super().__init__(dim, prior_variance, **options)
        if self.arms is not None:
            self.belief = LevelledGaussian(self.theta, prior_variance, level_variance)

    @property
    def level(self) -> Level | None:
        return getattr(self.belief, "level", None)

    def link(self, score: Tensor) -> Tensor:
        return score.sigmoid()

    def step(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        along, weight = self.belief.project(x, arm), 1 if active is None else active
        level = x.new_zeros(2) if self.level is None else self.level.moments[along.at]
        mean, level_variance = along.mean + level[..., 0], level[..., 1]
        variance = (along.variance + level_variance) * weight
        forecast = forecast_logit(mean, variance)
        step = implicit_step(mean, variance, reward)
        curvature, step = slope(torch.addcmul(mean, step, variance)) * weight, step * weight
        self.belief.absorb(along, step, curvature / (1 + curvature * level_variance))
        if self.level is not None:
            information = curvature / (1 + curvature * along.variance)
            parts = information, step * (1 + information * level_variance)
            every_arm = arm is None
            gained, pull = (p.sum(-1, keepdim=True) if every_arm else p[..., None] for p in parts)
            means, variances = self.level.moments.unbind(-1)
            variances.div_(1 + gained * variances)
            means.addcmul_(variances, pull)
        return Forecast(reward - forecast.sigmoid(), -log_loss(forecast, reward))

    def fuses(self, *inputs: Tensor | None) -> bool:
        """Arms that learn at once would write to the level from several threads."""
        return super().fuses(*inputs) and (self.arms is None or inputs[2] is not None)

    def _kernel(self, views: BeliefViews) -> Kernel:
        level = np.zeros((0, 0, 2), views.dtype) if self.level is None else self.level.views
        return kernels.ecolog.learn_weighted, (level,)

    def _check(self, x: Tensor, reward: Tensor, arm: Tensor | None) -> None:
        super()._check(x, reward, arm)
        check_clicks(reward)


class CalibratedECOLog(WeightedECOLog):
    """Learns under a wide and a narrow prior, and plays by the one whose forecasts were better.

    That one's posterior is `belief`, and `rival` has the other. The narrow prior is a weight on
    each reward, so that the two can trade places. Nothing is certified: `interval` is Laplace's
    approximation at 95%. `options` are `OnlineEstimator`'s.

    The buffers are `[..., arms, entries]`, without the axis of arms in the shared form.
    """

    precise = ("sums",)
    weights: Tensor  # of a reward, in `belief` and in `rival`
    sums: Tensor  # the log losses of the two, and the counts of rewards and of clicks

    def __init__(self, dim: int, constants: LogitCalibration, **options: Any) -> None:
        wide, narrow = constants.wide_prior, constants.narrow_prior / constants.wide_prior
        super().__init__(dim, wide, constants.level_prior, **options)
        self.constants = constants
        self.rival = WeightedECOLog(dim, wide, constants.level_prior / narrow, **options)
        shape = self.theta.shape[:-1]
        self.register_buffer("weights", self.theta.new_tensor([1, narrow]).repeat(*shape, 1))
        self.register_buffer("sums", self.theta.new_zeros(*shape, 4, dtype=torch.float64))

    def radius(self, where: Where = ()) -> Tensor:
        return CREDIBLE_DEVIATIONS * self._unit(where)

    def bonus(self, spread: Tensor, where: Where = ()) -> Tensor:
        deviation = spread * self._unit(where)
        return self._neglect(deviation, where).add(deviation, alpha=self.constants.optimism)

    def sampled_scores(
        self, x: Tensor, scale: float, draws: int, random: Randomness, where: Where = ()
    ) -> Tensor:
        (mean, spread), unit = self.belief.score(x, where), self._unit(where)
        noise = self.belief.deviations(x, draws, random, where) * unit.unsqueeze(-2)
        deviation = spread * unit
        mean = mean + self._neglect(deviation, where) + self.constants.sampling_optimism * deviation
        return mean.unsqueeze(-2).add(noise, alpha=scale * self.constants.sampling)

    def learn(
        self, x: Tensor, reward: Tensor, arm: Tensor | None = None, active: Tensor | None = None
    ) -> Forecast:
        at = self.belief.locate(arm) if isinstance(self.belief, PerArmGaussian) else ()
        weights = self.weights[at]
        given = torch.ones_like(weights[..., 0]) * (1 if active is None else active)
        forecast = super().learn(x, reward, arm, weights[..., 0] * given)
        other = self.rival.learn(x, reward, arm, weights[..., 1] * given)
        if self.discount < 1:
            self._fade()
        losses = -forecast.log_likelihood * given, -other.log_likelihood * given
        self.sums[at] += torch.stack([*losses, given, reward * given], -1)
        if self.updates % self.constants.compare_every == 0:
            self._lead_with_the_better()
        return forecast

    def take_over(self, old: Self, models: Reindex, arms: Reindex) -> None:
        """A new arm joins the others at their level, and under their prior."""
        super().take_over(old, models, arms)
        if self.arms is not None:
            for new, known in zip(self._common_to_arms(), old._common_to_arms(), strict=True):
                new[:, models.target] = known[:, models.source, :1]

    def _common_to_arms(self) -> list[Tensor]:
        return [self.weights, *(level.moments for level in (self.level, self.rival.level) if level)]

    def _by_arm(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-2) if self.arms is None else values

    def _unit(self, where: Where) -> Tensor:
        """What turns the belief's spreads into deviations of the logit, `[..., arms or 1]`."""
        return self._by_arm(self.weights[where])[..., 0].sqrt()

    def _neglect(self, deviation: Tensor, where: Where) -> Tensor:
        """Anytime MOSS's bonus √(ln⁺(share/I)/I), with I the information on an arm's logit.

        In the shared form, the arm's deviation tells that information.
        """
        counts = self._by_arm(self.sums[where])[..., 2:].to(deviation.dtype)
        rewards, clicks = counts.sum(-2, keepdim=True).unbind(-1)
        rate = (clicks + 1) / (rewards + 2)
        each = rate * (1 - rate)
        inverse = deviation.square() if self.arms is None else 1 / ((counts[..., 0] + 1) * each)
        behind = (rewards * each / (self.arms or self.dim) * inverse).clamp_min(1).log()
        # A search of continuous actions needs the root's slope to be finite at 0.
        return self.constants.neglect * (behind * inverse + 1e-12).sqrt()

    def _fade(self) -> None:
        self.sums.mul_(self.discount)
        for level, weight in zip((self.level, self.rival.level), (0, 1), strict=True):
            if level is not None:
                variances = level.moments[..., 1].div_(self.discount)
                variances.clamp_max_(self.constants.level_prior / self.weights[..., weight])

    def _lead_with_the_better(self) -> None:
        sums, weights = self._by_arm(self.sums).sum(-2), self._by_arm(self.weights)[..., 0, :]
        head_start = (weights[..., 0] - weights[..., 1]).sign() * self.constants.head_start
        trades = sums[..., 0] - head_start > sums[..., 1]
        if trades.is_cpu and not trades.any():
            return
        beliefs: Any = self.belief, self.rival.belief
        if beliefs[0].factor.shape != beliefs[1].factor.shape:
            for belief in beliefs:
                belief.make_square()
        pairs = [self.weights.unbind(-1), self.sums.unbind(-1)[:2]]
        pairs += zip(beliefs[0].buffers(), beliefs[1].buffers(), strict=True)
        for own, other in pairs:
            mask = trades.view(*trades.shape, *[1] * (own.ndim - trades.ndim))
            kept = own.clone()
            own.copy_(other.where(mask, own))
            other.copy_(kept.where(mask, other))
