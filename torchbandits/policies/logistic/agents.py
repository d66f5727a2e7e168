"""The two named ECOLog policies. `options` are `ECOLog`'s."""

from functools import partial
from typing import Any

from torchbandits.policies.ecolog import ecolog
from torchbandits.policies.exploration import UCB, Thompson
from torchbandits.policies.single import SingleAgent
from torchbandits.problem import Problem


def ofu_ecolog(problem: Problem, map: str | None = None, **options: Any) -> SingleAgent:
    """Plays the arm whose logit is largest for some θ in the confidence set."""
    return SingleAgent(problem, partial(ecolog, **options), UCB(), map)


def ts_ecolog(
    problem: Problem, map: str | None = None, scale: float = 1.0, draws: int = 1, **options: Any
) -> SingleAgent:
    """Plays the best arm of a draw from N(θ, scale²·W⁻¹)."""
    estimator = partial(ecolog, **{"radius": "none", **options})
    return SingleAgent(problem, estimator, Thompson(scale, draws), map)
