"""The group lasso as one call: from the public objective to the solver that suits its shape.

The logistic loss takes proximal Newton steps, each of which is a lasso with weighted rows.
"""

import math
import warnings
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import softplus

from torchbandits.checks import (
    require_choice,
    require_count,
    require_finite,
    require_positive,
    require_values,
)
from torchbandits.estimators.ecolog.logit import slope
from torchbandits.estimators.lasso.newton import FEW_COLUMNS, GramSystem, second_moments
from torchbandits.estimators.lasso.subspace import Pages, solve_in_subspace
from torchbandits.estimators.lasso.task import Goal, Groups, Solution
from torchbandits.estimators.lasso.working_set import WorkingSet, solve_on_working_set

WIDE_GROUP, MANY_ROWS = 64, 256  # past both, rows by rows and columns by columns are both large
LOSSES = ("squared", "logistic")
MAX_STEPS = 500
LEAST_CURVATURE = 1e-8
INNER_SHARE = 0.01  # of the present gap, that a step's own lasso may leave
HALVINGS = 20
LINEAR_FROM = 40  # softplus(z) is z in float64 beyond this
UNPENALISED_SPREAD = 1e9  # η_j‖X_j‖² of a group with weight 0: a ridge too faint to matter


class Design(NamedTuple):
    """With `arms`, row i meets only the coefficients of `arm[i]`, and β is `[batch, arms, …]`."""

    columns: Tensor  # `[batch, n, columns]`
    groups: Groups
    arms: int | None = None
    arm: Tensor | None = None  # `[batch, n]`

    def energies(self) -> Tensor:
        """‖X_j‖², `[batch, models]` in float64."""
        return self.groups.lengths(torch.linalg.vector_norm(self.columns, dim=1).double()).square()

    def fixed_eta(self, thresholds: Tensor) -> Tensor | None:
        """`Goal.fixed`. It waits for the device, so ask only where there are weights."""
        if thresholds.all():
            return None
        energies = self.energies()
        return (UNPENALISED_SPREAD / energies).where((thresholds == 0) & (energies > 0), 0)

    def predict(self, coef: Tensor) -> Tensor:
        """Xβ, `[batch, n]` in float64."""
        if self.arm is None:
            return (coef.unsqueeze(1) @ self.columns.double().mT).squeeze(1)
        scores = self.columns @ coef.mT.to(self.columns.dtype)
        return scores.gather(2, self.arm.unsqueeze(2)).squeeze(2).double()

    def lengths(self, residual: Tensor) -> Tensor:
        """‖X_jᵀr‖: `[batch, n]` -> `[batch, models]`."""
        if self.arm is None or self.arms is None:
            return self.groups.lengths((residual.unsqueeze(1) @ self.columns.double()).squeeze(1))
        by_arm = residual.new_zeros(len(residual), self.arms, residual.shape[1])
        by_arm.scatter_(1, self.arm.unsqueeze(1), residual.unsqueeze(1))
        dual = (by_arm.to(self.columns.dtype) @ self.columns).double()
        return self.groups.lengths(torch.linalg.vector_norm(dual, dim=1))

    def solve(self, targets: Tensor, loss: str, goal: Goal, start: Solution) -> Solution:
        if loss == "logistic":
            return _solve_logistic(self, targets, goal, start)
        return self.least_squares(targets, goal, start)

    def least_squares(
        self, targets: Tensor, goal: Goal, start: Solution, scale: Tensor | None = None
    ) -> Solution:
        """Solve for the squared loss. `scale`, `[batch, n]`, multiplies the rows of X."""
        _, rows, columns = self.columns.shape
        wide = self.groups.index.shape[1] >= WIDE_GROUP and rows >= MANY_ROWS
        if self.arms is not None or (wide and columns > FEW_COLUMNS):
            return self._in_subspaces(targets, goal, start, scale)
        if columns > FEW_COLUMNS:
            held = WorkingSet(self.columns, self.groups, scale)
            return solve_on_working_set(held, targets, goal, start)
        scaled = self.columns if scale is None else self.columns * scale.unsqueeze(2)
        system = GramSystem(second_moments(scaled, targets), self.groups)
        return system.solve(goal, start.norms)

    def _in_subspaces(
        self, targets: Tensor, goal: Goal, start: Solution, scale: Tensor | None
    ) -> Solution:
        # One of these problems fills the machine, and one at a time bounds the memory.
        arm = torch.zeros_like(targets, dtype=torch.long) if self.arm is None else self.arm
        scale = torch.ones_like(targets) if scale is None else scale
        arms, solutions = self.arms or 1, []
        for run, columns in enumerate(self.columns):
            one = slice(run, run + 1)
            pages = Pages(columns, targets[run], arm[run], arms, scale[run])
            begin = Solution(start.coef[one].view(1, arms, -1), start.norms[one], start.gap[one])
            solutions.append(solve_in_subspace(pages, self.groups, goal.select(one), begin))
            del pages
        coef, norms, gap, excess = map(torch.cat, zip(*solutions, strict=True))
        return Solution(coef.view_as(start.coef), norms, gap, excess)


