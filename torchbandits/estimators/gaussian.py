"""A mean θ and a covariance Σ = W⁻¹ under rank-one updates: the state of ridge and of ECOLog."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbandits.randomness import Randomness
from torchbandits.state import Stateful

Where = tuple[Any, ...]  # an index into the batch axes; () takes all
Noted = list[tuple[Where, Tensor]]

TINY_DIM, MANY = 3, 512  # the most dimensions, and the fewest numbers, for `_unrolled_dot`


class Projection(NamedTuple):
    """The belief along one feature vector x."""

    mean: Tensor  # x·θ, `[...]`
    variance: Tensor  # xᵀΣx, `[...]`
    gain: Tensor  # Σx, `[..., dim]`
    whitened: Tensor  # Fx, `[..., rank]`
    factor: Tensor  # the F that was used, `[..., rank, dim]`
    at: Where  # which beliefs these are


class Gaussian(Stateful):
    """The shared form. Σ is kept as FᵀF, so that rounding cannot make it indefinite.

    `mean` is `[..., dim]`, and `factor` is `[..., dim, dim]`.
    """

    mean: Tensor
    factor: Tensor
    noted: Noted | None = None  # set a list, to collect what `spread` finds

    def __init__(self, prior_mean: Tensor, prior_variance: float) -> None:
        super().__init__()
        self.prior_variance = prior_variance
        self.register_buffer("mean", prior_mean.clone(memory_format=torch.contiguous_format))
        self.register_buffer("factor", self._first_factor())

    def _first_factor(self) -> Tensor:
        return torch.diag_embed(torch.full_like(self.mean, self.prior_variance**0.5))

    def covariance(self) -> Tensor:
        """Σ, `[..., dim, dim]`."""
        return self.factor.mT @ self.factor

    def predict(self, x: Tensor, where: Where = ()) -> Tensor:
        """x·θ: `[..., arms, dim]` -> `[..., arms]`."""
        mean = self.mean[where]
        unshared = mean.shape[:-1] == x.shape[:-2]
        return _unrolled_dot(mean, x) if unshared and _are_tiny(mean) else _dot(mean, x)

    def variance(self, x: Tensor, where: Where = ()) -> Tensor:
        """xᵀΣx: `[..., arms, dim]` -> `[..., arms]`."""
        factor = self.factor[where]
        if factor.shape[:-2].numel() < x.shape[:-2].numel() * x.shape[-1]:
            if _are_tiny(factor):
                squares = (_unrolled_dot(row, x).square_() for row in factor.unbind(-2))
                return reduce(Tensor.add_, squares)
            return torch.einsum("...id,...kd->...ik", factor, x).square_().sum(-2)
        # Many beliefs score the same arms, so it pays to form xxᵀ once for them all.
        products = (x.mT.unsqueeze(-2) * x.mT.unsqueeze(-3)).flatten(-3, -2).mT
        return _dot((factor.mT @ factor).flatten(-2), products).clamp_min_(0)

    def spread(self, x: Tensor, where: Where = ()) -> Tensor:
        """√(xᵀΣx), `[..., arms]`. Do not write to it, since it may be kept in `noted`."""
        spread = self.variance(x, where).sqrt_()
        if self.noted is not None:
            self.noted.append((where, spread))
        return spread

    def deviations(self, x: Tensor, draws: int, random: Randomness, where: Where = ()) -> Tensor:
        """x·(θ′ − θ) for θ′ ~ N(θ, Σ): `[..., arms, dim]` -> `[..., draws, arms]`."""
        factor = self.factor[where]
        noise = random.normal((*factor.shape[:-2], draws, factor.shape[-1]), factor)
        return torch.einsum("...nd,...kd->...nk", noise @ factor, x)

    def project(self, x: Tensor, arm: Tensor | None = None) -> Projection:
        """The first half of an update. `x` is `[..., dim]`."""
        return project(self.mean, self.factor, x, ())

    def absorb(self, along: Projection, step: Tensor, curvature: Tensor) -> None:
        """The second half: θ += step·Σx and W += curvature·xxᵀ. Both are `[...]`."""
        self.mean.addcmul_(along.gain, step.unsqueeze(-1))
        shrink(along, curvature)

    def forget(self, discount: float) -> None:
        """Multiply W − W₀ by `discount`, in O(dim³)."""
        blend = (self.factor @ self.factor.mT) * ((1 - discount) / self.prior_variance)
        blend.diagonal(dim1=-2, dim2=-1).add_(discount)
        root = torch.linalg.cholesky_ex(blend).L
        self.factor.copy_(torch.linalg.solve_triangular(root, self.factor, upper=False))


def project(mean: Tensor, factor: Tensor, x: Tensor, at: Where) -> Projection:
    if _are_tiny(factor):
        whitened = _unrolled_dot(x, factor)
        gain = _unrolled_dot(whitened, factor.mT)
    else:
        whitened = x.unsqueeze(-2) @ factor.mT
        gain = (whitened @ factor).squeeze(-2)
        whitened = whitened.squeeze(-2)
    vecdot = torch.linalg.vecdot
    return Projection(vecdot(mean, x), vecdot(whitened, whitened), gain, whitened, factor, at)


def shrink(along: Projection, curvature: Tensor) -> None:
    """Potter's square-root update of `along.factor`, in place."""
    growth = 1 + curvature * along.variance
    rate = curvature / (growth + growth.sqrt())
    scaled = along.whitened * rate.unsqueeze(-1)
    along.factor.addcmul_(scaled.unsqueeze(-1), along.gain.unsqueeze(-2), value=-1)


def _dot(vector: Tensor, x: Tensor) -> Tensor:
    # Unlike matmul, einsum does not copy x along the axes where it is broadcast.
    return torch.einsum("...d,...kd->...k", vector, x)


def _are_tiny(values: Tensor) -> bool:
    return values.shape[-1] <= TINY_DIM and values.numel() >= MANY


def _unrolled_dot(vector: Tensor, x: Tensor) -> Tensor:
    """`_dot` by elementwise steps, which beat a batch of tiny products, and which compile fuses."""
    total = vector[..., :1] * x[..., 0]
    for axis in range(1, x.shape[-1]):
        total.addcmul_(vector[..., axis, None], x[..., axis])
    return total
