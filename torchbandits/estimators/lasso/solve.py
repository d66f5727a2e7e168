"""From the public objective, (1/n)·Σ loss + α·Σ_j w_j‖θ_j‖, to the solvers and back."""

import warnings

import torch
from torch import Tensor

from torchbandits.checks import require_choice, require_count, require_positive
from torchbandits.estimators.lasso.design import Design
from torchbandits.estimators.lasso.logistic import loss_at_zero, solve_logistic
from torchbandits.estimators.lasso.task import Goal, Solution

LOSSES = ("squared", "logistic")
MAX_STEPS = 500


class ConvergenceWarning(UserWarning):
    """A solver stopped before its duality gap fell to `tol`."""


def check_options(loss: str, tol: float, max_steps: int) -> None:
    require_choice("loss", loss, LOSSES)
    require_positive("tol", tol)
    require_count("max_steps", max_steps)


def thresholds_for(
    penalty: float | Tensor, weights: Tensor | None, rows: int, like: Tensor
) -> Tensor:
    """n·α·w_j, checked, with the shape `[..., models]`, dtype and device of `like`."""
    if not isinstance(penalty, Tensor):
        require_positive("penalty", penalty)
        thresholds = torch.full_like(like, rows * penalty)
    else:
        penalty = _broadcast("penalty", penalty, like[..., 0])
        if not (penalty.isfinite() & (penalty > 0)).all():
            raise ValueError("every penalty must be a finite number above 0")
        thresholds = (rows * penalty).unsqueeze(-1).expand_as(like)
    if weights is None:
        return thresholds
    weights = _broadcast("weights", weights, like)
    if not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError("every one of the weights must be a finite number of at least 0")
    return thresholds * weights


def gap_unit(targets: Tensor, loss: str) -> Tensor:
    """Twice the summed loss of θ = 0, which gaps are relative to: `[batch, n]` -> `[batch]`."""
    if loss == "logistic":
        return targets.new_full(targets.shape[:1], loss_at_zero(targets.shape[1]))
    return torch.linalg.vecdot(targets, targets)


def solve(design: Design, targets: Tensor, goal: Goal, start: Solution, loss: str) -> Solution:
    if loss == "logistic":
        return solve_logistic(design, targets, goal, start)
    return design.least_squares(targets, goal, start)


def relative_gap(gap: Tensor, unit: Tensor, tol: float) -> Tensor:
    """`gap` / `unit`, with a warning if any problem is short of `tol`."""
    relative = gap / unit.clamp_min(torch.finfo(unit.dtype).tiny)
    if not float(relative.max()) <= tol:
        short = int((~(relative <= tol)).sum())
        warnings.warn(
            f"the group lasso stopped short of tol={tol:g} on {short} of {len(gap)} problems, "
            f"with a gap of up to {float(relative.max()):.1e}; raise max_steps, tol or the penalty",
            ConvergenceWarning,
            stacklevel=3,
        )
    return relative


def _broadcast(name: str, values: Tensor, like: Tensor) -> Tensor:
    values = torch.as_tensor(values, dtype=like.dtype, device=like.device).detach()
    try:
        return values.expand_as(like)
    except RuntimeError:
        shapes = f"{list(values.shape)}, which does not fit {list(like.shape)}"
        raise ValueError(f"{name} has shape {shapes}") from None
