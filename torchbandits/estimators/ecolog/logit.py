"""The one-dimensional mathematics of ECOLog. Every function is elementwise.

z is a logit, μ the logistic function, and ℓ(z) = softplus(z) − r·z the loss of a reward r.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

NEWTON_STEPS = 3
LEAST_REACH = 1 / 32  # nearer than this, a secant of softplus cancels in float32


def check_clicks(reward: Tensor) -> None:
    wrong = reward[(reward != 0) & (reward != 1)]
    if len(wrong):
        raise ValueError(f"reward must be 0 or 1, not {wrong[0]:g}; Ridge takes real rewards")


def log_loss(logit: Tensor, reward: Tensor) -> Tensor:
    """ℓ(z), for rewards of 0 or 1."""
    return softplus(torch.addcmul(logit, logit, reward, value=-2))


def slope(logit: Tensor) -> Tensor:
    """μ̇(z) = μ(z)(1 − μ(z)), which stays above 0 where μ(z) rounds to 1."""
    lesser = logit.abs().neg_().sigmoid_()
    return torch.addcmul(lesser, lesser, lesser, value=-1)


def forecast_logit(mean: Tensor, variance: Tensor) -> Tensor:
    """ẑ, for which μ(ẑ) is about the mean of μ(z) over z ~ N(mean, variance)."""
    return (variance * (math.pi / 8)).add_(1).rsqrt_().mul_(mean)


def implicit_step(mean: Tensor, variance: Tensor, reward: Tensor) -> Tensor:
    """The c with c = r − μ(mean + c·variance); z = mean + c·variance is ECOLog's new logit.

    Mirrored to r = 0, t = ln|c| is the root of t + softplus(variance·eᵗ − mean). That is convex
    and increasing, so Newton's method from an upper bound falls to the root and never past it.
    """
    one = torch.ones_like(variance)
    sign = one.sub(reward, alpha=2)
    mean, variance = mean * sign, variance.clamp_min(1e-30)
    size = torch.minimum(mean.sigmoid(), softplus(mean + variance.log()) / variance)
    log_size = size.clamp_min_(1e-30).log()  # it underflows where the reward was all but certain
    for _ in range(NEWTON_STEPS):
        move = size * variance
        beyond = move - mean
        rise = one.addcmul(move, beyond.sigmoid())
        size = log_size.addcdiv_(softplus(beyond).add_(log_size), rise, value=-1).exp()
    return size.mul_(sign).neg_()


def secant_curvature(point: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """An h for which ℓ's tangent at `point`, plus h(z − point)²/2, is below ℓ on [low, high].

    It is the largest such h once the interval is widened to reach `LEAST_REACH` past `point`.
    """
    reach = torch.stack(
        [(low - point).clamp_max(-LEAST_REACH), (high - point).clamp_min(LEAST_REACH)]
    )
    left = -point.abs()  # h is the same in the mirror image, and softplus is small on the left
    ends = torch.where(point > 0, -reach, reach).add_(left)
    reach = ends - left
    gap = softplus(ends).sub_(softplus(left)).addcmul_(reach, left.sigmoid(), value=-1)
    return gap.div_(reach.square_()).amin(0).mul_(2).clamp_min_(0)


class Parabola(NamedTuple):
    """value + gradient·(z − point) + curvature·(z − point)²/2"""

    point: Tensor
    value: Tensor
    gradient: Tensor
    curvature: Tensor

    def about(self, point: Tensor) -> "Parabola":
        """The same parabola, expanded at another point."""
        shift = point - self.point
        gradient = torch.addcmul(self.gradient, self.curvature, shift)
        value = torch.addcmul(self.value, self.gradient + gradient, shift, value=0.5)
        return Parabola(point, value, gradient, self.curvature)


def touching_point(centre: Tensor, spread: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Where a parabola below ℓ on [low, high] should touch it, to be highest on average.

    The average is over logits of mean `centre` and variance `spread`. The parabola meets ℓ again
    at the flatter end, so the point is the free node of Gauss–Radau quadrature: `centre`, moved
    toward the bend of ℓ at 0.
    """
    centre = centre.clamp(low, high)
    to_flat_end = torch.where(centre > 0, high - centre, centre - low).clamp_min_(LEAST_REACH)
    shift = spread / to_flat_end
    return (centre - centre.clamp(-shift, shift)).clamp(low, high)
