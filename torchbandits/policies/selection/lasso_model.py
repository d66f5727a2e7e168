"""The group lasso as the selectors use it, and the schedules of its penalty and of their rates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from torchbandits.checks import require_between, require_positive
from torchbandits.estimators import ECOLog, OnlineEstimator, Ridge
from torchbandits.estimators.lasso import (
    OnlineGroupLasso,
    confidence_figures,
    fit_on_support,
    theorem_penalty,
)
from torchbandits.policies.base import Round
from torchbandits.policies.defaults import is_logistic
from torchbandits.problem import Offer, Problem
from torchbandits.reindexing import Change

CLICK_NOISE = 0.5  # a reward on [0, 1] is sub-Gaussian with this σ
TOLERANCE = 1e-4  # of the relative duality gap; a tighter one does not lower regret
LEAST_RATE = 1e-6  # of clicks or of misses, so that a logit is finite in float32


class Schedule(Protocol):
    def __call__(self, t: int, problem: Problem) -> float: ...


@dataclass(frozen=True)
class Decay:
    """scale·t^(−power). A policy fills in what is None with its default for the problem."""

    scale: float | None = None
    power: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None:
            require_between("a schedule's scale", self.scale, 0)
        if self.power is not None:
            require_between("a schedule's power", self.power, -1, 2)

    def __call__(self, t: int, problem: Problem) -> float:
        if self.scale is None or self.power is None:
            raise ValueError("a schedule on its own needs both scale and power")
        return self.scale * t**-self.power


@dataclass(frozen=True)
class TheoremPenalty:
    """`scale` times the least lasso penalty α_t at which the confidence sequence holds."""

    scale: float = 1.0
    delta: float = 0.1

    def __post_init__(self) -> None:
        require_positive("the penalty's scale", self.scale)
        require_between("delta", self.delta, 1e-12, 0.999)

    def __call__(self, t: int, problem: Problem) -> float:
        layout, noise = problem.layout, problem.noise or CLICK_NOISE
        return self.scale * theorem_penalty(t, noise, layout.models, layout.width, self.delta)


def filled(schedule: Schedule | None, default: Decay) -> Schedule:
    """`schedule`, with what it leaves open taken from `default`."""
    if schedule is None:
        return default
    if isinstance(schedule, Decay):
        return Decay(
            default.scale if schedule.scale is None else schedule.scale,
            default.power if schedule.power is None else schedule.power,
        )
    if not callable(schedule):
        raise ValueError(f"{schedule!r} is not a schedule; set the schedule's scale and power")
    return schedule


@dataclass(frozen=True)
class Penalties:
    """α_1 of the default schedule α_1/√t."""

    per_arm: float = 0.03
    share_of_theorem: float = 0.036  # in the shared form


class LassoModel(nn.Module):
    """θ̂_t, fitted to every reward so far on all maps side by side.

    In the per-arm form, a map's group weight is the root mean square length of its features, so
    that no map enters the support by its scale alone. In the shared form the weights are 1, as
    the paper's theorem assumes. With `support_ridge`, the lasso only selects the maps, and the
    predictions are those of a fit on them with that ridge penalty. With `memory`, a fit sees only
    so many of the last rewards.
    """

    refitted: Tensor | None  # the coefficients of that fit

    def __init__(
        self,
        problem: Problem,
        penalty: Schedule | None,
        support_ridge: float | None = None,
        memory: int | None = None,
    ) -> None:
        super().__init__()
        self.problem, self.support_ridge, self.memory = problem, support_ridge, memory
        self.penalty = filled(penalty, Decay(_penalty_scale(problem), 0.5))
        self.lasso = OnlineGroupLasso(
            problem.layout,
            problem.runs,
            arms=problem.arms if problem.per_arm else None,
            loss="logistic" if is_logistic(problem) else "squared",
            tol=TOLERANCE,
            dtype=problem.dtype,
            device="cpu",
        )
        refitted = None if support_ridge is None else torch.zeros_like(self.lasso.coef)
        self.register_buffer("refitted", refitted)

    def append(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.lasso.append(offer.played(arm), reward, arm)

    def refit(self) -> None:
        if self.memory is not None:
            self.lasso.keep_last(self.memory)
        weights = self.lasso.mean_squares().sqrt() if self.problem.per_arm else None
        self.lasso.refit(self.penalty(self.lasso.rounds, self.problem), weights)
        if self.support_ridge is not None:
            self.refitted = fit_on_support(self.lasso, self.support_ridge)

    def predict(self, offer: Offer) -> Tensor:
        """Each arm's expected reward, `[runs, arms]`."""
        return self.lasso.link(self.scores(offer))

    def scores(self, offer: Offer) -> Tensor:
        """`predict` before the link: logits under the logistic loss, and else rewards."""
        coef = self.lasso.coef if self.refitted is None else self.refitted
        return self.lasso.scores(offer.columns, coef)

    def scores_as(self, estimator: OnlineEstimator) -> bool:
        """Whether its scores are known to be in the units of `scores`."""
        return isinstance(estimator, ECOLog if self.lasso.loss == "logistic" else Ridge)

    def score_of(self, rewards: Tensor) -> Tensor:
        """The inverse of the link."""
        return rewards.logit(LEAST_RATE) if self.lasso.loss == "logistic" else rewards

    def rounds(self) -> Iterator[Round]:
        """The history. Each offer holds the columns of the arm that was played, and no others."""
        columns, rewards, arms = self.lasso.history
        index = self.problem.layout.index.to(columns.device)
        for step in range(self.lasso.rounds):
            arm = index.new_zeros(len(columns)) if arms is None else arms[:, step]
            yield Offer(columns[:, step, None], index), arm, rewards[:, step]

    def inherit(self, old: Self, change: Change) -> None:
        """For one run. A new map's past features are zeros, and a removed arm's rows go."""
        before, after = old.problem.layout, self.problem.layout
        width = min(before.width, after.width)
        source = before.index[change.maps.source, :width]
        source, target = source[source >= 0], after.index[change.maps.target, :width][source >= 0]
        places = dict(zip(change.arms.source, change.arms.target, strict=True))
        for offer, arm, reward in old.rounds():
            if (place := places.get(int(arm)) if self.problem.per_arm else 0) is not None:
                row = reward.new_zeros(1, after.columns)
                row[:, target] = offer.columns[:, 0, source]
                self.lasso.append(row, reward, arm.new_full((1,), place))
        if old.lasso.fitted and self.lasso.rounds:
            self.refit()

    def diagnostics(self) -> dict[str, Tensor]:
        figures = {"support": (self.lasso.norms > 0).sum(-1), "gap": self.lasso.gap}
        if self.problem.noise is not None and self.memory is None:
            figures |= confidence_figures(self.lasso, self.problem.noise)
        return {f"lasso/{name}": values for name, values in figures.items()}


def _penalty_scale(problem: Problem) -> float:
    """α_1. Where logits are large, clicks are nearly certain, and their loss is too flat to hold
    θ̂ against a penalty that was sized for fair coins."""
    penalties = problem.recipe.resolve("lasso", Penalties())
    if problem.per_arm:
        return penalties.per_arm
    scale = TheoremPenalty(penalties.share_of_theorem)(1, problem)
    if is_logistic(problem):
        return scale / max(problem.norm_bound or 1.0, 1.0)
    return scale
