"""Exploration rules: an estimator's belief to scores, whose best arm is played."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from torchbandits.checks import require_between, require_count
from torchbandits.estimators import OnlineEstimator
from torchbandits.estimators.gaussian import Where
from torchbandits.randomness import Randomness


class Exploration(Protocol):
    def __call__(
        self, estimator: OnlineEstimator, x: Tensor, where: Where, random: Randomness
    ) -> Tensor:
        """Fresh scores of the estimators at `where`: `[..., arms, dim]` -> `[..., draws, arms]`.

        An agent plays the best arm of each draw equally often.
        """


@dataclass(frozen=True)
class Greedy:
    """Plays the best predicted arm."""

    def __call__(
        self, estimator: OnlineEstimator, x: Tensor, where: Where, random: Randomness
    ) -> Tensor:
        return estimator.belief.predict(x, where).unsqueeze(-2)


@dataclass(frozen=True)
class UCB:
    """Plays the largest x·θ + β√(xᵀΣx). `bonus` is β; None leaves it to the estimator.

    This is LinUCB (Li et al., 2010), and OFUL (Abbasi-Yadkori et al., 2011) when β is a confidence
    radius.
    """

    bonus: float | None = None

    def __post_init__(self) -> None:
        if self.bonus is not None:
            require_between("bonus", self.bonus, 0)

    def __call__(
        self, estimator: OnlineEstimator, x: Tensor, where: Where, random: Randomness
    ) -> Tensor:
        mean, spread = estimator.belief.score(x, where)
        return self.upper_bounds(estimator, mean, spread, where).unsqueeze(-2)

    def upper_bounds(
        self, estimator: OnlineEstimator, mean: Tensor, spread: Tensor, where: Where
    ) -> Tensor:
        """Overwrite `mean`, `[..., arms]`, with the scores."""
        if self.bonus is None:
            return estimator.add_bonus(mean, spread, where)
        return mean.add_(spread, alpha=self.bonus)


@dataclass(frozen=True)
class Thompson:
    """Plays the best arm of θ′ ~ N(θ, scale²·Σ). Propensities are exact for the pool of `draws`.

    This is linear Thompson sampling (Agrawal and Goyal, 2013).
    With no `scale`, a policy fills in the default for its problem; on its own the rule takes 1.
    """

    scale: float | None = None
    draws: int = 1

    def __post_init__(self) -> None:
        if self.scale is not None:
            require_between("scale", self.scale, 0)
        require_count("draws", self.draws)

    def __call__(
        self, estimator: OnlineEstimator, x: Tensor, where: Where, random: Randomness
    ) -> Tensor:
        scale = 1.0 if self.scale is None else self.scale
        return estimator.sampled_scores(x, scale, self.draws, random, where)
