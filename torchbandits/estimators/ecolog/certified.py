"""The certified set {θ: ‖θ − θ_t‖²_W ≤ β}. `docs/certified-set.md` has the proof."""

import math

import torch
from torch import Tensor

from torchbandits.estimators.ecolog.logit import (
    Parabola,
    implicit_step,
    log_loss,
    secant_curvature,
    touching_point,
)
from torchbandits.estimators.ecolog.rules import PlainRule, Sample
from torchbandits.estimators.gaussian import Gaussian, Where


class CertifiedRule(PlainRule):
    """Replaces each loss by a parabola that is below it wherever θ* can still be."""

    claims_coverage = True
    precise = ("squared_radius",)
    squared_radius: Tensor
    origin: Tensor | None

    def __init__(self, belief: Gaussian, norm_bound: float, delta: float, centred: bool) -> None:
        super().__init__()
        self.norm_bound = norm_bound
        start = norm_bound**2 / belief.prior_variance - 2 * math.log(delta)
        beta = belief.mean.new_full(belief.mean.shape[:-1], start, dtype=torch.float64)
        self.register_buffer("squared_radius", beta)
        self.register_buffer("origin", None if centred else belief.mean.clone())

    def radius(self, where: Where) -> Tensor:
        return self.squared_radius[where].clamp_min(0).sqrt_()

    def advance(self, belief: Gaussian, sample: Sample) -> None:
        along = sample.along
        bound = self._minorant(sample).about(along.mean)
        step = -bound.gradient / (bound.curvature * along.variance).add_(1)
        least = torch.addcmul(bound.value, bound.gradient * step, along.variance, value=0.5)
        self.squared_radius[along.at] += sample.masked(2 * (sample.forecast_loss - least))
        belief.absorb(along, sample.masked(step), sample.masked(bound.curvature))

    def _minorant(self, sample: Sample) -> Parabola:
        x, reward, along = sample.x, sample.reward, sample.along
        squared_width = self.squared_radius[along.at].to(x.dtype).clamp_min(0) * along.variance
        width, reach = squared_width.sqrt(), self.norm_bound * torch.linalg.vector_norm(x, dim=-1)
        middle = 0 if self.origin is None else torch.linalg.vecdot(self.origin[along.at], x)
        low = (along.mean - width).clamp(middle - reach, middle + reach)
        high = (along.mean + width).clamp(middle - reach, middle + reach)
        step = implicit_step(along.mean, along.variance, reward)
        centre = torch.addcmul(along.mean, step, along.variance)
        point = touching_point(centre, squared_width / x.shape[-1], low, high)
        curvature = secant_curvature(point, low, high)
        return Parabola(point, log_loss(point, reward), point.sigmoid() - reward, curvature)
