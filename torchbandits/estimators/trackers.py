"""Linear models of a world that moves, sixteen to a map, at a cost linear in its width.

The score of arm a at features x is

    z = level + w·x + u·youth_a + b_a + θ_a·x,

and the mean reward is z, or for clicks the logistic function of z. All arms share w and u, and the
caller keeps the level. An arm's own b_a and θ_a drift back to their prior: after n rewards, with
k = exp(−rate·n), a mean m is k·m and a variance v is k²v + (1 − k²)·prior.

Beliefs are Gaussian, and each reward moves them by moment matching, as in Graepel et al. (2010).
The slopes are independent of one another. An arm is played where it does well, so its intercept
is far from independent of them: it is known best at the arm's `centres`, and that is kept.
Each slope's prior is learned from all arms, by the rule of MacKay (1992).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbandits.estimators.stacked import Stacked
from torchbandits.reindexing import Reindex, grid
from torchbandits.state import Tensors

COUNT = 16  # trackers on a map, which the kernels compute on as one vector
MODERATION = math.pi / 8  # E σ(z) is close to σ(m/√(1 + πv/8))
OF_ARMS = "arm_intercepts", "arm_slopes"  # the stacks that have an axis of groups

Learn = Callable[[Tensor, Tensor], None]  # takes the two derivatives of `surprise`


@dataclass(frozen=True)
class Tracking:
    """Each row is a tracker: the prior variances of b, θ and w in logits, for features of unit
    length; the rates at which b and θ drift; and its share of the prior weight."""

    rows: tuple[tuple[float, ...], ...] = (
        (0.17, 0.03, 0.5, 0, 0, 0.5),
        (0.04, 0.03, 0.05, 0, 0, 1),
        (0.17, 0.15, 0.05, 0, 0, 1),
        (0.17, 0.15, 0.5, 0, 0, 0.5),
        (0.17, 0.9, 0.05, 0, 0, 1),
        (0.7, 0.9, 0.5, 0, 0, 0.5),
        (2, 5, 0.05, 0, 0, 0.5),
        (10, 40, 0, 0, 0, 0.25),
        (0.17, 0.15, 0.5, 1.5e-4, 1.5e-4, 0.7),
        (0.17, 0.9, 0.05, 1.5e-4, 1.5e-4, 0.7),
        (2, 5, 0.05, 1.5e-4, 1.5e-4, 0.35),
        (0.7, 0.9, 0.05, 6e-4, 6e-4, 0.1),
        (10, 40, 0, 6e-4, 6e-4, 0.1),
        (3, 20, 0, 0.01, 1.5e-4, 0.1),
        (16, 100, 0, 0.01, 1.5e-4, 0.1),
        (80, 1000, 0, 0.01, 6e-4, 0.1),
    )
    youth: float = 1.0  # the prior variance of u
    imagined_arms: float = 0.4  # that bear out a slope's first prior


class Trackers(Stacked):
    """A group is one arm, or all of them. Variances are `unit` times those of `tracking`.

    Unless the trackers are logistic, variances are in units of the noise's.
    """

    columns: Tensor  # where each map's features lie, `[models, width]`
    runs: Tensor  # 0, 1, 2, …
    settings: Tensor  # the prior variances of b and θ, and their rates, `[4, 16]`
    intercepts: Tensor  # b, `[runs, models, groups, 16]`
    intercept_variances: Tensor  # given θ
    slopes: Tensor  # θ, `[runs, models, groups, width, 16]`
    unknown: Tensor  # the variance of θ, as a share of its prior's
    centres: Tensor
    priors: Tensor  # of θ, `[runs, models, width, 16]`
    shared: Tensor  # w
    shared_variances: Tensor
    youth: Tensor  # u, `[runs, models, 16]`
    youth_variances: Tensor

    def __init__(
        self,
        tracking: Tracking,
        columns: Tensor,
        runs: int,
        arms: int | None,
        unit: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.tracking, self.per_arm = tracking, bool(arms)
        rows = torch.tensor(tracking.rows, dtype=dtype, device="cpu").T
        intercept, slope, shared = unit * rows[:3]
        if not arms:  # one θ serves all arms, so w would be the same thing again
            slope, shared = slope + shared, 0 * shared
        settings = torch.stack([intercept, slope, *rows[3:5]])
        self.add_constants(
            columns=columns, settings=settings, runs=torch.arange(runs, device="cpu")
        )
        (models, self.width), groups = columns.shape, arms or 1

        def like(*shape: int) -> Tensor:
            return intercept.expand(runs, models, *shape, COUNT)

        self.add_stack("arm_intercepts", like(groups), intercepts=0, intercept_variances=intercept)
        self.add_stack("arm_slopes", like(groups, self.width), slopes=0, unknown=1, centres=0)
        self.add_stack("common", like(self.width), priors=slope, shared=0, shared_variances=shared)
        self.add_stack("newness", like(), youth=0, youth_variances=unit * tracking.youth)

    def predict(self, columns: Tensor, idle: Tensor, youth: Tensor) -> tuple[Tensor, ...]:
        """z without the level, the variance of the arm's own part, and that of any w·x.

        `columns` is `[runs or 1, arms or 1, columns]`. `idle` counts the rewards since each arm's
        last, and like `youth` it is `[runs, arms or 1]`. Results are `[runs, models, arms, 16]`.
        """
        youth, drift = youth[:, None, :, None], self._kept(idle[:, None, :, None], 0)
        (kept, kept_slopes), (kept_squared, slopes_squared) = drift, drift.square()
        means = (kept * self.intercepts).addcmul(youth, self.youth.unsqueeze(2))
        own = self.settings[0].lerp(self.intercept_variances, kept_squared)
        own = own.addcmul(youth.square(), self.youth_variances.unsqueeze(2))
        if not self.width:
            return means, own
        columns = columns.expand(len(self.runs), max(columns.shape[1], self.slopes.shape[2]), -1)
        x = columns[:, :, self.columns].transpose(1, 2).contiguous()
        squares, variances = x.square(), self.unknown * self.priors.unsqueeze(2)
        links = variances * self.centres
        means = (x @ self.shared + means).addcmul(kept_slopes, _along(x, self.slopes))
        own = own + (squares @ self.priors).lerp(_along(squares, variances), slopes_squared)
        own = own.addcmul(kept_squared, (links * self.centres).sum(-2))
        own = own.addcmul(kept * kept_slopes, _along(x, links), value=-2)
        return means, own.relu(), squares @ self.shared_variances

    def forecast(
        self, played: Tensor, arm: Tensor, idle: Tensor, youth: Tensor
    ) -> tuple[Tensor, Tensor, Learn]:
        """The played arm's z without the level, its variance, and the function that then learns.

        `played` is `[runs, columns]`, and the others are `[runs]`.
        Results and derivatives are `[runs, models·16]`.
        """
        # Tensors are `[runs, models, 1 or width, 16]`, and start with the drift while it was idle.
        at = slice(None), self.runs, arm if self.per_arm else 0
        youth, drift = youth[:, None, None, None], self._kept(idle[:, None, None, None], 1)
        (kept, kept_slopes), (lost, lost_slopes) = drift, 1 - drift.square()
        of_intercepts = self.arm_intercepts.transpose(2, 3)[at]
        intercepts, variance = of_intercepts.unsqueeze(3)
        intercepts.mul_(kept)
        variance.lerp_(self.settings[0], lost)
        youth_mean, youth_variance = self.newness.unsqueeze(3)
        youth_gain = youth_variance * youth
        z, spread = intercepts.addcmul(youth, youth_mean), youth * youth_gain
        if self.width:
            x, of_slopes = played[:, self.columns, None], self.arm_slopes.transpose(2, 3)[at]
            slopes, unknown, centres = of_slopes
            staying = centres.mul_(kept) * unknown
            staying /= unknown.addcmul_(lost_slopes, 1 - unknown)
            variance.addcmul_(lost_slopes, (self.priors * centres * staying).sum(2, keepdim=True))
            gaps = x - centres.copy_(staying * kept_slopes)
            gains, shared_gains = self.priors * unknown * gaps, self.shared_variances * x
            shrinkage = gains * gaps
            sloped = shrinkage.sum(2, keepdim=True)
            z += x.mT @ (slopes.mul_(kept_slopes) + self.shared)
            spread += sloped + x.mT @ shared_gains

        def learn(step: Tensor, curvature: Tensor) -> None:
            step, curvature = step.view_as(z), curvature.view_as(z)
            gain, moved = variance, variance * curvature
            if self.width:
                gain = variance - (centres * gains).sum(2, keepdim=True)
                moved /= 1 - curvature * sloped
                slopes.addcmul_(gains, step)
                unknown.addcmul_(unknown, shrinkage * curvature, value=-1)
                centres.addcmul_(moved, gaps)
                self.arm_slopes.transpose(2, 3)[at] = of_slopes
                self.shared.addcmul_(shared_gains, step)
                self.shared_variances.addcmul_(shared_gains.square(), curvature, value=-1)
            intercepts.addcmul_(gain, step)
            variance.addcmul_(variance, moved, value=-1)
            self.arm_intercepts.transpose(2, 3)[at] = of_intercepts
            youth_mean.addcmul_(youth_gain, step)
            youth_variance.addcmul_(youth_gain.square(), curvature, value=-1)

        return z.flatten(1), (spread + variance).flatten(1), learn

    def fit_priors(self, noise: Tensor) -> None:
        """Give each slope the prior that the arms' estimates bear out, and move those to suit it.

        `noise` is the unit of the variances, `[runs, models·16]`.
        """
        imagined, known = self.tracking.imagined_arms, 1 - self.unknown
        unit = noise.sqrt().to(known).clamp_min(torch.finfo(known.dtype).tiny)
        squares = (self.slopes / unit.view(len(unit), -1, 1, 1, COUNT)).square().sum(2)
        priors = squares.add(self.settings[1], alpha=imagined) / (imagined + known.sum(2))
        ratios = (priors / self.priors).unsqueeze(2)
        scales = self.unknown.addcmul(known, ratios)
        moves = self.slopes * (ratios / scales - 1)
        self.intercepts.sub_((self.centres * moves).sum(3))
        self.slopes.add_(moves)
        self.unknown.div_(scales)
        self.priors.copy_(priors)

    def take_over(self, other: "Trackers", maps: Reindex, arms: Reindex) -> None:
        """Copy what `other` has learned of the maps and arms that both have."""
        groups = arms if self.per_arm else Reindex.unchanged(1)
        for name, old in other.learned().items() if other.width <= self.width else ():
            axes = (maps, groups) if self.places[name][0] in OF_ARMS else (maps,)
            source: Any = grid([a.source for a in axes])
            target: Any = *grid([a.target for a in axes]), *map(slice, old.shape[1 + len(axes) :])
            getattr(self, name)[:, *target] = old[:, *source]

    def stored_map(self, model: int) -> Tensors:
        """One map's state, for the groups that were `taught`."""
        taught = (self.intercept_variances[:, model] != self.settings[0]).any(-1).any(0)
        found = {name: getattr(self, name)[at] for name, at in self._places(model, taught).items()}
        return found | {"taught": taught}

    def restore_map(self, model: int, tensors: Tensors) -> None:
        for name, at in self._places(model, tensors["taught"].to(self.runs.device)).items():
            getattr(self, name)[at] = tensors[name].to(self.slopes)

    def _places(self, model: int, taught: Tensor) -> dict[str, tuple]:
        return {
            name: (slice(None), model, taught if stack in OF_ARMS else ...)
            for name, (stack, _) in self.places.items()
        }

    def _kept(self, idle: Tensor, more: int) -> Tensor:
        """The shares of b and θ that have not drifted away after `more` rewards, `[2, ..., 16]`."""
        # A group of all arms is never idle.
        exponents = torch.add(-more, idle, alpha=-1 if self.per_arm else 0)
        return (exponents * self.settings[2:, None, None, None]).exp()


