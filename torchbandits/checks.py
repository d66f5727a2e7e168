"""Checks of users' values, each raising a `ValueError` that names the value."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from torch import Tensor


def require_positive(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}")


def require_between(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Both ends are allowed, but for infinity."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a number {span}, not {value!r}")


def require_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (whole and isinstance(value, Integral) and least <= int(value) <= most):
        span = f"of at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_finite(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")


def require_affordable(budget: float, cheapest: float) -> None:
    if budget < cheapest:
        raise ValueError(
            f"the budget of {budget:g} a decision is below the cheapest arm's cost of {cheapest:g}"
        )
