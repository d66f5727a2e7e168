"""A mean θ and a covariance Σ = W⁻¹ under rank-one updates: the state of ridge and of ECOLog."""

import math
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels
from torchbandits.randomness import Randomness
from torchbandits.state import Stateful, Tensors, restore_by_name, stored_by_name

Where = tuple[Any, ...]  # an index into the batch axes; () takes all

RANK_STEP = 16  # rows added to the low-rank factor at a time
MOST_SHARED_DIM = 64  # wider agents score many arms faster by torch's matrix products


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

    W += c·xxᵀ is then Potter's update, F −= c/(g + √g)·(Fx)(Σx)ᵀ with g = 1 + c·xᵀΣx, at O(dim²).
    `mean` is `[..., dim]`, and `factor` is `[..., dim, dim]`.
    """

    mean: Tensor
    factor: Tensor
    arms: int | None = None

    def __init__(self, prior_mean: Tensor, prior_variance: float) -> None:
        super().__init__()
        self.prior_variance, self.dim = prior_variance, prior_mean.shape[-1]
        self.batch = prior_mean.shape[:-1]
        self.register_buffer("mean", prior_mean.clone(memory_format=torch.contiguous_format))
        self.register_buffer("factor", self._first_factor())

    def _first_factor(self) -> Tensor:
        return torch.diag_embed(torch.full_like(self.mean, self.prior_variance**0.5))

    def covariance(self) -> Tensor:
        """Σ, `[..., dim, dim]`."""
        return self.factor.mT @ self.factor

    def predict(self, x: Tensor, where: Where = ()) -> Tensor:
        """x·θ: `[..., arms, dim]` -> `[..., arms]`."""
        return self._moments(x, where, spreads=False)[0]

    def score(self, x: Tensor, where: Where = ()) -> tuple[Tensor, Tensor]:
        """`predict` and the spread √(xᵀΣx), in one pass."""
        mean, spread = self._moments(x, where, spreads=True)
        return mean, spread

    def variance(self, x: Tensor, where: Where = ()) -> Tensor:
        """xᵀΣx, `[..., arms]`."""
        return self.score(x, where)[1].square()

    def fuses(self, *inputs: Tensor | None) -> bool:
        """Whether the kernels work on this belief and these tensors."""
        return kernels.applies(self._buffers["mean"], *inputs)

    @cached_property
    def views(self) -> Any:
        """The buffers as a `kernels.gaussian.Belief`."""
        mean = self.array("mean").reshape(self.batch.numel(), self.arms or 1, self.dim)
        rank = min(self.factor.shape[-2], self.dim) if self.arms else self.dim
        factor = self.array("factor").reshape(*mean.shape[:2], rank, self.dim)
        pulls = self.array("pulls") if self.arms else np.zeros(len(mean), np.int64)
        parts = mean, factor, pulls.reshape(mean.shape[:2]), float(self.prior_variance)
        return kernels.gaussian.Belief(*parts)

    def squared_distance(self, theta: Tensor) -> Tensor:
        """‖`theta` − θ‖²_W: `[..., dim]` -> `[...]`."""
        suits = not self.arms and theta.shape == self.mean.shape and self.dim <= MOST_SHARED_DIM
        if suits and self.fuses(theta):
            points = kernels.array(theta.to(self.mean.dtype)).reshape(-1, self.dim)
            out, distances = np.empty(len(points)), kernels.coverage.squared_distances
            kernels.in_threads(distances, len(out), len(out) * self.dim**3, self.views, points, out)
            return torch.from_numpy(out).view(theta.shape[:-1])
        whitened = torch.linalg.solve_ex(self.factor.mT, (theta - self.mean).unsqueeze(-1)).result
        return whitened.square().sum((-2, -1))

    def restore(self, tensors: Tensors) -> None:
        shape = self.mean.shape
        restore_by_name(self, tensors)
        if self.mean.shape != shape:
            raise ValueError(f"an agent's mean has shape {[*self.mean.shape]}, not {[*shape]}")

    def _moments(self, x: Tensor, where: Where, spreads: bool) -> list[Tensor]:
        if x.shape[-1] != self.dim:
            raise ValueError(f"x has {x.shape[-1]} features, not {self.dim}")
        offered = x.shape[-2] if x.ndim >= 2 else 0
        suits = offered == 1 if self.arms else offered and self.dim <= MOST_SHARED_DIM
        if suits and self.fuses(x):
            return list(map(torch.from_numpy, self._moments_fused(x.numpy(), where, spreads)))
        mean = self._predict(x, where)
        return [mean, self._spread(x, where)] if spreads else [mean]

    def _moments_fused(self, x: ndarray, where: Where, spreads: bool) -> ndarray:
        """The means and the spreads, `[2, ..., arms]`, or the means alone."""
        views, arms = self.views, self.arms or x.shape[-2]
        index = tuple(part.numpy() if isinstance(part, Tensor) else part for part in where)
        beliefs = _numbered(self.batch)[index]
        offers = _numbered(x.shape[:-2])
        pairs = np.empty((2, *np.broadcast(beliefs, offers).shape), np.int64)
        pairs[0], pairs[1] = beliefs, offers
        out = np.empty((1 + spreads, pairs.size // 2, arms), views.mean.dtype)
        x = np.ascontiguousarray(x.swapaxes(-1, -2), out.dtype).reshape(-1, self.dim, x.shape[-2])
        score = kernels.gaussian.score_per_arm if self.arms else kernels.gaussian.score_shared
        problems, rank = out.shape[1] * (self.arms or 1), views.factor.shape[2]
        work = out[0].size * self.dim * (1 + spreads * rank)
        kernels.in_threads(score, problems, work, views, pairs.reshape(2, -1), x, out)
        return out.reshape(len(out), *pairs.shape[1:], arms)

    def _predict(self, x: Tensor, where: Where) -> Tensor:
        return _dot(self.mean[where], x)

    def _spread(self, x: Tensor, where: Where) -> Tensor:
        factor = self.factor[where]
        if factor.shape[:-2].numel() < x.shape[:-2].numel() * x.shape[-1]:
            return torch.linalg.vector_norm(torch.einsum("...kd,...id->...ki", x, factor), dim=-1)
        # Many beliefs score the same arms, so it pays to form xxᵀ once for them all.
        products = (x.mT.unsqueeze(-2) * x.mT.unsqueeze(-3)).flatten(-3, -2).mT
        return _dot((factor.mT @ factor).flatten(-2), products).clamp_min_(0).sqrt_()

    def deviations(self, x: Tensor, draws: int, random: Randomness, where: Where = ()) -> Tensor:
        """x·(θ′ − θ) for θ′ ~ N(θ, Σ): `[..., arms, dim]` -> `[..., draws, arms]`."""
        factor = self.factor[where]
        noise = random.normal((*factor.shape[:-2], draws, factor.shape[-1]), factor)
        return torch.einsum("...nd,...kd->...nk", noise @ factor, x)

    def locate(self, arm: Tensor | None) -> Where:
        """An index that takes `arm`, `[...]`, from any `[..., arms]` tensor. None takes all."""
        if arm is None or not self.arms:
            return ()
        axes = [torch.arange(size, device=arm.device) for size in self.batch]
        return (*(torch.meshgrid(*axes, indexing="ij") if axes else ()), arm.expand(self.batch))

    def project(self, x: Tensor, arm: Tensor | None = None) -> Projection:
        """The first half of an update. `x` is `[..., dim]`."""
        at = self.locate(arm)
        factor = self.factor[at]
        whitened = x.unsqueeze(-2) @ factor.mT
        gain, whitened = (whitened @ factor).squeeze(-2), whitened.squeeze(-2)
        mean, variance = inner(self.mean[at], x), inner(whitened, whitened)
        return Projection(mean, variance, gain, whitened, factor, at)

    def absorb(
        self, along: Projection, step: Tensor, curvature: Tensor, growth: Tensor | None = None
    ) -> None:
        """The second half: θ += step·Σx and W += curvature·xxᵀ. `growth` is g, if it is known."""
        if along.at:
            self.mean[along.at] += along.gain * step.unsqueeze(-1)
        else:
            self.mean.addcmul_(along.gain, step.unsqueeze(-1))
        self._shrink(along, curvature, 1 + curvature * along.variance if growth is None else growth)

    def _shrink(self, along: Projection, curvature: Tensor, growth: Tensor) -> None:
        scaled = along.whitened * (curvature / (growth + growth.sqrt())).unsqueeze(-1)
        along.factor.addcmul_(scaled.unsqueeze(-1), along.gain.unsqueeze(-2), value=-1)
        if along.at:  # indexing by arm made a copy
            self.factor[along.at] = along.factor

    def reserve_row(self) -> None:
        """Make sure that a factor of low rank has room for one more update."""

    def make_square(self) -> None:
        """Leave the low-rank form for good."""

    def forget(self, discount: float) -> None:
        """Multiply W − W₀ by `discount`, in O(dim³)."""
        self.make_square()
        blend = (self.factor @ self.factor.mT) * ((1 - discount) / self.prior_variance)
        blend.diagonal(dim1=-2, dim2=-1).add_(discount)
        root = torch.linalg.cholesky_ex(blend).L
        self.factor.copy_(torch.linalg.solve_triangular(root, self.factor, upper=False))


def inner(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis, in one operator where `vecdot` takes two."""
    return torch.einsum("...d,...d->...", a, b)