def _along(x: Tensor, weights: Tensor) -> Tensor:
    """Each arm's x times its group's weights, `[runs, models, arms, 16]`."""
    return (x.unflatten(2, (weights.shape[2], -1)) @ weights).flatten(2, 3)


def chance(z: Tensor, variance: Tensor, logistic: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean reward where z has this mean and variance, its slope in z, and z's shrinkage.

    `logistic` is 1 for each agent that is. The others have 0, and so the results z, 1 and 1.
    """
    shrink = torch.add(1, logistic * variance, alpha=MODERATION).rsqrt()
    click = (shrink * z).sigmoid()
    slope = shrink * click.addcmul(click, click, value=-1)
    return z.lerp(click, logistic), slope**logistic, shrink


def surprise(
    z: Tensor, variance: Tensor, target: Tensor, logistic: Tensor | None
) -> tuple[Tensor, ...]:
    """The forecast, its variance over the noise's, and two derivatives of its log likelihood in z.

    Those are the first, and minus the second. A mean moves by its covariance with z times the
    first, and its variance falls by the square of that covariance times the second.
    """
    spread = 1 + variance
    if logistic is None:
        return z, spread, (target - z) / spread, spread.reciprocal()
    (mean, slope, shrink), spread = chance(z, variance, logistic), spread ** (1 - logistic)
    gain = shrink / spread
    return mean, spread, gain * (target - mean), gain * slope
