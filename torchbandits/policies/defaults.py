"""The table of defaults, and the estimator and exploration rule that each kind of problem gets."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torchbandits.estimators import OnlineEstimator, Ridge
from torchbandits.estimators.ridge import CalibratedRidge, Calibration
from torchbandits.policies.base import saved_defaults
from torchbandits.policies.ecolog import ecolog
from torchbandits.policies.exploration import UCB, Exploration, Thompson
from torchbandits.problem import Problem

EstimatorFactory = Callable[[Problem], OnlineEstimator]  # of batch shape (runs, models)


@dataclass(frozen=True)
class RidgeDefaults:
    prior_variance: float | None  # None is S²/width, so that E‖θ‖² = S²
    bonus: float  # β of the UCB rule
    thompson_scale: float


@dataclass(frozen=True)
class AgentDefaults:
    """What is known of the rewards and of the arms selects one of the four rows for ridge."""

    plain: RidgeDefaults = RidgeDefaults(10.0, 0.3, 0.1)
    described_arms: RidgeDefaults = RidgeDefaults(1.0, 0.1, 0.1)  # they start near their answers
    exclusive: RidgeDefaults = RidgeDefaults(10.0, 0.5, 0.1)  # a success lowers all variances
    known_noise: RidgeDefaults = RidgeDefaults(None, 2.0, 1.0)
    calibration: Calibration | None = field(default_factory=Calibration)  # None turns it off
    thompson_scale: float = 1.0  # of other estimators, whose spreads need no correction
    thompson_draws: int = 128  # for each decision of a `Bandit`; with one, every propensity is 1

    def for_ridge(self, problem: Problem) -> RidgeDefaults:
        if problem.noise is not None:
            return self.known_noise
        if problem.prior_mean is not None:
            return self.described_arms
        return self.exclusive if problem.exclusive else self.plain


def agent_defaults(problem: Problem) -> AgentDefaults:
    return problem.recipe.resolve("agents", AgentDefaults())


def is_logistic(problem: Problem) -> bool:
    """Clicks with a bound on θ*: agents are ECOLog, and the lasso has the log loss."""
    return problem.reward == "binary" and problem.noise is None and problem.norm_bound is not None


def is_data(problem: Problem) -> bool:
    """Neither the noise nor a bound on θ* is known."""
    return problem.noise is None and problem.norm_bound is None


@saved_defaults
def ridge(
    problem: Problem,
    prior_variance: float | None = None,
    noise: float | None = None,
    discount: float = 1.0,
) -> Ridge:
    """A ridge estimator for each run and map. None takes the default for the kind of problem."""
    width = problem.layout.width
    if prior_variance is None:
        default = agent_defaults(problem).for_ridge(problem).prior_variance
        prior_variance = default or (problem.norm_bound or 1.0) ** 2 / width
    noise = (problem.noise or 1.0) if noise is None else noise
    return Ridge(width, prior_variance, noise, **_options(problem, discount))


@saved_defaults
def default_estimator(problem: Problem, discount: float = 1.0) -> OnlineEstimator:
    """ECOLog for logistic problems, and ridge for the rest."""
    if is_logistic(problem):
        return ecolog(problem, discount=discount, radius="none")
    return ridge(problem, discount=discount)


def agent_parts(
    problem: Problem, make: EstimatorFactory | None, rule: Exploration | None
) -> tuple[OnlineEstimator, Exploration]:
    """An agent's estimator, and its rule with any constant filled in that was left as None.

    On data the agent calibrates itself, unless its estimator or that constant has been set.
    """
    estimator, defaults = (make or default_estimator)(problem), agent_defaults(problem)
    row = defaults.for_ridge(problem) if isinstance(estimator, Ridge) else None
    unset = getattr(make, "func", make) in (None, default_estimator) and is_data(problem)
    calibration = defaults.calibration if unset else None
    if rule is None or rule == UCB():
        rule = UCB(None if row is None or calibration else row.bonus)
    elif isinstance(rule, Thompson) and rule.scale is None:
        rule = replace(rule, scale=(row or defaults).thompson_scale)
    else:
        return estimator, rule
    if row and calibration:
        prior, options = estimator.belief.prior_variance, _options(problem, estimator.discount)
        estimator = CalibratedRidge(estimator.dim, prior, row.bonus, calibration, **options)
    return estimator, rule


def _options(problem: Problem, discount: float) -> dict[str, Any]:
    return {
        "batch_shape": (problem.runs, problem.layout.models),
        "arms": problem.arms if problem.per_arm else None,
        "prior_mean": problem.prior_mean,
        "discount": discount,
        "dtype": problem.dtype,
        "device": "cpu",
    }
