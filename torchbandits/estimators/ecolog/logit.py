"""The one-dimensional mathematics of ECOLog. Every function is elementwise.

z is a logit, μ the logistic function, and ℓ(z) = softplus(z) − r·z the loss of a reward r.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchbandits.kernels.tuning import LEAST_REACH, POLISHING_STEPS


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
    """ẑ = mean/√(1 + π·variance/8): μ(ẑ) is about the mean of μ(z) over z ~ N(mean, variance)."""
    return torch.rsub(variance, 1, alpha=-math.pi / 8).rsqrt_().mul_(mean)


def implicit_gradient(mean: Tensor, variance: Tensor, reward: Tensor) -> Tensor:
    """The c with c = ℓ′(mean − c·variance); z = mean − c·variance is ECOLog's new logit.

    Mirrored to r = 0, t = ln c is the root of t + softplus(variance·eᵗ − mean). That is convex
    and increasing, so Newton's step in t from an upper bound falls toward the root and never past
    it. From there, steps in c itself converge faster.
    """
    one, mean = torch.ones_like(variance), torch.addcmul(mean, mean, reward, value=-2)
    size = mean.sigmoid().fmin(softplus(mean + variance.log()) / variance)  # NaN at no variance
    log_size = size.clamp_min_(1e-30).log()  # it underflows where the reward was all but certain
    move = size * variance
    beyond = move - mean
    rise = one.addcmul(move, beyond.sigmoid())
    size = log_size.addcdiv(softplus(beyond).add_(log_size), rise, value=-1).exp_()
    for _ in range(POLISHING_STEPS):
        chance = mean.addcmul(size, variance, value=-1).sigmoid_()
        rise = one.addcmul(variance, chance.addcmul(chance, chance, value=-1))
        size = size.addcdiv(chance - size, rise)
    return size.addcmul(size, reward, value=-2)


def touching_point(centre: Tensor, squared_width: Tensor, dim: int, ends: Tensor) -> Tensor:
    """Where a parabola below ℓ between `ends`, `[2, ...]`, should touch it, to be highest.

    That is on average over logits of mean `centre` and variance `squared_width`/`dim`. The
    parabola meets ℓ again at the flatter end, so the point is the free node of Gauss–Radau
    quadrature: `centre`, moved toward the bend of ℓ at 0.
    """
    low, high = ends
    centre = centre.clamp(low, high)
    to_flat_end = (high.where(centre > 0, low) - centre).abs_().clamp_min_(LEAST_REACH)
    size = centre.abs().addcdiv_(squared_width, to_flat_end, value=-1 / dim).clamp_min_(0)
    return size.copysign_(centre).clamp(low, high)


def secant_curvature(point: Tensor, ends: Tensor) -> Tensor:
    """An h for which ℓ's tangent at `point`, plus h(z − point)²/2, is below ℓ between `ends`.

    It is the largest such h once the interval is widened to reach `LEAST_REACH` past `point`.
    """
    reach = ends - point
    reach[0].clamp_max_(-LEAST_REACH)
    reach[1].clamp_min_(LEAST_REACH)
    left = point.copysign(-1)  # h is the same in the mirror image, and softplus is small there
    ends = left.addcmul(reach, torch.ones_like(point).copysign_(point), value=-1)
    reach = ends - left
    tangent_less_secant = left.sigmoid().addcdiv(softplus(left) - softplus(ends), reach)
    return torch.linalg.vector_norm(tangent_less_secant.div_(reach), -math.inf, dim=0).mul_(2)
