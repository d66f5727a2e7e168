"""A mean θ and a covariance Σ = W⁻¹ under rank-one updates: the state of ridge and of ECOLog."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels
from torchbandits.randomness import Randomness
from torchbandits.state import Stateful, Tensors, restore_by_name, stored_by_name

Where = tuple[Any, ...]  # an index into the batch axes; () takes all
Kernel = tuple[Callable[..., int], tuple[Any, ...]]  # and its arguments after belief and samples

RANK_STEP = 16  # rows added to the low-rank factor at a time
MOST_SHARED_DIM = 64  # wider agents score many arms faster by torch's matrix products
FAULTS = (
    "",
    "the feature vector x holds NaN or infinity",
    "reward or active holds NaN or infinity",
    "an arm is out of range",
)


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
    spare_rows = 0

    def __init__(self, prior_mean: Tensor, prior_variance: float) -> None:
        super().__init__()
        self.prior_variance, self.dim = prior_variance, prior_mean.shape[-1]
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
        """`predict` and `spread` in one pass."""
        mean, spread = self._moments(x, where, spreads=True)
        return mean, spread

    def spread(self, x: Tensor, where: Where = ()) -> Tensor:
        """√(xᵀΣx), `[..., arms]`."""
        return self.score(x, where)[1]

    def variance(self, x: Tensor, where: Where = ()) -> Tensor:
        """xᵀΣx, `[..., arms]`."""
        return self.spread(x, where).square()

    def fuses(self, *inputs: Tensor | None) -> bool:
        """Whether the kernels work on this belief and these tensors."""
        return kernels.applies(self._buffers["mean"], *inputs)

    @cached_property
    def views(self) -> "BeliefViews":
        return BeliefViews(self.prior_variance, *map(self.array, self._buffers))

    def restore(self, tensors: Tensors) -> None:
        shape = self.mean.shape
        restore_by_name(self, tensors)
        if self.mean.shape != shape:
            raise ValueError(f"an agent's mean has shape {[*self.mean.shape]}, not {[*shape]}")

    def _moments(self, x: Tensor, where: Where, spreads: bool) -> list[Tensor]:
        if x.shape[-1] != self.dim:
            raise ValueError(f"x has {x.shape[-1]} features, not {self.dim}")
        if self.fuses(x) and x.ndim >= 2 and self._suits_kernel(x):
            found = self.views.score(x.numpy(), where, spreads)
            return [torch.from_numpy(found[row]) for row in range(len(found))]
        mean = self._predict(x, where)
        return [mean, self._variance(x, where).sqrt_()] if spreads else [mean]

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

    def _suits_kernel(self, x: Tensor) -> bool:
        return x.shape[-2] == 1

    def _predict(self, x: Tensor, where: Where) -> Tensor:
        return (x @ self.mean[where].mT).squeeze(-2)

    def _variance(self, x: Tensor, where: Where) -> Tensor:
        factor = self.factor[where]
        whitened = (x @ factor.flatten(-3, -2).mT).squeeze(-2).unflatten(-1, factor.shape[-3:-1])
        squares = torch.linalg.vecdot(whitened, whitened)
        if self.low_rank:
            return (self.prior_variance * torch.linalg.vecdot(x, x) - squares).clamp_min_(0)
        return squares

    def deviations(self, x: Tensor, draws: int, random: Randomness, where: Where = ()) -> Tensor:
        spread = self.spread(x, where).unsqueeze(-2)  # arms are independent
        return spread * random.normal((*spread.shape[:-2], draws, spread.shape[-1]), spread)

    def locate(self, arm: Tensor | None) -> Where:
        """An index that takes `arm`, `[...]`, from any `[..., arms]` tensor. None takes all."""
        batch = self.mean.shape[:-2]
        if arm is None:
            return ()
        axes = [torch.arange(size, device=arm.device) for size in batch]
        grid = torch.meshgrid(*axes, indexing="ij") if axes else ()
        return (*grid, arm.expand(batch))

    def project(self, x: Tensor, arm: Tensor | None = None) -> Projection:
        """`x` is `[..., dim]`. With no `arm` the result has a last batch axis of all arms."""
        if self.low_rank and self.spare_rows == 0:
            self.make_room()
        at = self.locate(arm)
        x = x.unsqueeze(-2) if arm is None else x
        along = project(self.mean[at], self.factor[at], x, at)
        if not self.low_rank:
            return along
        gain = self.prior_variance * x - along.gain
        return along._replace(gain=gain, variance=torch.linalg.vecdot(gain, x).clamp_min_(0))

    def absorb(self, along: Projection, step: Tensor, curvature: Tensor) -> None:
        at = along.at
        self.mean[at] = torch.addcmul(self.mean[at], along.gain, step.unsqueeze(-1))
        if self.low_rank:
            self._append_rows(along, curvature)
            return
        shrink(along, curvature)
        if at:  # indexing by arm made a copy
            self.factor[at] = along.factor

    def make_room(self) -> None:
        used, (rank, dim) = int(self.pulls.max()), self.factor.shape[-2:]
        if rank - used < RANK_STEP // 4:
            if rank + RANK_STEP >= dim:
                self.make_square()
                return
            self.factor = torch.nn.functional.pad(self.factor, (0, 0, 0, RANK_STEP))
        self.spare_rows = self.factor.shape[-2] - used

    def make_square(self) -> None:
        """Leave the low-rank form for good."""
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

    def forget(self, discount: float) -> None:
        self.make_square()
        super().forget(discount)

    def _append_rows(self, along: Projection, curvature: Tensor) -> None:
        row = along.gain * (curvature / (1 + curvature * along.variance)).sqrt_().unsqueeze(-1)
        pulls = self.pulls[along.at]
        if along.at:
            self.factor[(*along.at, pulls)] = row
            self.pulls[along.at] = pulls + (curvature > 0)
        else:
            row = row.unsqueeze(-2)
            along.factor.scatter_(-2, pulls[..., None, None].expand_as(row), row)
            pulls.add_(curvature > 0)
        self.spare_rows -= 1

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


class BeliefViews:
    """A belief's buffers as arrays of `[beliefs, arms or 1, ...]`, and the kernels over them."""

    def __init__(
        self, prior: float, mean: ndarray, factor: ndarray, pulls: ndarray | None = None
    ) -> None:
        self.per_arm = pulls is not None
        self.batch = mean.shape[: -2 if self.per_arm else -1]
        self.arms, self.dim = mean.shape[-2] if self.per_arm else 1, mean.shape[-1]
        self.mean = mean.reshape(-1, self.arms, self.dim)
        self.leading, self.dtype = self.mean.shape[:2], self.mean.dtype
        rank = min(factor.shape[-2], self.dim) if self.per_arm else self.dim
        self.factor = factor.reshape(*self.leading, rank, self.dim)
        self.low_rank = rank < self.dim
        counts = np.zeros((1, 1), np.int64) if pulls is None else pulls.reshape(self.leading)
        self.state = self.mean, self.factor, counts, float(prior)
        self._numbers = np.arange(len(self.mean)).reshape(self.batch)
        self._pairs: dict[tuple[int, ...], tuple[ndarray, tuple[int, ...]]] = {}
        self._samples: dict[bool, Samples] = {}

    def score(self, x: ndarray, where: Where, spreads: bool) -> ndarray:
        """Means and spreads, `[2, ..., arms]`, or `[1, ..., arms]` for the means alone."""
        pairs, batch = self._pair(x.shape[:-2], where)
        agents, arms = pairs.shape[1], self.arms if self.per_arm else x.shape[-2]
        out = np.empty((1 + spreads, agents, arms), self.dtype)
        work = agents * arms * self.dim * (1 + spreads * self.factor.shape[2])
        if self.per_arm:
            x = np.ascontiguousarray(x, self.dtype).reshape(-1, self.dim)
            score = kernels.gaussian.score_per_arm
            kernels.in_threads(score, agents * arms, work, *self.state, pairs, x, out)
        elif work:
            x = np.ascontiguousarray(x.swapaxes(-1, -2), self.dtype).reshape(-1, self.dim, arms)
            score = kernels.gaussian.score_shared
            kernels.in_threads(score, agents, work, self.mean, self.factor, pairs, x, out)
        return out.reshape(1 + spreads, *batch, arms)

    def samples(self, x: ndarray, reward: ndarray, arm: Any, active: Any) -> "Samples":
        """The arguments of an estimator's `learn`. The next call overwrites them."""
        every_arm = self.per_arm and arm is None
        if (samples := self._samples.get(every_arm)) is None:
            samples = self._samples[every_arm] = Samples(self, every_arm)
        try:
            samples.x[...], samples.reward[...] = x, reward
            samples.weight[...] = 1 if active is None else active
            if self.per_arm and not every_arm:
                samples.arm[...] = arm
        except ValueError as error:
            raise ValueError(f"the samples do not fit the estimator's batch: {error}") from None
        return samples

    def learn(self, kernel: Kernel, samples: "Samples", problems: int) -> None:
        """Check all the samples, and then teach the first `problems`."""
        arguments = self.state, samples.arrays, *kernel[1]
        if fault := kernels.in_threads(kernel[0], problems, samples.work, *arguments):
            raise ValueError(FAULTS[fault])

    def _pair(self, offers: tuple[int, ...], where: Where) -> tuple[ndarray, tuple[int, ...]]:
        """Each agent's belief and its place among the `offers`; and the agents' batch shape."""
        if not where and (known := self._pairs.get(offers)):
            return known
        index = [part.numpy() if isinstance(part, Tensor) else part for part in where]
        beliefs, places = self._numbers[tuple(index)], np.arange(math.prod(offers)).reshape(offers)
        batch = np.broadcast(beliefs, places).shape
        pairs = np.empty((2, *batch), np.int64)
        pairs[0], pairs[1] = beliefs, places
        found = pairs.reshape(2, -1), batch
        if not where:
            self._pairs = {offers: found}
        return found


class Samples:
    """One sample for each belief, or for each of its arms, as `kernels.groups` lays them out."""

    def __init__(self, belief: BeliefViews, every_arm: bool) -> None:
        shape = (*belief.batch, *[belief.arms] * every_arm)
        self.x = np.empty((*belief.batch, belief.dim), belief.dtype)
        table, arms = np.empty((4, *shape), belief.dtype), np.zeros((2, *shape), np.int64)
        self.reward, self.weight, self.forecasts = table[0, ...], table[1, ...], table[2:]
        self.arm, self.problems = arms[0, ...], math.prod(shape)
        if every_arm:
            self.arm[...] = np.arange(belief.arms)
        flat = table.reshape(4, 1, -1), arms.reshape(2, 1, -1)
        self.arrays = self.x.reshape(1, -1, belief.dim), *flat
        self.work = self.problems * (3 * belief.factor.shape[2] * belief.dim + 1000)
