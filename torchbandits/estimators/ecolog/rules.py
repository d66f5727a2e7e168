"""How a reward moves ECOLog's belief, and how wide a confidence set that leaves."""

import math
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad, softplus

from torchbandits import kernels
from torchbandits.estimators.ecolog.logit import (
    Parabola,
    implicit_step,
    log_loss,
    secant_curvature,
    slope,
    touching_point,
)
from torchbandits.estimators.gaussian import BeliefViews, Gaussian, Projection, Where
from torchbandits.estimators.mle import LogisticLoss, nearest_in_ball
from torchbandits.estimators.ridge import CREDIBLE_DEVIATIONS
from torchbandits.state import Stateful, Tensors, restore_by_name

REBUILD_GROWTH = 1.2  # of the number of updates, from one rebuild to the next
FUSED_BELIEFS, FUSED_WIDTH = 16, 32  # fewer or wider beliefs are rebuilt faster by torch
PAPER_NEWTON_STEPS = 12


class Sample(NamedTuple):
    """One reward for each belief that `along` picks. `x` is `[..., dim]`, the others `[...]`."""

    x: Tensor
    reward: Tensor
    along: Projection
    forecast_loss: Tensor
    active: Tensor | None

    def masked(self, values: Tensor) -> Tensor:
        """`values`, with 0 for the beliefs that do not learn."""
        return values if self.active is None else values * self.active


class PlainRule(Stateful):
    """The talk's step. W is then a Laplace approximation, which certifies nothing."""

    def advance(self, belief: Gaussian, sample: Sample) -> None:
        along = sample.along
        step = implicit_step(along.mean, along.variance, sample.reward)
        curvature = slope(torch.addcmul(along.mean, step, along.variance))
        belief.absorb(along, sample.masked(step), sample.masked(curvature))

    def revise(self, belief: Gaussian, updates: int) -> None:
        """Work after a step that is not compiled."""

    def radius(self, where: Where) -> Tensor | float:
        """One for each belief."""
        return CREDIBLE_DEVIATIONS

    def stretch(self, updates: int, rows: int) -> int:
        """How many of `rows` can follow `updates` before `revise` has work to do."""
        return rows

    def arrays(self, belief: BeliefViews) -> tuple[Any, Any]:
        """The certificate and the tally, as `kernels.ecolog` takes them."""
        return _empty_arrays(belief.dtype)


@cache
def _empty_arrays(dtype: np.dtype) -> tuple[Any, Any]:
    matrix, cube = np.zeros((0, 0), dtype), np.zeros((0, 0, 0), dtype)
    tally = matrix, matrix, np.zeros(0, np.int64), cube, np.zeros((0, 0, 0))
    return (np.zeros((0, 0)), cube, 0.0), tally


