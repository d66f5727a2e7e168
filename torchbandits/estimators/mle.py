"""Logistic regression on all samples so far, and the small problems over a ball that it needs."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from torchbandits.state import Stateful

MOST_STEPS = 60
LOSS_TOLERANCE = 1e-9
LOGIT_TOLERANCE = 1e-3
SLACK = 1e-2  # by which a step may leave a level set; the next one comes back
BALL_STEPS = 12
BISECTIONS = 24
LOG_MULTIPLIERS = (-20.0, 20.0)


class Expansion(NamedTuple):
    """A loss to second order at `point`, `[..., points, dim]`."""

    point: Tensor
    value: Tensor
    gradient: Tensor
    hessian: Tensor

    def newton_point(self) -> Tensor:
        return self.point - torch.linalg.solve(self.hessian, self.gradient)

    def where(self, keep: Tensor, other: "Expansion") -> "Expansion":
        masks = (keep.view(*keep.shape, *[1] * (part.ndim - keep.ndim)) for part in self)
        return Expansion(*map(torch.where, masks, self, other))


class LogisticLoss(NamedTuple):
    """Σ [counts·softplus(x·θ) − clicks·x·θ] + ‖θ − centre‖²_precision/2."""

    rows: Tensor  # `[..., n, dim]`
    clicks: Tensor  # `[..., n]`
    counts: Tensor
    precision: Tensor  # `[..., dim, dim]`
    centre: Tensor  # `[..., dim]`

    def expand(self, points: Tensor) -> Expansion:
        """`points` is `[..., points, dim]`."""
        logits, counts = points @ self.rows.mT, self.counts.unsqueeze(-2)
        offset = points - self.centre.unsqueeze(-2)
        pull, clicked = offset @ self.precision, self.clicks.unsqueeze(-2) @ self.rows
        value = (softplus(logits) @ counts.mT).squeeze(-1)
        value += (pull * offset / 2 - clicked * points).sum(-1)
        rates = logits.sigmoid_()
        weighted = self.rows * counts.mT
        gradient = rates @ weighted - clicked + pull
        slopes = torch.addcmul(rates, rates, rates, value=-1)
        hessian = torch.stack([(slopes * x[..., None, :]) @ weighted for x in self.rows.unbind(-1)])
        hessian = hessian.movedim(0, -1) + self.precision.unsqueeze(-3)
        return Expansion(points, value, gradient, hessian)

    def minimise(self, start: Tensor, radius: float | None = None) -> Expansion:
        """Damped Newton steps from `start`, `[..., dim]`, within the ball if one is given."""
        best = self.expand(start.unsqueeze(-2))
        size = torch.ones_like(best.value)
        for _ in range(MOST_STEPS):
            target = best.newton_point()
            if radius is not None:
                target = nearest_in_ball(target, best.hessian, radius)
            step = (target - best.point) * size.unsqueeze(-1)
            if (best.gradient * step).sum(-1).min() > -LOSS_TOLERANCE:
                break
            trial = self.expand(best.point + step)
            better = trial.value <= best.value
            best, size = trial.where(better, best), _next_size(size, better)
        return best

    def farthest(
        self, directions: Tensor, level: Tensor, start: Tensor, radius: float | None = None
    ) -> Tensor:
        """For each direction a, the θ of largest a·θ whose loss is at most `level`, `[..., 1]`.

        `directions` and `start` are `[..., arms, dim]`. Each step solves the same problem for
        the loss's expansion, and is halved if it leaves the level set.
        """
        best = self.expand(start)
        size = torch.ones_like(best.value)
        for _ in range(MOST_STEPS):
            centre = best.newton_point()
            room = 2 * (level - best.value) + (best.gradient * (best.point - centre)).sum(-1)
            target = farthest_point(directions, centre, best.hessian, room, radius)
            gain = (directions * (target - best.point)).sum(-1).abs()
            if ((gain < LOGIT_TOLERANCE) & (best.value <= level + SLACK)).all():
                break
            trial = self.expand(best.point.lerp(target, size.unsqueeze(-1)))
            allowed = trial.value <= best.value.clamp_min(level + SLACK)
            best, size = trial.where(allowed, best), _next_size(size, allowed)
        return best.point


class LogisticMLE(Stateful):
    """The regularised maximum-likelihood estimate of each run, warm-started, in float64."""

    counters = ("samples",)
    precise = ("rows", "clicks", "theta")
    rows: Tensor  # `[runs, capacity, dim]`
    clicks: Tensor
    theta: Tensor  # `[runs, dim]`

    def __init__(self, runs: int, dim: int) -> None:
        super().__init__()
        self.samples = 0
        self.register_buffer("theta", torch.zeros(runs, dim, dtype=torch.float64, device="cpu"))
        self.register_buffer("rows", self.theta.new_zeros(runs, 64, dim))
        self.register_buffer("clicks", self.theta.new_zeros(runs, 64))

    def append(self, x: Tensor, reward: Tensor) -> None:
        """`x` is `[runs, dim]`, and `reward` is `[runs]`."""
        if self.samples == self.clicks.shape[1]:
            self.rows = pad(self.rows, (0, 0, 0, self.samples))
            self.clicks = pad(self.clicks, (0, self.samples))
        self.rows[:, self.samples], self.clicks[:, self.samples] = x, reward
        self.samples += 1

    def loss(self, penalty: float) -> LogisticLoss:
        """The log loss plus penalty·‖θ‖²/2."""
        rows, clicks = self.rows[:, : self.samples], self.clicks[:, : self.samples]
        precision = torch.diag_embed(torch.full_like(self.theta, penalty))
        zeros = torch.zeros_like(self.theta)
        return LogisticLoss(rows, clicks, torch.ones_like(clicks), precision, zeros)

    def fit(self, penalty: float, radius: float | None = None) -> Expansion:
        """Update `theta`, and return the loss there; its axis of points has size 1."""
        fit = self.loss(penalty).minimise(self.theta, radius)
        self.theta = fit.point[:, 0]
        return fit


def _next_size(size: Tensor, accepted: Tensor) -> Tensor:
    return torch.where(accepted, (2 * size).clamp_max(1), size / 2)


def nearest_in_ball(point: Tensor, metric: Tensor, radius: float) -> Tensor:
    """argmin of ‖θ − point‖_metric over the ball: `[..., dim]`, `[..., dim, dim]`."""
    values, vectors = torch.linalg.eigh(metric)
    pull = values * _rotated(point, vectors)
    multiplier = torch.zeros_like(point[..., :1])
    for _ in range(BALL_STEPS):  # 1/‖θ‖ is concave in the multiplier, so these never overshoot
        squares = (pull / (values + multiplier)).square()
        length = squares.sum(-1, keepdim=True)
        rate = (squares / (values + multiplier)).sum(-1, keepdim=True).clamp_min(1e-30)
        multiplier = multiplier + (length.sqrt() / radius - 1).clamp_min(0) * length / rate
    nearest = _rotated(pull / (values + multiplier), vectors.mT)
    return nearest.where(multiplier > 0, point)


def farthest_point(
    direction: Tensor, centre: Tensor, metric: Tensor, room: Tensor, radius: float | None
) -> Tensor:
    """argmax of direction·θ over ‖θ − centre‖²_metric ≤ room, and over the ball if one is given.

    `room` is `[...]`, `metric` is `[..., dim, dim]`, and the others are `[..., dim]`.
    """
    values, vectors = torch.linalg.eigh(metric)
    direction, centre = _rotated(direction, vectors), _rotated(centre, vectors)

    def farthest(multiplier: Tensor) -> Tensor:
        """Over the ellipsoid that is the first constraint plus `multiplier` times the second."""
        keeps = values / (values + multiplier)
        spare = (radius or 0) ** 2 - (keeps * centre.square()).sum(-1, keepdim=True)
        way = direction / (values + multiplier)
        length = (way * direction).sum(-1, keepdim=True).clamp_min(1e-30)
        reach = ((room.unsqueeze(-1) + multiplier * spare).clamp_min(0) / length).sqrt()
        return keeps * centre + reach * way

    if radius is None:
        return _rotated(farthest(torch.zeros_like(values)), vectors.mT)
    low, high = (torch.full_like(centre[..., :1], end) for end in LOG_MULTIPLIERS)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        outside = farthest(middle.exp()).norm(dim=-1, keepdim=True) > radius
        low, high = middle.where(outside, low), high.where(outside, middle)
    return _rotated(farthest(high.exp()), vectors.mT)


def _rotated(vector: Tensor, basis: Tensor) -> Tensor:
    return (vector.unsqueeze(-2) @ basis).squeeze(-2)