class LassoFit(NamedTuple):
    """The coefficients that `group_lasso` found, and how near they are to the optimum."""

    coef: Tensor  # `[..., models, dim]`
    gap: Tensor  # the duality gap over the loss of θ = 0, `[...]`

    @property
    def norms(self) -> Tensor:
        """‖θ_j‖, `[..., models]`."""
        return torch.linalg.vector_norm(self.coef, dim=-1)


def group_lasso(
    features: Tensor,
    targets: Tensor,
    penalty: float | Tensor,
    *,
    weights: Tensor | None = None,
    start: LassoFit | Tensor | None = None,
    tol: float = 1e-6,
    loss: str = "squared",
    max_steps: int = MAX_STEPS,
) -> LassoFit:
    """Minimise (1/2n)‖y − Φθ‖² + α·Σ_j w_j‖θ_j‖, or the mean logistic loss with that penalty.

    `features` is `[..., n, models, dim]` and `targets` is `[..., n]`; leading axes are separate
    problems. `penalty` is α, a number or `[...]`. `weights` is `[models]` or `[..., models]`, and
    a weight of 0 leaves its group unpenalised. `start` is an earlier fit or its `coef`. The
    result has the dtype of `features`, and carries no gradient.
    """
    check_options(loss, tol, max_steps)
    _check_data(features, targets, loss)
    *batch, rows, models, dim = features.shape
    like = features.new_empty(*batch, models, dtype=torch.float64)
    thresholds = thresholds_for(penalty, weights, rows, like).reshape(-1, models)
    groups = Groups.in_order(models, dim, features.device)
    design = Design(features.detach().reshape(-1, rows, models * dim), groups)
    shape = *batch, models, dim
    coef = like.new_zeros(shape) if start is None else _checked_start(start, shape).to(like)
    with torch.inference_mode():
        coef, flat = coef.reshape(-1, models * dim), targets.detach().reshape(-1, rows).to(like)
        unit = gap_unit(flat, loss)
        fixed = None if weights is None else design.fixed_eta(thresholds)
        goal = Goal(thresholds, tol * unit, max_steps, fixed)
        end = design.solve(flat, loss, goal, Solution(coef, groups.lengths(coef), unit))
    if not end.gap.isfinite().all():  # checked only now, which saves a pass over the data
        require_finite("features", features)
    gap = relative_gap(end.gap, unit, tol).to(features.dtype).view(batch)
    return LassoFit(end.coef.to(features.dtype, copy=True).view(shape), gap)


def check_features(features: Tensor) -> None:
    """All but the values, which would take a pass over the data."""
    if not isinstance(features, Tensor):
        raise ValueError("features must be a tensor; convert with torch.as_tensor")
    if features.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"features must be float32 or float64, not {features.dtype}")
    if features.ndim < 3 or features.numel() == 0:
        shape = list(features.shape)
        raise ValueError(f"features must be [..., n, models, dim] and not empty, but is {shape}")


def _check_data(features: Tensor, targets: Tensor, loss: str) -> None:
    check_features(features)
    if not (isinstance(targets, Tensor) and targets.device == features.device):
        raise ValueError(f"targets must be a tensor on the device of features, {features.device}")
    if targets.shape != features.shape[:-2]:
        raise ValueError(f"targets has shape {[*targets.shape]}, not {[*features.shape[:-2]]}")
    require_finite("targets", targets)
    if loss == "logistic" and ((targets < 0) | (targets > 1)).any():
        raise ValueError('targets must lie from 0 to 1 with loss="logistic"')


def _checked_start(start: LassoFit | Tensor, shape: tuple[int, ...]) -> Tensor:
    coef = start.coef if isinstance(start, LassoFit) else start
    if not isinstance(coef, Tensor):
        raise ValueError("start must be an earlier fit, or a tensor")
    if coef.shape != shape:
        raise ValueError(f"start has shape {list(coef.shape)}, not {list(shape)}")
    require_finite("start", coef)
    return coef.detach()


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
        return targets.new_full(targets.shape[:1], 2 * targets.shape[1] * math.log(2))
    return torch.linalg.vecdot(targets, targets)


