"""ECOLog as an agent's estimator."""

from dataclasses import dataclass
from typing import Any

from torchbandits.estimators import ECOLog, OnlineEstimator
from torchbandits.estimators.ecolog import CalibratedECOLog, LogitCalibration
from torchbandits.policies.base import defaults_of, saved_defaults
from torchbandits.problem import Problem


@dataclass(frozen=True)
class AssumedBound:
    """For a `radius` that is asked for without a norm bound: S = `per_feature`·√width."""

    per_feature: float = 3.0


@saved_defaults
def ecolog(
    problem: Problem, norm_bound: float | None = None, radius: str | None = None, **options: Any
) -> OnlineEstimator:
    """One ECOLog for each run and map. `options` are `ECOLog`'s.

    With a norm bound, here or in the problem, it keeps the certified set. With neither a bound
    nor a `radius`, it calibrates its prior, its first logit and its exploration on the rewards.
    """
    require_clicks(problem)
    width, recipe = problem.layout.width, problem.recipe
    norm_bound = problem.norm_bound if norm_bound is None else norm_bound
    shape: dict[str, Any] = {
        "batch_shape": (problem.runs, problem.layout.models),
        "arms": problem.arms if problem.per_arm else None,
        "prior_mean": problem.prior_mean,
        "dtype": problem.dtype,
        "device": "cpu",
    }
    options = defaults_of(ECOLog, recipe) | options | shape
    if norm_bound is None and radius is None:
        of_sets = "radius", "delta", "memory"
        options = {name: value for name, value in options.items() if name not in of_sets}
        constants = recipe.resolve("ecolog/calibration", LogitCalibration())
        return CalibratedECOLog(width, constants, **options)
    if norm_bound is None:
        norm_bound = recipe.resolve("ecolog/bound", AssumedBound()).per_feature * width**0.5
    if radius is not None:
        options["radius"] = radius
    return ECOLog(width, norm_bound, **options)


def require_clicks(problem: Problem) -> None:
    if problem.reward != "binary":
        raise ValueError(
            "logistic policies need rewards of 0 or 1, and these are real numbers: use "
            '`policy="ucb"` or `policy="thompson"` with a ridge estimator, or `Logistic`'
        )
