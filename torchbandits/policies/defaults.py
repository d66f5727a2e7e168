"""The estimator and exploration rule that each kind of problem gets unless it is given others."""

from collections.abc import Callable
from dataclasses import replace

from torchbandits.estimators import OnlineEstimator, Ridge
from torchbandits.policies.ecolog import ecolog
from torchbandits.policies.exploration import UCB, Exploration, Thompson
from torchbandits.policies.regimes import regime_of
from torchbandits.problem import Problem

EstimatorFactory = Callable[[Problem], OnlineEstimator]  # of batch shape (runs, models)


def ridge(
    problem: Problem,
    prior_variance: float | None = None,
    noise: float | None = None,
    discount: float = 1.0,
) -> Ridge:
    """A ridge estimator for each run and map. None takes the default for the kind of problem."""
    if prior_variance is None:
        prior_variance = _prior_variance(problem)
    return Ridge(
        problem.layout.width,
        prior_variance,
        (problem.noise or 1.0) if noise is None else noise,
        batch_shape=(problem.runs, problem.layout.models),
        arms=problem.arms if problem.per_arm else None,
        prior_mean=problem.prior_mean,
        discount=discount,
        dtype=problem.dtype,
        device="cpu",
    )


def _prior_variance(problem: Problem) -> float:
    return regime_of(problem).prior_variance or (
        (problem.norm_bound or 1.0) ** 2 / problem.layout.width
    )


def default_estimator(problem: Problem, discount: float = 1.0) -> OnlineEstimator:
    """ECOLog for logistic problems, and ridge for the rest."""
    if regime_of(problem).logistic:
        return ecolog(problem, discount=discount, radius="none")
    return ridge(problem, discount=discount)


def with_defaults(
    exploration: Exploration | None, problem: Problem, estimator: OnlineEstimator
) -> Exploration:
    """Only ridge needs constants: other estimators have a radius and a scale of their own."""
    regime, is_ridge = regime_of(problem), isinstance(estimator, Ridge)
    if exploration is None or exploration == UCB():
        return UCB(regime.bonus if is_ridge else None)
    if isinstance(exploration, Thompson) and exploration.scale is None:
        return replace(exploration, scale=regime.thompson_scale if is_ridge else 1.0)
    return exploration
