"""The logistic loss, by proximal Newton steps: each is a group lasso with weighted rows."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchbandits.estimators.ecolog.logit import slope
from torchbandits.estimators.lasso.design import Design
from torchbandits.estimators.lasso.task import Goal, Solution

LEAST_CURVATURE = 1e-8
INNER_SHARE = 0.01  # of the present gap, that a step's own lasso may leave
HALVINGS = 20
LINEAR_FROM = 40  # softplus(z) is z in float64 beyond this


def loss_at_zero(rows: int) -> float:
    """Twice the summed loss of θ = 0, as ‖y‖² is for the squared loss."""
    return 2 * rows * math.log(2)


def solve_logistic(design: Design, targets: Tensor, goal: Goal, start: Solution) -> Solution:
    """Minimise Σ_i ℓ(x_i·β) + Σ_j t_j‖θ_j‖, for `targets` from 0 to 1."""
    now, scores = start, design.predict(start.coef)
    gap = _gap(design, targets, goal, now.norms, scores, targets - scores.sigmoid())
    if goal.fixed is not None:  # the gap says nothing of unpenalised groups before their first fit
        gap = torch.full_like(gap, loss_at_zero(targets.shape[1]))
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
