"""The estimator and exploration rule that each kind of problem gets unless it is given others."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchbandits.editions import FIRST_EDITION
from torchbandits.estimators import OnlineEstimator, Ridge
from torchbandits.estimators.calibrated import CalibratedRidge
from torchbandits.policies.ecolog import ecolog
from torchbandits.policies.exploration import (
    UCB,
    CalibratedThompson,
    CalibratedUCB,
    Exploration,
    Thompson,
)
from torchbandits.policies.regimes import DATA, regime_for, regime_of
from torchbandits.problem import Problem

EstimatorFactory = Callable[[Problem], OnlineEstimator]  # of batch shape (runs, models)

USUAL_NOISE = 0.25  # the deviation at which a regime's constants hold as they stand


def ridge(
    problem: Problem,
    prior_variance: float | None = None,
    noise: float | None = None,
    discount: float = 1.0,
) -> Ridge:
    """A ridge estimator for each run and map. None takes the default for the kind of problem."""
    if prior_variance is None:
        prior_variance = _prior_variance(problem)
    noise = (problem.noise or 1.0) if noise is None else noise
    return Ridge(problem.layout.width, prior_variance, noise, **_options(problem, discount))


def _options(problem: Problem, discount: float) -> dict[str, Any]:
    return {
        "batch_shape": (problem.runs, problem.layout.models),
        "arms": problem.arms if problem.per_arm else None,
        "prior_mean": problem.prior_mean,
        "discount": discount,
        "dtype": problem.dtype,
        "device": "cpu",
    }


def _prior_variance(problem: Problem) -> float:
    return regime_of(problem).prior_variance or (
        (problem.norm_bound or 1.0) ** 2 / problem.layout.width
    )


def default_estimator(problem: Problem, discount: float = 1.0) -> OnlineEstimator:
    """ECOLog for logistic problems, and ridge for the rest."""
    if regime_of(problem).logistic:
        return ecolog(problem, discount=discount, radius="none")
    return ridge(problem, discount=discount)


def agent_parts(
    problem: Problem, make: EstimatorFactory | None, exploration: Exploration | None
) -> tuple[OnlineEstimator, Exploration]:
    """On data an agent calibrates itself, unless its estimator or its constant has been set."""
    estimator = (make or default_estimator)(problem)
    rule = with_defaults(exploration, problem, estimator)
    on_data = regime_for(problem.reward, problem.noise, problem.norm_bound) is DATA
    unset = getattr(make, "func", make) in (None, default_estimator) and rule is not exploration
    if not (on_data and unset) or problem.edition == FIRST_EDITION:
        return estimator, rule
    regime, options = regime_of(problem), _options(problem, estimator.discount)
    estimator = CalibratedRidge(estimator.dim, _prior_variance(problem), **options)
    if isinstance(rule, Thompson):
        return estimator, CalibratedThompson(regime.thompson_scale / USUAL_NOISE, rule.draws)
    return estimator, CalibratedUCB(scale=regime.bonus / USUAL_NOISE)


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
