"""A mean θ and a covariance Σ = W⁻¹ under rank-one updates: the state of ridge and of ECOLog."""

from functools import partial
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels
from torchbandits.estimators.fused import MOST_SHARED_DIM, BeliefViews
from torchbandits.randomness import Randomness
from torchbandits.state import Stateful

Where = tuple[Any, ...]  # an index into the batch axes; () takes all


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
    spare_rows = 0

    def __init__(self, prior_mean: Tensor, prior_variance: float) -> None:
        super().__init__()
        self.prior_variance = prior_variance
        self._views = kernels.KeptViews(partial(BeliefViews, prior_variance))
        self.register_buffer("mean", prior_mean.clone(memory_format=torch.contiguous_format))
        self.register_buffer("factor", self._first_factor())

    def _first_factor(self) -> Tensor:
        return torch.diag_embed(torch.full_like(self.mean, self.prior_variance**0.5))

    def covariance(self) -> Tensor:
        """Σ, `[..., dim, dim]`."""
        return self.factor.mT @ self.factor

    def predict(self, x: Tensor, where: Where = ()) -> Tensor:
        """x·θ: `[..., arms, dim]` -> `[..., arms]`."""
        if self._scores_fused(x):
            return torch.from_numpy(self.score_arrays(x.numpy(), where, spreads=False)[0])
        return self._predict(x, where)

    def variance(self, x: Tensor, where: Where = ()) -> Tensor:
        """xᵀΣx: `[..., arms, dim]` -> `[..., arms]`."""
        if self._scores_fused(x):
            return torch.from_numpy(self.score_arrays(x.numpy(), where)[1] ** 2)
        return self._variance(x, where)

    def spread(self, x: Tensor, where: Where = ()) -> Tensor:
        """√(xᵀΣx), `[..., arms]`."""
        if self._scores_fused(x):
            return torch.from_numpy(self.score_arrays(x.numpy(), where)[1])
        return self._variance(x, where).sqrt_()

    def score(self, x: Tensor, where: Where = ()) -> tuple[Tensor, Tensor]:
        """`predict` and `spread` in one pass."""
        if self._scores_fused(x):
            both = self.score_arrays(x.numpy(), where)
            return torch.from_numpy(both[0]), torch.from_numpy(both[1])
        return self._predict(x, where), self._variance(x, where).sqrt_()

    def fuses(self, *inputs: Tensor | None) -> bool:
        """Whether the kernels work on this belief and these tensors."""
        return kernels.applies(self._buffers["mean"], *inputs)

    def views(self) -> BeliefViews:
        buffers: Any = self._buffers
        return self._views(*buffers.values())

    def score_arrays(self, x: ndarray, where: Where = (), spreads: bool = True) -> ndarray:
        """`score` on arrays, where a kernel applies: `[..., arms, dim]` -> `[2, ..., arms]`."""
        return self.views().score(x, where, spreads)

    def _scores_fused(self, x: Tensor) -> bool:
        return self.fuses(x) and x.ndim >= 2 and self._suits_kernel(x)

    def _suits_kernel(self, x: Tensor) -> bool:
        return x.shape[-1] <= MOST_SHARED_DIM

    def _predict(self, x: Tensor, where: Where) -> Tensor:
        return _dot(self.mean[where], x)

    def _variance(self, x: Tensor, where: Where) -> Tensor:
        factor = self.factor[where]
        if factor.shape[:-2].numel() < x.shape[:-2].numel() * x.shape[-1]:
            return torch.einsum("...id,...kd->...ik", factor, x).square_().sum(-2)
        # Many beliefs score the same arms, so it pays to form xxᵀ once for them all.
        products = (x.mT.unsqueeze(-2) * x.mT.unsqueeze(-3)).flatten(-3, -2).mT
        return _dot((factor.mT @ factor).flatten(-2), products).clamp_min_(0)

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

    def make_room(self) -> None:
        """Where the factor is of low rank, bring `spare_rows` above 0."""

    def forget(self, discount: float) -> None:
        """Multiply W − W₀ by `discount`, in O(dim³)."""
        blend = (self.factor @ self.factor.mT) * ((1 - discount) / self.prior_variance)
        blend.diagonal(dim1=-2, dim2=-1).add_(discount)
        root = torch.linalg.cholesky_ex(blend).L
        self.factor.copy_(torch.linalg.solve_triangular(root, self.factor, upper=False))


def project(mean: Tensor, factor: Tensor, x: Tensor, at: Where) -> Projection:
    whitened = x.unsqueeze(-2) @ factor.mT
    gain, whitened = (whitened @ factor).squeeze(-2), whitened.squeeze(-2)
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