class Tally(Stateful):
    """Sums for each of the first `slots` distinct vectors of a belief, at O(slots·dim) a sample.

    The first sum must count the samples, since a slot is free while that is 0. One more slot takes
    whatever is not kept, so that adding never branches on a GPU.
    """

    precise = ("totals", "free_up_to")
    vectors: Tensor  # `[..., slots + 1, dim]`
    totals: Tensor  # `[..., slots + 1, sums]`
    free_up_to: Tensor  # the count up to which each slot is free

    def __init__(self, like: Tensor, slots: int, sums: int) -> None:
        """`like` is `[..., dim]`."""
        super().__init__()
        *batch, dim = like.shape
        self.slots = slots
        self.register_buffer("vectors", like.new_zeros(*batch, slots + 1, dim))
        self.register_buffer("totals", like.new_zeros(*batch, slots + 1, sums, dtype=torch.float64))
        counts = pad(self.totals.new_zeros(*batch, slots), (0, 1), value=math.inf)
        self.register_buffer("free_up_to", counts, persistent=False)

    @property
    def rows(self) -> Tensor:
        """`[..., at most slots, dim]`, with zeros in the free slots."""
        return self.vectors[..., : self._in_use(), :]

    @property
    def sums(self) -> Tensor:
        """`[..., as many as rows, sums]`; a view, which may be written to."""
        return self.totals[..., : self._in_use(), :]

    @cached_property
    def views(self) -> tuple[ndarray, ...]:
        """A probe, keys, the slots used, vectors and totals, each with one first axis of beliefs.

        The kernel finds a vector by its key x·probe, and keeps the keys and counts up to date.
        """
        arrays = self.array("vectors"), self.array("totals")
        vectors, totals = (each.reshape(-1, *each.shape[-2:]) for each in arrays)
        probe = np.sqrt(np.arange(2, vectors.shape[2] + 2, dtype=vectors.dtype))[None]
        used = (totals[:, :-1, 0] > 0).sum(1)
        return probe, vectors @ probe[0], used, vectors, totals

    def restore(self, tensors: Tensors) -> None:
        """The kernel trusts these shapes."""
        shapes = [buffer.shape for buffer in self.buffers()]
        restore_by_name(self, tensors)
        if [buffer.shape for buffer in self.buffers()] != shapes:
            raise ValueError("the tally's shape does not fit its estimator's")

    def _in_use(self) -> int:
        """Slots past this are free. Finding out would make a GPU wait, and a graph recompile."""
        if not self.totals.is_cpu or torch.compiler.is_compiling():
            return self.slots
        if "views" in vars(self):
            return max(int(self.views[2].max()), 1)
        return max(int(self.totals[..., :-1, 0].count_nonzero(-1).max()), 1)

    def add(self, x: Tensor, values: Tensor, active: Tensor | None) -> None:
        """`x` is `[..., dim]`, and `values` is `[..., sums]`."""
        self.drop_views()
        x, values = x.unsqueeze(-2).expand_as(self.vectors[..., :1, :]), values.unsqueeze(-2)
        fits = (self.vectors == x).all(-1) | (self.totals[..., 0] <= self.free_up_to)
        slot = fits.max(-1).indices  # the first, and free slots follow those in use
        if active is not None:
            slot = slot.where(active, self.slots)
        slot = slot[..., None, None]
        self.vectors.scatter_(-2, slot.expand_as(x), x)
        self.totals.scatter_add_(-2, slot.expand_as(values), values)


class CertifiedRule(PlainRule):
    """Keeps a set {θ: ‖θ − θ_t‖²_W ≤ β} that holds θ* at all rounds with probability 1 − δ.

    Each loss is replaced by a parabola that is below it wherever θ* can still be, and β grows by
    twice the forecast's loss less the parabolas' least sum. `docs/certified-set.md` has the proof.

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
        if not _rebuilds_at(updates):
            return
        beliefs = self.squared_radius.numel()
        if belief.fuses() and beliefs >= FUSED_BELIEFS and belief.dim <= FUSED_WIDTH:
            work = beliefs * self.tally.slots * (belief.dim**2 + 200)
            arguments = belief.views.state, *self.arrays(belief.views)
            kernels.in_threads(kernels.rebuild.rebuild, beliefs, work, *arguments)
        else:
            self._rebuild(belief, self.tally)

    def stretch(self, updates: int, rows: int) -> int:
        if self.tally is None:
            return rows
        return next((taken for taken in range(1, rows) if _rebuilds_at(updates + taken)), rows)

    def arrays(self, belief: BeliefViews) -> tuple[Any, Any]:
        beta, origin = self.views
        tally = super().arrays(belief)[1] if self.tally is None else self.tally.views
        if len(tally[0]) and tally[3].shape[::2] != (len(belief.mean), belief.dim):
            raise ValueError("the tally's shape does not fit its estimator's")
        shaped = beta.reshape(belief.leading), origin.reshape(belief.mean.shape)
        return (*shaped, float(self.norm_bound)), tally

    @cached_property
    def views(self) -> tuple[ndarray, ndarray]:
        return self.array("squared_radius"), self.array("origin")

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
        width, length = squared_width.sqrt(), torch.linalg.vector_norm(x, dim=-1)
        middle, bound = torch.linalg.vecdot(origin, x), self.norm_bound
        least, most = middle.sub(length, alpha=bound), middle.add(length, alpha=bound)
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


def _record(minorant: Parabola, reward: Tensor) -> Tensor:
    """One sample's entry in the tally, `[..., 5]`."""
    parts = torch.ones_like(minorant.point), reward.expand_as(minorant.point), *minorant[1:]
    entry = torch.stack([*parts, minorant.point], -1).double()
    value, gradient, curvature, point = entry[..., 2:].unbind(-1)
    value.addcmul_(gradient, point, value=-0.5)  # in place, as `Parabola.about` would give at 0
    value.addcmul_(gradient.addcmul_(curvature, point, value=-1), point, value=-0.5)
    return entry[..., :5]