def relative_gap(gap: Tensor, unit: Tensor, tol: float) -> Tensor:
    """`gap` / `unit`, with a warning if any problem is short of `tol`. A round may defer that."""

    def is_finite(gaps: ndarray) -> bool:
        if tol < (largest := float(gaps.max())) < math.inf:
            warnings.warn(
                f"the group lasso stopped short of tol={tol:g} on {(gaps > tol).sum()} of "
                f"{len(gaps)} problems, with a gap of up to {largest:.1e}; raise max_steps, tol "
                "or the penalty",
                ConvergenceWarning,
                stacklevel=5,
            )
        return math.isfinite(largest)

    relative = gap / unit.clamp_min(torch.finfo(unit.dtype).tiny)
    require_values(relative, is_finite, "the group lasso met NaN, infinity or too large a number")
    return relative


def _broadcast(name: str, values: Tensor, like: Tensor) -> Tensor:
    values = torch.as_tensor(values, dtype=like.dtype, device=like.device).detach()
    try:
        return values.expand_as(like)
    except RuntimeError:
        shapes = f"{list(values.shape)}, which does not fit {list(like.shape)}"
        raise ValueError(f"{name} has shape {shapes}") from None


def _solve_logistic(design: Design, targets: Tensor, goal: Goal, start: Solution) -> Solution:
    """Minimise Σ_i ℓ(x_i·β) + Σ_j t_j‖θ_j‖, for `targets` from 0 to 1."""
    now, scores = start, design.predict(start.coef)
    if goal.fixed is None:
        gap = _gap(design, targets, goal, now.norms, scores, targets - scores.sigmoid())
    else:  # the gap says nothing of unpenalised groups before their first fit
        gap = gap_unit(targets, "logistic")
    for _ in range(goal.max_steps):
        unsolved = gap > goal.tolerance
        if not unsolved.any():
            break
        inner = goal._replace(tolerance=(INNER_SHARE * gap).maximum(goal.tolerance / 10))
        full, full_scores, residual = _newton_step(design, targets, inner, now, scores)
        moved = ((full_scores - scores).square() * slope(scores)).sum(1)
        step = _step_length(targets, goal, now.norms, scores, full.norms, full_scores) * unsolved
        coef = now.coef.lerp(full.coef, step.view(-1, *[1] * (full.coef.ndim - 1)))
        now = Solution(coef, now.norms.lerp(full.norms, step[:, None]), gap)
        scores = scores.lerp(full_scores, step[:, None])
        fresh = _gap(design, targets, goal, now.norms, scores, residual)
        if goal.fixed is not None:  # nor once its dual point is clamped; Newton's decrement does
            fresh = fresh.maximum(moved)
        gap = fresh.where(unsolved, gap)
    return Solution(now.coef, now.norms, gap)


def _newton_step(
    design: Design, targets: Tensor, goal: Goal, now: Solution, scores: Tensor
) -> tuple[Solution, Tensor, Tensor]:
    """The least of the loss's quadratic model, its scores, and its dual point."""
    means = scores.sigmoid()
    scale = (means * (1 - means)).clamp_min_(LEAST_CURVATURE).sqrt_()
    working = scale * scores + (targets - means) / scale
    full = design.least_squares(working, goal, now, scale)
    full_scores = design.predict(full.coef)
    return full, full_scores, scale * (working - scale * full_scores - full.excess)


def _objective(targets: Tensor, goal: Goal, norms: Tensor, scores: Tensor) -> Tensor:
    losses = softplus(scores, threshold=LINEAR_FROM) - targets * scores
    return losses.sum(1) + torch.linalg.vecdot(goal.thresholds, norms)


def _step_length(
    targets: Tensor, goal: Goal, norms: Tensor, scores: Tensor, to_norms: Tensor, to_scores: Tensor
) -> Tensor:
    """The longest of 1, ½, ¼, … that does not raise the objective by more than is tolerated."""
    limit = _objective(targets, goal, norms, scores) + goal.tolerance / 4
    step = torch.ones_like(limit).unsqueeze(1)
    for _ in range(HALVINGS):
        value = _objective(targets, goal, norms.lerp(to_norms, step), scores.lerp(to_scores, step))
        too_long = value > limit
        if not too_long.any():
            break
        step = torch.where(too_long.unsqueeze(1), step / 2, step)
    return step.squeeze(1)


def _gap(
    design: Design, targets: Tensor, goal: Goal, norms: Tensor, scores: Tensor, residual: Tensor
) -> Tensor:
    """Twice the duality gap, at the dual point that `residual` gives once it is made feasible."""
    residual = residual.clamp(targets - 1, targets)
    largest = goal.per_threshold(design.lengths(residual)).amax(1, keepdim=True)
    means = (targets - residual / largest.clamp_min_(1)).clamp_(0, 1)
    entropy = torch.special.entr(means) + torch.special.entr(1 - means)
    return 2 * (_objective(targets, goal, norms, scores) - entropy.sum(1)).clamp_min_(0)