def add_at(total: Tensor, at: Where, values: Tensor, factor: float = 1) -> None:
    """`total[at]` += `factor`·`values`, without a copy where `at` takes all."""
    if at:
        total[at] = total[at].add(values, alpha=factor)
    else:
        total.add_(values, alpha=factor)


@lru_cache(maxsize=8)
def _numbered(shape: tuple[int, ...]) -> ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _dot(vector: Tensor, x: Tensor) -> Tensor:
    # Unlike matmul, einsum does not copy x along the axes where it is broadcast.
    return torch.einsum("...d,...kd->...k", vector, x)


class PerArmGaussian(Gaussian):
    """`mean` is `[..., arms, dim]`, `factor` is `[..., arms, rank, dim]`, x is `[..., 1, dim]`.

    An arm pulled n < dim times needs only n rows U, with Σ = p·I − UᵀU. Once the busiest arm
    needs `dim` rows, all arms change to the square form Σ = FᵀF.
    """

    counters = ("spare_rows",)
    pulls: Tensor

    def __init__(self, prior_mean: Tensor, prior_variance: float) -> None:
        super().__init__(prior_mean, prior_variance)
        self.register_buffer("pulls", self.mean.new_zeros(self.mean.shape[:-1], dtype=torch.long))
        self.batch, self.arms = prior_mean.shape[:-2], prior_mean.shape[-2]
        self.spare_rows = 0  # at least this many more updates fit, whichever arms they go to

    def _first_factor(self) -> Tensor:
        return self.mean.new_zeros(*self.mean.shape[:-1], 0, self.mean.shape[-1])

    @property
    def low_rank(self) -> bool:
        rank, dim = self.factor.shape[-2:]
        return rank < dim

    def covariance(self) -> Tensor:
        gram = super().covariance()
        return self._prior_minus(gram) if self.low_rank else gram

    def stored(self) -> Tensors:
        """Of a low-rank factor only the rows in use, `[rows, dim]`, and its room for them."""
        tensors = stored_by_name(self)
        if self.low_rank:
            tensors["rank"] = torch.tensor(rank := self.factor.shape[-2], device="cpu")
            tensors["rows"] = tensors.pop("factor")[_in_use(self.pulls, rank)]
        return tensors

    def restore(self, tensors: Tensors) -> None:
        tensors = dict(tensors)
        if {"rows", "rank", "pulls"} <= tensors.keys():
            rows, rank, (*batch, dim) = tensors.pop("rows"), tensors.pop("rank"), self.mean.shape
            used = _in_use(tensors["pulls"], min(max(int(rank), 0), dim))
            if list(used.shape[:-1]) != batch or rows.shape != (int(used.sum()), dim):
                raise ValueError("the rows of an agent's factor do not fit its arms and width")
            tensors["factor"] = rows.new_zeros(*used.shape, dim).index_put_((used,), rows)
        super().restore(tensors)

    def _predict(self, x: Tensor, where: Where) -> Tensor:
        return (x @ self.mean[where].mT).squeeze(-2)

    def _spread(self, x: Tensor, where: Where) -> Tensor:
        factor = self.factor[where]
        whitened = (x @ factor.flatten(-3, -2).mT).squeeze(-2).unflatten(-1, factor.shape[-3:-1])
        if not self.low_rank:
            return torch.linalg.vector_norm(whitened, dim=-1)
        return (self.prior_variance * inner(x, x) - whitened.square().sum(-1)).clamp_min_(0).sqrt_()

    def deviations(self, x: Tensor, draws: int, random: Randomness, where: Where = ()) -> Tensor:
        spread = self.score(x, where)[1].unsqueeze(-2)  # arms are independent
        return spread * random.normal((*spread.shape[:-2], draws, spread.shape[-1]), spread)

    def project(self, x: Tensor, arm: Tensor | None = None) -> Projection:
        """`x` is `[..., dim]`. With no `arm` the result has a last batch axis of all arms."""
        self.reserve_row()
        x = x.unsqueeze(-2) if arm is None else x
        along = super().project(x, arm)
        if not self.low_rank:
            return along
        gain = self.prior_variance * x - along.gain
        return along._replace(gain=gain, variance=inner(gain, x).clamp_min_(0))

    def reserve_row(self) -> None:
        if not self.low_rank:
            return
        if self.spare_rows == 0:
            used, rank = int(self.pulls.max()), self.factor.shape[-2]
            if rank - used < RANK_STEP // 4:
                if rank + RANK_STEP >= self.dim:
                    self.make_square()
                    return
                self.factor = torch.nn.functional.pad(self.factor, (0, 0, 0, RANK_STEP))
            self.spare_rows = self.factor.shape[-2] - used
        self.spare_rows -= 1

    def make_square(self) -> None:
        if not self.low_rank:
            return
        square = self.mean.new_empty(*self.mean.shape, self.mean.shape[-1])
        for arm in range(self.mean.shape[-2]):  # an arm at a time bounds the float64 copies
            rows = self.factor[..., arm, :, :].double()
            square[..., arm, :, :] = self._root(self._prior_minus(rows.mT @ rows))
        self.factor = square

    def match(self, old: "PerArmGaussian") -> None:
        """Bring both to one form, so that `old`'s factors can be copied into this one's."""
        rank = max(old.factor.shape[-2], self.factor.shape[-2])
        if old.low_rank and rank < self.dim and old.prior_variance == self.prior_variance:
            room = rank - self.factor.shape[-2]
            self.factor, self.spare_rows = torch.nn.functional.pad(self.factor, (0, 0, 0, room)), 0
        else:
            old.make_square()
            self.make_square()

    def _shrink(self, along: Projection, curvature: Tensor, growth: Tensor) -> None:
        if not self.low_rank:
            super()._shrink(along, curvature, growth)
            return
        row = along.gain * (curvature / growth).sqrt_().unsqueeze(-1)
        pulls = self.pulls[along.at]
        if along.at:
            self.factor[(*along.at, pulls)] = row
            self.pulls[along.at] = pulls + (curvature > 0)
        else:
            row = row.unsqueeze(-2)
            along.factor.scatter_(-2, pulls[..., None, None].expand_as(row), row)
            pulls.add_(curvature > 0)

    def _root(self, covariance: Tensor) -> Tensor:
        """An F with FᵀF = `covariance`, which rounding may have left slightly indefinite."""
        root, failed = torch.linalg.cholesky_ex(covariance, upper=True)
        if not failed.any():
            return root
        values, vectors = torch.linalg.eigh(covariance)
        floor = self.prior_variance * torch.finfo(self.mean.dtype).eps
        return (vectors * values.clamp_min(floor).sqrt().unsqueeze(-2)).mT

    def _prior_minus(self, gram: Tensor) -> Tensor:
        gram.neg_().diagonal(dim1=-2, dim2=-1).add_(self.prior_variance)
        return gram


def _in_use(pulls: Tensor, rank: int) -> Tensor:
    """Marks the rows of a low-rank factor that hold an update, `[..., arms, rank]`."""
    return torch.arange(rank, device=pulls.device) < pulls.unsqueeze(-1)