class PaperRule(PlainRule):
    """ada-OFU-ECOLog's own step and radius (Faury et al., 2022), with D = λ = S.

    θ ← argmin ‖θ′ − θ‖²_W/(2 + D) + ℓ, brought back into the ball at O(dim³).

    A sample that fails the adaptive test leaves W alone. It is stored, and θ takes the same
    step on the losses of all stored samples.
    """

    precise = ("excess", "samples")
    excess: Tensor  # ΣΔ
    samples: Tensor
    rejected: Tensor  # whether the last sample failed the test

    def __init__(self, belief: Gaussian, norm_bound: float, delta: float, memory: int) -> None:
        super().__init__()
        self.norm_bound, self.delta, self.weight = norm_bound, delta, 1 + norm_bound / 2
        zeros = belief.mean.new_zeros(belief.mean.shape[:-1], dtype=torch.float64)
        self.register_buffer("excess", zeros.clone())
        self.register_buffer("samples", zeros.clone())
        self.register_buffer("rejected", zeros.bool())
        self.rejects = Tally(belief.mean, max(memory, 1), sums=2)  # samples and clicks

    def radius(self, where: Where) -> Tensor:
        bound, t = self.norm_bound, self.samples[where]
        q = (2 * (1 + t / (4 * bound)).sqrt() / self.delta).log()
        inner = (2 + bound) * (0.5 + 2 * q) / 4 + bound**2 / (2 + bound) + self.excess[where]
        return (4 * bound**2 + 2 * (2 + bound) * inner + 4 * t.log1p()).sqrt()

    def advance(self, belief: Gaussian, sample: Sample) -> None:
        along, reward = sample.along, sample.reward
        reach = self.weight * along.variance
        labels = torch.stack([torch.zeros_like(reach), torch.ones_like(reach)])
        steps = implicit_step(along.mean, reach, labels)
        undecided = _logit_under_both_labels(along.mean, reach)
        passed = slope(undecided) <= 2 * slope(along.mean + steps * reach).amin(0)
        active = torch.ones_like(passed) if sample.active is None else sample.active
        accepted = passed & active
        step = steps[1].where(reward > 0, steps[0])
        logit = along.mean + step * reach
        self.excess += accepted * (log_loss(undecided, reward) - log_loss(logit, reward))
        self.samples += active
        belief.absorb(along, accepted * self.weight * step, accepted * slope(logit))
        self.rejected.copy_(active & ~passed)
        entry = torch.stack([labels[1], labels[1] * reward], -1).double()
        self.rejects.add(sample.x, entry, self.rejected)

    def revise(self, belief: Gaussian, updates: int) -> None:
        theta, precision = belief.mean.double(), belief.covariance().double().inverse()
        if self.rejected.any():
            counts, clicks = self.rejects.sums.unbind(-1)
            loss = LogisticLoss(
                self.rejects.rows.double(), clicks, counts, precision / self.weight, theta
            )
            theta = loss.minimise(theta).point[..., 0, :].where(self.rejected[..., None], theta)
        belief.mean.copy_(nearest_in_ball(theta, precision, self.norm_bound))


def _logit_under_both_labels(mean: Tensor, reach: Tensor) -> Tensor:
    """The z with z = mean + reach·(1 − 2μ(z)). From 0, Newton's method never overshoots it."""
    logit = torch.zeros_like(mean)
    for _ in range(PAPER_NEWTON_STEPS):
        logit = logit - (logit - mean + reach * (logit / 2).tanh()) / (1 + 2 * reach * slope(logit))
    return logit
