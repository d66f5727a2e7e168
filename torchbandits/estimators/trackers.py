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
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbandits.reindexing import Reindex, grid
from torchbandits.state import Stateful, Tensors

COUNT = 16  # trackers on a map, which the kernels compute on as one vector
MODERATION = math.pi / 8  # E σ(z) is close to σ(m/√(1 + πv/8))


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
    imagined_arms: float = 1.0  # that bear out a slope's first prior


class TrackerArrays(NamedTuple):
    """A `Trackers` as the kernels see it."""

    columns: Any
    settings: Any
    intercepts: Any
    intercept_variances: Any
    slopes: Any
    unknown: Any
    centres: Any
    priors: Any
    shared: Any
    shared_variances: Any
    youth: Any
    youth_variances: Any
    logistic: bool
    per_arm: bool
    imagined_arms: float
    first: int


OF_ARMS = ("intercepts", "intercept_variances", "slopes", "unknown", "centres")
OF_MAPS = ("priors", "shared", "shared_variances", "youth", "youth_variances")


class Trackers(Stateful):
    """A group is one arm, or all of them. Variances are `unit` times those of `tracking`.

    Unless the trackers are `logistic`, variances are in units of the noise's.
    """

    precise = ("settings",)
    columns: Tensor  # where each map's features lie, `[models, width]`
    settings: Tensor  # the prior variances of b and θ, and their rates, `[4, 16]`
    intercepts: Tensor  # b, `[runs, models, groups, 16]`
    intercept_variances: Tensor  # given θ
    slopes: Tensor  # θ, `[runs, models, groups, width, 16]`
    unknown: Tensor  # the variance of θ, as a share of its prior's
    centres: Tensor
    priors: Tensor  # of θ, `[runs, models, width, 16]`
    shared: Tensor  # w, `[runs, models, width, 16]`
    shared_variances: Tensor
    youth: Tensor  # u, `[runs, models, 16]`
    youth_variances: Tensor

    def __init__(
        self,
        tracking: Tracking,
        columns: Tensor,
        runs: int,
        arms: int | None,
        logistic: bool,
        unit: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.tracking, self.logistic, self.per_arm = tracking, logistic, bool(arms)
        rows = torch.tensor(tracking.rows, dtype=torch.float64, device="cpu").T
        intercept, slope, shared = unit * rows[:3]
        if not arms:  # one θ serves all arms, so w would be the same thing again
            slope, shared = slope + shared, 0 * shared
        self.register_buffer("columns", columns.contiguous(), persistent=False)
        settings = torch.stack([intercept, slope, *rows[3:5]])
        self.register_buffer("settings", settings, persistent=False)
        self.first_values: dict[str, Any] = {
            "intercept_variances": intercept,
            "unknown": 1,
            "priors": slope,
            "shared_variances": shared,
            "youth_variances": unit * tracking.youth,
        }
        (models, width), groups = columns.shape, arms or 1
        shapes = 2 * [(groups,)] + 3 * [(groups, width)] + 3 * [(width,)] + 2 * [()]
        for name, shape in zip(OF_ARMS + OF_MAPS, shapes, strict=True):
            size = runs, models, *shape, COUNT
            self.register_buffer(name, torch.empty(size, dtype=dtype, device="cpu"))
        self.reset()

    def arrays(self, first: int) -> TrackerArrays:
        """`first` is the place of the first of these agents among a policy's."""
        facts = self.logistic, self.per_arm, float(self.tracking.imagined_arms), first
        return TrackerArrays._make((*map(self.array, TrackerArrays._fields[:12]), *facts))

    def reset(self) -> None:
        for name in OF_ARMS + OF_MAPS:
            getattr(self, name).copy_(torch.as_tensor(self.first_values.get(name, 0), device="cpu"))

    def predict(self, columns: Tensor, idle: Tensor, youth: Tensor) -> tuple[Tensor, ...]:
        """z without the level, the variance of the arm's own part, and that of w·x.

        `columns` is `[runs or 1, arms or 1, columns]`. `idle` counts the rewards since each arm's
        last, and like `youth` it is `[runs, arms or 1]`. Results are `[runs, models, arms, 16]`.
        """
        x = columns[:, :, self.columns].transpose(1, 2)
        squares, youth = x.square(), youth[:, None, :, None]
        kept, kept_slopes = self._kept(idle[:, None, :, None, None] * self.per_arm).unbind(-2)
        variances = self.unknown * self.priors.unsqueeze(2)
        links, prior = variances * self.centres, squares @ self.priors
        at_zero = self.intercept_variances + (links * self.centres).sum(-2)
        means = x @ self.shared + kept * self.intercepts + kept_slopes * _along(x, self.slopes)
        own = (
            self.settings[0].lerp(at_zero.double(), kept.square())
            + prior.double().lerp(_along(squares, variances).double(), kept_slopes.square())
            - 2 * kept * kept_slopes * _along(x, links)
            + youth.square() * self.youth_variances.unsqueeze(2)
        )
        means = means + youth * self.youth.unsqueeze(2)
        return means, own.clamp_min(0), squares @ self.shared_variances

    def learn(
        self,
        played: Tensor,
        arm: Tensor,
        target: Tensor,
        level: Tensor,
        idle: Tensor,
        youth: Tensor,
    ) -> tuple[Tensor, ...]:
        """Returns `surprise`'s results, `[runs, models, 16]`.

        `played` is `[runs, columns]`, `level` is its mean and variance, `[2, runs, models, 16]`,
        and the others are `[runs]`.
        """
        at = torch.arange(len(arm), device=arm.device), slice(None), arm * self.per_arm
        x, youth = played[:, self.columns, None], youth[:, None, None]
        both = self._kept(idle[:, None, None, None] * self.per_arm + 1)
        kept, kept_slopes = both[:, :, 0], both[:, :, 1:].to(x)
        # The drift since the arm's last reward.
        before, centres = self.unknown[at], self.centres[at]
        unknown = before + (1 - both[:, :, 1:].square()).to(x) * (1 - before)
        staying = kept_slopes * before / unknown
        loosened = (self.priors * before * centres.square() * (1 - kept_slopes * staying)).sum(2)
        variance = self.settings[0].lerp(
            (self.intercept_variances[at] + loosened).double(), kept**2
        )
        intercepts, slopes = kept * self.intercepts[at], kept_slopes * self.slopes[at]
        centres = centres * staying * kept.to(x).unsqueeze(2)
        # The step.
        gaps = x - centres
        gains, shared_gains = self.priors * unknown * gaps, self.shared_variances * x
        youth_gain, sloped = self.youth_variances * youth, (gains * gaps).sum(2)
        z = level[0] + intercepts + youth * self.youth + ((slopes + self.shared) * x).sum(2)
        spread = level[1] + variance + sloped + youth * youth_gain + (shared_gains * x).sum(2)
        found = _, _, step, curvature = surprise(z, spread, target[:, None, None], self.logistic)
        g, h = step.to(x).unsqueeze(2), curvature.to(x).unsqueeze(2)
        moved = variance * curvature / (1 - curvature * sloped)
        self.intercepts[at] = (intercepts + (variance - (centres * gains).sum(2)) * step).to(x)
        self.intercept_variances[at] = (variance * (1 - moved)).to(x)
        self.slopes[at] = slopes.addcmul(gains, g)
        self.unknown[at] = unknown * (1 - gains * gaps * h)
        self.centres[at] = centres.addcmul(moved.to(x).unsqueeze(2), gaps)
        self.shared.addcmul_(shared_gains, g)
        self.shared_variances.addcmul_(shared_gains.square(), h, value=-1)
        self.youth.add_(youth_gain * step)
        self.youth_variances.sub_(youth_gain.square() * curvature)
        return found

    def fit_priors(self, noise: Tensor) -> None:
        """Give each slope the prior that the arms' estimates bear out, and move those to suit it.

        `noise` is the unit of the variances, `[runs, models, 16]`.
        """
        imagined, known = self.tracking.imagined_arms, 1 - self.unknown
        squares = self.slopes.double().square().sum(2) / noise.unsqueeze(2)
        priors = (imagined * self.settings[1] + squares) / (imagined + known.sum(2))
        ratios = (priors.to(known) / self.priors).unsqueeze(2)
        scales = self.unknown + known * ratios
        moves = self.slopes * (ratios / scales - 1)
        self.intercepts.sub_((self.centres * moves).sum(3))
        self.slopes.add_(moves)
        self.unknown.div_(scales)
        self.priors.copy_(priors)

    def take_over(self, other: "Trackers", maps: Reindex, arms: Reindex) -> None:
        """Copy what `other` has learned of the maps and arms that both have."""
        if other.columns.shape[1] > self.columns.shape[1]:
            return
        groups = arms if self.per_arm else Reindex.unchanged(1)
        for names, axes in (OF_ARMS, (maps, groups)), (OF_MAPS, (maps,)):
            source, target = grid([a.source for a in axes]), grid([a.target for a in axes])
            for name in names:
                old, new = getattr(other, name), getattr(self, name)
                corner = tuple(map(slice, old.shape[1 + len(axes) :]))
                new[(slice(None), *target, *corner)] = old[(slice(None), *source)]

    def stored_map(self, model: int) -> Tensors:
        """One map's state, for the groups that were `taught`."""
        first = self.settings[0].to(self.intercepts)
        taught = (self.intercept_variances[:, model] != first).any(-1).any(0)
        found = {name: getattr(self, name)[:, model, taught] for name in OF_ARMS}
        return (
            found | {name: getattr(self, name)[:, model] for name in OF_MAPS} | {"taught": taught}
        )

    def restore_map(self, model: int, tensors: Tensors) -> None:
        taught = tensors["taught"].to(self.columns.device)
        for name in OF_ARMS:
            getattr(self, name)[:, model, taught] = tensors[name].to(self.slopes)
        for name in OF_MAPS:
            getattr(self, name)[:, model] = tensors[name]

    def _kept(self, rewards: Tensor) -> Tensor:
        """The shares of b and θ that have not drifted away, `[..., 2, 16]`."""
        return (-self.settings[2:] * rewards).exp()


def _along(x: Tensor, weights: Tensor) -> Tensor:
    """One group may serve all arms, and one x all groups."""
    return torch.einsum("rmaf,rmafl->rmal", x, weights)


def chance(z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The chance of a click whose logit has this mean and variance, and z's shrinkage."""
    shrink = (1 + MODERATION * variance).rsqrt()
    return (shrink * z).sigmoid(), shrink


def surprise(z: Tensor, variance: Tensor, target: Tensor, logistic: bool) -> tuple[Tensor, ...]:
    """The forecast, its variance over the noise's, and two derivatives of its log likelihood in z.

    Those are the first, and minus the second. A mean moves by its covariance with z times the
    first, and its variance falls by the square of that covariance times the second.
    """
    if not logistic:
        curvature = 1 / (1 + variance)
        return z, 1 + variance, (target - z) * curvature, curvature
    mean, shrink = chance(z, variance)
    return mean, torch.ones_like(z), shrink * (target - mean), shrink.square() * mean * (1 - mean)
