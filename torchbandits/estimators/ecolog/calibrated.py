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
    implicit_gradient,
    log_loss,
    slope,
)
from torchbandits.estimators.gaussian import PerArmGaussian, Where
from torchbandits.estimators.online import Forecast, Kernel, OnlineEstimator
from torchbandits.estimators.priors import TwoPriors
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

    launches = 110  # to score and to learn; see `devices.launches`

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
        step = -implicit_gradient(mean, variance, reward)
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

    def _kernel(self) -> Kernel:
        absent = np.zeros((0, 0, 2), self.belief.views.mean.dtype)
        return kernels.ecolog.learn_weighted, absent if self.level is None else self.level.views

    def _check(self, x: Tensor, reward: Tensor, arm: Tensor | None) -> None:
        super()._check(x, reward, arm)
        check_clicks(reward)


class CalibratedECOLog(TwoPriors, WeightedECOLog):
    """Learns under a wide and a narrow prior, and plays by the one of less log loss.

    Nothing is certified: `interval` is Laplace's approximation at 95%. `options` are
    `OnlineEstimator`'s. The last of `sums` counts the clicks.
    """

    rival: WeightedECOLog

    def __init__(self, dim: int, constants: LogitCalibration, **options: Any) -> None:
        wide, narrow = constants.wide_prior, constants.narrow_prior / constants.wide_prior
        super().__init__(dim, wide, constants.level_prior, **options)
        self.constants = constants
        rival = WeightedECOLog(dim, wide, constants.level_prior / narrow, **options)
        self.compete(rival, narrow, 4, constants.compare_every, constants.head_start)

    def radius(self, where: Where = ()) -> Tensor:
        return CREDIBLE_DEVIATIONS * self._unit(where)

    def add_bonus(self, mean: Tensor, spread: Tensor, where: Where = ()) -> Tensor:
        deviation = spread * self._unit(where)
        return mean.add_(self._neglect(deviation, where)).add_(
            deviation, alpha=self.constants.optimism
        )

    def sampled_scores(
        self, x: Tensor, scale: float, draws: int, random: Randomness, where: Where = ()
    ) -> Tensor:
        (mean, spread), unit = self.belief.score(x, where), self._unit(where)
        noise = self.belief.deviations(x, draws, random, where) * unit.unsqueeze(-2)
        deviation = spread * unit
        mean = mean + self._neglect(deviation, where) + self.constants.sampling_optimism * deviation
        return mean.unsqueeze(-2).add(noise, alpha=scale * self.constants.sampling)

    def take_over(self, old: Self, models: Reindex, arms: Reindex) -> None:
        """A new arm joins the others at their level, and under their prior."""
        super().take_over(old, models, arms)
        if self.arms is not None:
            for new, known in zip(self._common_to_arms(), old._common_to_arms(), strict=True):
                new[:, models.target] = known[:, models.source, :1]

    def _common_to_arms(self) -> list[Tensor]:
        return [self.weights, *(level.moments for level in (self.level, self.rival.level) if level)]

    def _advance(self, *sample: Any) -> Forecast:
        if self.discount == 1:
            return super()._advance(*sample)
        self.sums.mul_(self.discount)
        forecast = super()._advance(*sample)
        for level, weight in zip((self.level, self.rival.level), (0, 1), strict=True):
            if level is not None:
                variances = level.moments[..., 1].div_(self.discount)
                variances.clamp_max_(self.constants.level_prior / self.weights[..., weight])
        return forecast

    def _entries(self, own: Forecast, rivals: Forecast, reward: Tensor) -> list[Tensor]:
        one = torch.ones_like(own.error)
        return [-own.log_likelihood, -rivals.log_likelihood, one, one * reward]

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
