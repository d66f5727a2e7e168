"""Checks of users' values, each raising a `ValueError` that names the value."""

import math
from collections.abc import Callable, Collection
from contextvars import ContextVar, Token
from numbers import Integral, Real

import torch
from numpy import ndarray
from torch import Tensor

Test = Callable[[ndarray], object]  # true if all the values are good

MOST_QUEUED = 1_024  # tensors for one check, which bounds the memory that they hold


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


def require_values(values: Tensor, test: Test, message: str) -> None:
    """Off the CPU this waits for the device, unless it is called within `DeferredChecks`."""
    if not values.is_cpu and (deferred := _deferred.get()) is not None:
        deferred.add(values, test, message)
        return
    plain = values if values.is_cpu and not values.requires_grad else values.detach().cpu()
    if not test(plain.numpy()):
        raise ValueError(message)


class DeferredChecks:
    """Within `with`, checks of tensors on a GPU are queued, so that no round waits for one.

    `finish` makes them. Until then the caller must keep every index in range.
    """

    def __init__(self) -> None:
        self.queued: dict[str, tuple[Test, list[Tensor]]] = {}
        self._tokens: list[Token] = []

    def __enter__(self) -> None:
        self._tokens.append(_deferred.set(self))

    def __exit__(self, *error: object) -> None:
        _deferred.reset(self._tokens.pop())

    def add(self, values: Tensor, test: Test, message: str) -> None:
        _, tensors = self.queued.setdefault(message, (test, []))
        tensors.append(values.detach().flatten())
        if len(tensors) >= MOST_QUEUED:
            self.finish()

    def finish(self) -> None:
        """Raise `ValueError` for the first kind of check that has failed since the last call."""
        queued, self.queued = self.queued, {}
        for message, (test, tensors) in queued.items():
            if not test(torch.cat(tensors).cpu().numpy()):
                raise ValueError(message)


_deferred: ContextVar[DeferredChecks | None] = ContextVar("deferred checks", default=None)
