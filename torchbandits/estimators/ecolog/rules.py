"""How a reward moves ECOLog's belief, and how wide a confidence set that leaves."""

import math
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchbandits import kernels
from torchbandits.estimators.ecolog.logit import (
    implicit_gradient,
    log_loss,
    secant_curvature,
    slope,
    touching_point,
)
from torchbandits.estimators.gaussian import Gaussian, Projection, Where, add_at, inner
from torchbandits.estimators.mle import LogisticLoss, nearest_in_ball
from torchbandits.estimators.ridge import CREDIBLE_DEVIATIONS
from torchbandits.state import Stateful, Tensors, restore_by_name

REBUILD_GROWTH = 1.2  # of the number of updates, from one rebuild to the next
FUSED_WIDTH = 32  # wider beliefs are rebuilt faster by torch
QUEUE = 16  # samples that the torch code tallies at once, in as many operators as one takes
IDLE = -1  # in the queue, for the reward of a belief that did not learn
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

    launches = 75  # of the estimator, to score and to learn; see `devices.launches`

    def advance(self, belief: Gaussian, sample: Sample) -> None:
        along = sample.along
        step = -implicit_gradient(along.mean, along.variance, sample.reward)
        curvature = slope(torch.addcmul(along.mean, step, along.variance))
        belief.absorb(along, sample.masked(step), sample.masked(curvature))

    def revise(self, belief: Gaussian, updates: int) -> None:
        """Work after a step that is not compiled."""

    def radius(self, where: Where) -> Tensor | float:
        """One for each belief."""
        return CREDIBLE_DEVIATIONS

    def next_revision(self, updates: int) -> float:
        """The first count of updates after this one at which a kernel must stop for `revise`."""
        return math.inf

    def certificate(self, belief: Gaussian) -> Any:
        """The state as `kernels.ecolog` takes it."""
        return _no_certificate(belief.views.mean.dtype)


@cache
def _no_certificate(dtype: np.dtype) -> Any:
    vectors, totals = np.zeros((0, 0, 0), dtype), np.zeros((0, 0, 0))
    return kernels.ecolog.Certificate(np.zeros((0, 0)), vectors, 0.0, vectors, totals)


class Tally(Stateful):
    """Sums for each of the first `slots` distinct vectors of a belief, at O(slots·dim) a sample.

    The first sum must count the samples, since a slot is free while that is 0. One more slot takes
    whatever is not kept, so that adding never branches on a GPU.
    """

    precise = ("totals",)
    vectors: Tensor  # `[..., slots + 1, dim]`
    totals: Tensor  # `[..., slots + 1, sums]`

    def __init__(self, like: Tensor, slots: int, sums: int) -> None:
        """`like` is `[..., dim]`."""
        super().__init__()
        *batch, dim = like.shape
        self.slots = slots
        self.register_buffer("vectors", like.new_zeros(*batch, slots + 1, dim))
        self.register_buffer("totals", like.new_zeros(*batch, slots + 1, sums, dtype=torch.float64))

    def in_use(self) -> tuple[Tensor, Tensor]:
        """Views of the vectors and their sums. A GPU would wait to leave out the free slots."""
        used = self.slots
        if self.totals.is_cpu and not torch.compiler.is_compiling():
            used = max(int(self.totals[..., :-1, 0].count_nonzero(-1).max()), 1)
        return self.vectors[..., :used, :], self.totals[..., :used, :]

    def add(self, x: Tensor, values: Tensor) -> None:
        """`x` is `[..., samples, dim]`, and `values` is `[..., samples, sums]`."""
        vectors, sums = self.in_use()
        known, held = torch.cat([vectors, x], -2), sums.shape[-2]
        counted = torch.cat([sums[..., 0], values[..., 0]], -1) > 0
        same = (x.unsqueeze(-2) == known.unsqueeze(-3)).all(-1) & counted.unsqueeze(-2)
        first = same.max(-1).indices
        is_new = first == torch.arange(held, known.shape[-2], device=x.device)
        slots = torch.cat([counted[..., :held], is_new], -1).cumsum(-1).gather(-1, first) - 1
        slots = slots.clamp_max_(self.slots).masked_fill_(~counted[..., held:], self.slots)
        self.vectors.scatter_(-2, slots.unsqueeze(-1).expand_as(x), x)
        self.totals.scatter_add_(-2, slots.unsqueeze(-1).expand_as(values), values)

    def restore(self, tensors: Tensors) -> None:
        shapes = [buffer.shape for buffer in self.buffers()]
        restore_by_name(self, tensors)
        if [buffer.shape for buffer in self.buffers()] != shapes:
            raise ValueError("the tally's shape does not fit its estimator's")


