"""The certified set {θ: ‖θ − θ_t‖²_W ≤ β}. `docs/certified-set.md` has the proof."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchbandits.estimators.ecolog.logit import (
    Parabola,
    implicit_step,
    log_loss,
    secant_curvature,
    touching_point,
)
from torchbandits.estimators.ecolog.rules import PlainRule, Sample
from torchbandits.estimators.ecolog.tally import Tally
from torchbandits.estimators.gaussian import BeliefViews, Gaussian, Where
from torchbandits.kernels import KeptViews

REBUILD_GROWTH = 1.2  # of the number of updates, from one rebuild to the next


class CertifiedRule(PlainRule):
    """Replaces each loss by a parabola that is below it wherever θ* can still be.

    Early parabolas are flat, since the set was wide then. Those of the first `memory` distinct
    feature vectors are rebuilt on the narrower set, at growing intervals.
    """

    precise = ("squared_radius",)
    squared_radius: Tensor
    origin: Tensor
    _entry: tuple[Tensor, Tensor, Tensor | None] | None = None  # from `advance`, for `revise`

    def __init__(self, belief: Gaussian, norm_bound: float, delta: float, memory: int) -> None:
        super().__init__()
        self.norm_bound = norm_bound
        self._views = KeptViews(_as_arrays)
        start = norm_bound**2 / belief.prior_variance - 2 * math.log(delta)
        beta = belief.mean.new_full(belief.mean.shape[:-1], start, dtype=torch.float64)
        self.register_buffer("squared_radius", beta)
        self.register_buffer("origin", belief.mean.clone())
        # For each vector: its samples, their clicks, and the sum of their parabolas about 0.
        self.tally = Tally(belief.mean, memory, sums=5) if memory else None

    def radius(self, where: Where) -> Tensor:
        return self.squared_radius[where].clamp_min(0).sqrt_()

    def advance(self, belief: Gaussian, sample: Sample) -> None:
        along, minorant = sample.along, self._minorant(sample)
        bound = minorant.about(along.mean)
        step = -bound.gradient / (bound.curvature * along.variance).add_(1)
        least = torch.addcmul(bound.value, bound.gradient * step, along.variance, value=0.5)
        self.squared_radius[along.at] += sample.masked(2 * (sample.forecast_loss - least))
        belief.absorb(along, sample.masked(step), sample.masked(bound.curvature))
        if self.tally is not None:
            self._entry = sample.x, _record(minorant, sample.reward), sample.active

    def revise(self, belief: Gaussian, updates: int) -> None:
        if self.tally is None:
            return
        if self._entry is not None:
            self.tally.add(*self._entry)  # compiled, this would copy the whole tally
            self._entry = None
        if _rebuilds_at(updates):
            self._rebuild(belief, self.tally)

    def stretch(self, updates: int, rows: int) -> int:
        if self.tally is None:
            return rows
        return next((taken for taken in range(1, rows) if _rebuilds_at(updates + taken)), rows)

    def arrays(self, belief: BeliefViews) -> tuple[Any, Any]:
        buffers: Any = self._buffers
        beta, origin = self._views(buffers["squared_radius"], buffers["origin"])
        shaped = beta.reshape(belief.leading), origin.reshape(belief.mean.shape)
        tally = self.tally
        kept = (
            super().arrays(belief)[1]
            if tally is None
            else tally.arrays(len(belief.mean), belief.dim)
        )
        return (*shaped, float(self.norm_bound)), kept

    def _minorant(self, sample: Sample) -> Parabola:
        x, reward, along = sample.x, sample.reward, sample.along
        squared_width = self.squared_radius[along.at].to(x.dtype).clamp_min(0) * along.variance
        low, high = self._logits(x, along.mean, squared_width, self.origin[along.at])
        step = implicit_step(along.mean, along.variance, reward)
        centre = torch.addcmul(along.mean, step, along.variance)
        point = touching_point(centre, squared_width / x.shape[-1], low, high)
        curvature = secant_curvature(point, low, high)
        return Parabola(point, log_loss(point, reward), point.sigmoid() - reward, curvature)

    def _logits(
        self, x: Tensor, mean: Tensor, squared_width: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The interval I that holds x·θ*."""
        width, reach = squared_width.sqrt(), self.norm_bound * torch.linalg.vector_norm(x, dim=-1)
        middle = torch.linalg.vecdot(origin, x)
        least, most = middle - reach, middle + reach
        return (mean - width).clamp(least, most), (mean + width).clamp(least, most)

    def _rebuild(self, belief: Gaussian, tally: Tally) -> None:
        """Swap the remembered parabolas for new ones, where that shrinks the set's volume."""
        rows, factor, dim = tally.rows.double(), belief.factor.double(), belief.mean.shape[-1]
        mean, whitened = (rows @ belief.mean.double().unsqueeze(-1)).squeeze(-1), rows @ factor.mT
        squared_width = self.squared_radius.clamp_min(0).unsqueeze(-1) * whitened.square().sum(-1)
        low, high = self._logits(rows, mean, squared_width, self.origin.double().unsqueeze(-2))
        point = touching_point(mean, squared_width / dim, low, high)
        count, clicks, old = tally.sums[..., 0], tally.sums[..., 1], tally.sums[..., 2:]
        value, gradient = count * softplus(point) - clicks * point, count * point.sigmoid() - clicks
        fresh = Parabola(point, value, gradient, count * secant_curvature(point, low, high))
        zero = torch.zeros_like(point)
        new = torch.stack(fresh.about(zero)[1:], -1)

        # In the whitened coordinates u = F⁻ᵀ(θ − θ_t), the old set is the ball ‖u‖² ≤ β.
        change = Parabola(zero, *(new - old).unbind(-1)).about(mean)
        metric = whitened.mT @ (whitened * change.curvature.unsqueeze(-1))
        metric.diagonal(dim1=-2, dim2=-1).add_(1)
        root, failed = torch.linalg.cholesky_ex(metric)
        pull = whitened.mT @ change.gradient.unsqueeze(-1)
        pull = torch.linalg.solve_triangular(root, pull, upper=False)
        factor = torch.linalg.solve_triangular(root, factor, upper=False)
        beta = self.squared_radius - 2 * change.value.sum(-1) + pull.square().sum((-2, -1))
        shrinkage = root.diagonal(dim1=-2, dim2=-1).log().mean(-1).mul(2).exp()
        better = (failed == 0) & (beta > 0) & (beta < shrinkage * self.squared_radius)

        self.squared_radius.copy_(beta.where(better, self.squared_radius))
        better = better[..., None, None]
        belief.mean.sub_((pull.mT @ factor).where(better, 0).squeeze(-2))
        belief.factor.copy_(factor.where(better, belief.factor))
        old.copy_(new.where(better, old))


def _rebuilds_at(updates: int) -> bool:
    return int(math.log(updates, REBUILD_GROWTH)) != int(math.log(updates + 1, REBUILD_GROWTH))


def _as_arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.numpy() for tensor in tensors]


def _record(minorant: Parabola, reward: Tensor) -> Tensor:
    """One sample's entry in the tally, `[..., 5]`."""
    exact = Parabola(*(part.double() for part in minorant))
    zero = torch.zeros_like(exact.point)
    return torch.stack([zero + 1, zero + reward, *exact.about(zero)[1:]], -1)
