"""The estimator and exploration rule that each kind of problem gets unless it is given others."""

from collections.abc import Callable
from dataclasses import replace

from torchbandits.estimators import OnlineEstimator, Ridge
from torchbandits.policies.ecolog import ecolog
from torchbandits.policies.exploration import UCB, Exploration, Thompson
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
    if problem.noise is not None:
        return (problem.norm_bound or 1.0) ** 2 / problem.layout.width  # so that E‖θ‖² = S²
    return 10.0 if problem.prior_mean is None else 1.0


def is_logistic(problem: Problem) -> bool:
    """Whether the rewards are clicks whose logit is linear, with a known bound."""
    return problem.reward == "binary" and problem.norm_bound is not None


def default_estimator(problem: Problem, discount: float = 1.0) -> OnlineEstimator:
    """ECOLog for logistic problems, and ridge for the rest."""
    if is_logistic(problem):
        return ecolog(problem, discount=discount, radius="none")
    return ridge(problem, discount=discount)


def default_bonus(problem: Problem, estimator: OnlineEstimator) -> float | None:
    """β of the UCB rule. None is the estimator's own radius."""
    if not isinstance(estimator, Ridge):
        return None
    if problem.noise is not None:
        return 2.0
    if problem.prior_mean is not None:
        return 0.1
    return 0.5 if problem.exclusive else 0.3  # there, each success lowers all arms' variances


def with_defaults(
    exploration: Exploration | None, problem: Problem, estimator: OnlineEstimator
) -> Exploration:
    if exploration is None or exploration == UCB():
        return UCB(default_bonus(problem, estimator))
    if isinstance(exploration, Thompson) and exploration.scale is None:
        guessed_noise = isinstance(estimator, Ridge) and problem.noise is None
        return replace(exploration, scale=0.1 if guessed_noise else 1.0)
    return exploration
