"""ECOLog as an agent's estimator."""

from typing import Any

from torchbandits.estimators import ECOLog
from torchbandits.problem import Problem

LOGIT_SPREAD = 3.0  # the prior's standard deviation of a logit, for features of unit length


def ecolog(problem: Problem, norm_bound: float | None = None, **options: Any) -> ECOLog:
    """One ECOLog for each run and map. `options` are `ECOLog`'s."""
    require_clicks(problem)
    width = problem.layout.width
    if norm_bound is None:
        norm_bound = problem.norm_bound or LOGIT_SPREAD * width**0.5
    return ECOLog(
        width,
        norm_bound,
        batch_shape=(problem.runs, problem.layout.models),
        arms=problem.arms if problem.per_arm else None,
        prior_mean=problem.prior_mean,
        dtype=problem.dtype,
        device="cpu",
        **options,
    )


def require_clicks(problem: Problem) -> None:
    if problem.reward != "binary":
        raise ValueError(
            "logistic policies need rewards of 0 or 1, and these are real numbers: use "
            '`policy="ucb"` or `policy="thompson"` with a ridge estimator, or `Logistic`'
        )