class CertifiedRule(PlainRule):
    """Keeps a set {θ: ‖θ − θ_t‖²_W ≤ β} that holds θ* at all rounds with probability 1 − δ.

    Each loss is replaced by a parabola that is below it wherever θ* can still be, and β grows by
    twice the forecast's loss less the parabolas' least sum. `docs/certified-set.md` has the proof.

    Early parabolas are flat, since the set was wide then. Those of the first `memory` distinct
    feature vectors are rebuilt on the narrower set, at growing intervals.
    """

    launches = 122
    precise = ("squared_radius",)
    squared_radius: Tensor
    origin: Tensor
    queue: Tensor  # x, reward, p and h of what the tally has yet to add, `[..., n, dim + 3]`
    _entry: Tensor | None = None  # from `advance`; a compiled graph cannot lengthen the queue

    def __init__(self, belief: Gaussian, norm_bound: float, delta: float, memory: int) -> None:
        super().__init__()
        self.norm_bound, (*batch, dim) = norm_bound, belief.mean.shape
        self.flat_shape = belief.batch.numel(), belief.arms or 1, dim
        start = norm_bound**2 / belief.prior_variance - 2 * math.log(delta)
        beta = belief.mean.new_full(batch, start, dtype=torch.float64)
        self.register_buffer("squared_radius", beta)
        self.register_buffer("origin", belief.mean.clone())
        self.register_buffer("queue", belief.mean.new_zeros(*batch, 0, dim + 3))
        # For each vector: its samples, their clicks, and the sum of their parabolas about 0.
        self.tally = Tally(belief.mean, memory, sums=5) if memory else None

    def radius(self, where: Where) -> Tensor:
        return self.squared_radius[where].clamp_min(0).sqrt_()

    def advance(self, belief: Gaussian, sample: Sample) -> None:
        x, reward, along = sample.x, sample.reward, sample.along
        mean, variance = along.mean, along.variance
        centre = mean.addcmul(implicit_gradient(mean, variance, reward), variance, value=-1)
        beta, origin = self.squared_radius[along.at].to(x.dtype), self.origin[along.at]
        point, curvature = self._minorant(x, origin, mean, beta.clamp_min(0) * variance, centre)
        offset, miss = mean - point, reward - point.sigmoid()
        curvature = sample.masked(curvature)
        growth = (curvature * variance).add_(1)
        step = sample.masked(miss.addcmul(curvature, offset, value=-1).div_(growth))
        # The least of g(z) + (z − mean)²/2v is ℓ(p) − (miss·(z − p) + offset·step)/2, at the new z.
        excess = (sample.forecast_loss - log_loss(point, reward)).addcmul_(offset, step, value=0.5)
        excess.addcmul_(miss, offset.addcmul(step, variance), value=0.5)
        add_at(self.squared_radius, along.at, sample.masked(excess), factor=2)
        belief.absorb(along, step, curvature, growth)
        if self.tally is not None:
            told = reward if sample.active is None else reward.where(sample.active, IDLE)
            terms = told.expand_as(point), point, curvature
            entry = [x.expand(*point.shape, -1), *(term.unsqueeze(-1) for term in terms)]
            self._entry = torch.cat(entry, -1).unsqueeze(-2)

    def revise(self, belief: Gaussian, updates: int) -> None:
        if self._entry is not None:
            self.queue, self._entry = torch.cat([self.queue, self._entry], -2), None
            if self.queue.shape[-2] == QUEUE:
                self.empty_queue()
        if self.tally is None or updates != self.next_revision(updates - 1):
            return
        self.empty_queue()
        if belief.fuses() and belief.dim <= FUSED_WIDTH:
            beliefs, arguments = self.squared_radius.numel(), (belief.views, self.views)
            work = beliefs * self.tally.slots * (belief.dim**2 + 200)
            kernels.in_threads(kernels.rebuild.rebuild, beliefs, work, *arguments)
        else:
            self._rebuild(belief, *self.tally.in_use())

    def next_revision(self, updates: int) -> float:
        if self.tally is None:
            return math.inf
        return math.ceil(REBUILD_GROWTH ** (int(math.log(updates + 1, REBUILD_GROWTH)) + 1)) - 1

    def empty_queue(self) -> None:
        if self.tally is None or not self.queue.shape[-2]:
            return
        reward, point, curvature = self.queue[..., -3:].double().unbind(-1)
        sums = _sums((reward != IDLE).double(), reward.relu(), point, curvature)
        self.tally.add(self.queue[..., :-3], sums)
        self.queue = self.queue[..., :0, :]

    def certificate(self, belief: Gaussian) -> Any:
        return self.views

    @cached_property
    def views(self) -> Any:
        origin = self.array("origin").reshape(self.flat_shape)
        beta, bound = self.array("squared_radius").reshape(origin.shape[:2]), float(self.norm_bound)
        views = _no_certificate(origin.dtype)._replace(
            squared_radius=beta, origin=origin, bound=bound
        )
        if self.tally is None:
            return views
        vectors = self.tally.array("vectors").reshape(
            len(beta), self.tally.slots + 1, origin.shape[2]
        )
        totals = self.tally.array("totals").reshape(*vectors.shape[:2], 5)
        return views._replace(vectors=vectors, totals=totals)

    def _minorant(
        self, x: Tensor, origin: Tensor, mean: Tensor, squared_width: Tensor, centre: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The point p and the curvature h of a parabola below ℓ on the logits that θ* can give."""
        sides = torch.arange(-1, 2, 2, dtype=x.dtype, device=x.device).view(2, *[1] * mean.ndim)
        length = torch.linalg.vector_norm(x, dim=-1)
        ball = inner(origin, x).addcmul(sides, length, value=self.norm_bound)
        ends = mean.addcmul(sides, squared_width.sqrt()).clamp(*ball)
        point = touching_point(centre, squared_width, x.shape[-1], ends)
        return point, secant_curvature(point, ends)

    def _rebuild(self, belief: Gaussian, vectors: Tensor, sums: Tensor) -> None:
        """Swap the remembered parabolas for new ones, where that shrinks the set's volume."""
        rows, factor, old_beta = vectors.double(), belief.factor.double(), self.squared_radius
        mean, whitened = inner(rows, belief.mean.double().unsqueeze(-2)), rows @ factor.mT
        squared_width = old_beta.clamp_min(0).unsqueeze(-1) * inner(whitened, whitened)
        origin, count = self.origin.double().unsqueeze(-2), sums[..., 0]
        point, curvature = self._minorant(rows, origin, mean, squared_width, mean)
        fresh = _sums(count, sums[..., 1], point, curvature)

        # In the whitened coordinates u = F⁻ᵀ(θ − θ_t), the old set is the ball ‖u‖² ≤ β.
        value, gradient, curvature = (fresh - sums)[..., 2:].unbind(-1)
        at_mean = gradient.addcmul(curvature, mean)
        metric = whitened.mT @ (whitened * curvature.unsqueeze(-1))
        metric.diagonal(dim1=-2, dim2=-1).add_(1)
        root, failed = torch.linalg.cholesky_ex(metric)
        pull = torch.linalg.solve_triangular(root, whitened.mT @ at_mean[..., None], upper=False)
        factor = torch.linalg.solve_triangular(root, factor, upper=False)
        change = value.addcmul(gradient + at_mean, mean, value=0.5).sum(-1)
        beta = old_beta.sub(change, alpha=2) + inner(pull[..., 0], pull[..., 0])
        shrinkage = root.diagonal(dim1=-2, dim2=-1).log().mean(-1).mul(2).exp()
        better = (failed == 0) & (beta > 0) & (beta < shrinkage * old_beta)

        old_beta.copy_(beta.where(better, old_beta))
        better = better[..., None, None]
        belief.mean.sub_((pull.mT @ factor).where(better, 0).squeeze(-2))
        belief.factor.copy_(factor.where(better, belief.factor))
        sums.copy_(fresh.where(better, sums))


def _sums(count: Tensor, clicks: Tensor, point: Tensor, curvature: Tensor) -> Tensor:
    """The tally's entry, `[..., 5]`, for so many parabolas that touch their losses at `point`."""
    value = (count * softplus(point)).addcmul_(clicks, point, value=-1)
    gradient, curvature = count * point.sigmoid() - clicks, count * curvature
    at_0 = gradient.addcmul(curvature, point, value=-1)
    value.addcmul_(gradient + at_0, point, value=-0.5)
    return torch.stack([count, clicks, value, at_0, curvature], -1)


class PaperRule(PlainRule):
    """ada-OFU-ECOLog's own step and radius (Faury et al., 2022), with D = λ = S.

    θ ← argmin ‖θ′ − θ‖²_W/(2 + D) + ℓ, brought back into the ball at O(dim³).

    A sample that fails the adaptive test leaves W alone. It is stored, and θ takes the same
    step on the losses of all stored samples.
    """

    launches = 500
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
        steps = -implicit_gradient(along.mean, reach, labels)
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
        entry = torch.stack([self.rejected, self.rejected * reward], -1).double()
        self.rejects.add(sample.x.expand_as(belief.mean).unsqueeze(-2), entry.unsqueeze(-2))

    def revise(self, belief: Gaussian, updates: int) -> None:
        theta, precision = belief.mean.double(), belief.covariance().double().inverse()
        if self.rejected.any():
            rows, sums = self.rejects.in_use()
            counts, clicks = sums.unbind(-1)
            loss = LogisticLoss(rows.double(), clicks, counts, precision / self.weight, theta)
            theta = loss.minimise(theta).point[..., 0, :].where(self.rejected[..., None], theta)
        belief.mean.copy_(nearest_in_ball(theta, precision, self.norm_bound))


def _logit_under_both_labels(mean: Tensor, reach: Tensor) -> Tensor:
    """The z with z = mean + reach·(1 − 2μ(z)). From 0, Newton's method never overshoots it."""
    logit = torch.zeros_like(mean)
    for _ in range(PAPER_NEWTON_STEPS):
        logit = logit - (logit - mean + reach * (logit / 2).tanh()) / (1 + 2 * reach * slope(logit))
    return logit
