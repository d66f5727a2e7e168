"""Damped Newton steps on the variational form of the group lasso.

With A = I + Σ_j η_j X_jX_jᵀ and r = A⁻¹y, the convex g(η) = y·r + Σ_j η_j t_j² is least over
η ≥ 0 where θ_j = η_j X_jᵀr solves the lasso. It has one variable for each group, and second-order
steps in those are not slowed by correlated groups.
"""

from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from torchbandits.estimators.lasso.task import Goal, duality_gap, steps_between_checks

FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-3, 1e-10, 1e8
EASE, STIFFEN = 0.1, 30.0  # what a step taken, and a step refused, do to the damping
NEWCOMERS = 3  # groups that may join the support in one step, or half as many as it holds
PIVOTS = 3  # guesses at which groups a step sets to zero
ROUNDING = 1e-9  # relative changes of g that tell nothing


class Point(NamedTuple):
    """A system at one η."""

    fit: Tensor  # y·r, `[batch]`
    lengths: Tensor  # ‖X_jᵀr‖, `[batch, models]`
    dual: Tensor  # Xᵀr, or r where the system has only kernels
    factor: Tensor  # whatever the system needs for `hessian`


class System(Protocol):
    def evaluate(self, eta: Tensor) -> Point: ...

    def hessian(self, point: Point, chosen: Tensor) -> Tensor:
        """v_iᵀA⁻¹v_j with v_j = X_jX_jᵀr, among the groups `chosen`, `[batch, size]`."""

    def select(self, problems: Tensor) -> Self: ...


class Iterate(NamedTuple):
    eta: Tensor  # without the unpenalised groups' part
    ratios: Tensor  # ‖X_jᵀr‖/t_j: 1 on the support and at most 1 off it, at the solution
    value: Tensor  # g(η)
    gap: Tensor
    fit: Tensor
    lengths: Tensor
    dual: Tensor
    factor: Tensor

    @property
    def point(self) -> Point:
        return Point(self.fit, self.lengths, self.dual, self.factor)


def minimise(system: System, goal: Goal, eta: Tensor) -> Iterate:
    """Step from `eta` until every problem meets its tolerance, or the steps run out."""
    now = _visit(system, goal, eta)
    damping = torch.full_like(now.gap, FIRST_DAMPING)
    return _descend(system, goal, now, damping)


def _descend(system: System, goal: Goal, now: Iterate, damping: Tensor) -> Iterate:
    interval = steps_between_checks(damping)
    for step in range(goal.max_steps):
        unsolved = (now.gap > goal.tolerance) & (damping < MOST_DAMPING)
        if step % interval == 0:
            remaining = int(unsolved.sum())
            if remaining == 0:
                break
            if 2 * remaining <= len(unsolved) and len(unsolved) - remaining > 8:
                rest = goal._replace(max_steps=goal.max_steps - step)
                return _descend_on(unsolved.nonzero()[:, 0], system, rest, now, damping)
            size = _working_size(now.eta)
        trial = _visit(system, goal, _propose(system, now, damping, size))
        taken = unsolved & _improves(trial, now)
        now = trial if taken.is_cpu and taken.all() else _merge(taken, trial, now)
        damping = torch.where(taken, damping * EASE, damping * STIFFEN).clamp_min_(LEAST_DAMPING)
    return now


def _descend_on(
    problems: Tensor, system: System, goal: Goal, now: Iterate, damping: Tensor
) -> Iterate:
    """Go on with a part of the batch, so that solved problems stop costing."""
    part = Iterate(*(field[problems] for field in now))
    part = _descend(system.select(problems), goal.select(problems), part, damping[problems])
    return Iterate(*(old.index_copy(0, problems, new) for old, new in zip(now, part, strict=True)))


def _visit(system: System, goal: Goal, eta: Tensor) -> Iterate:
    point = system.evaluate(goal.with_fixed(eta))
    ratios, spent = goal.per_threshold(point.lengths), eta * goal.thresholds.square()
    penalties = spent * ratios
    gap = duality_gap(point.fit, penalties.sum(-1), (penalties * ratios).sum(-1), ratios)
    return Iterate(eta, ratios, point.fit + spent.sum(-1), gap, *point)


def _working_size(eta: Tensor) -> int:
    support = int(eta.count_nonzero(-1).max())
    return min(support + max(NEWCOMERS, support // 2), eta.shape[-1])


def _propose(system: System, now: Iterate, damping: Tensor, size: int) -> Tensor:
    """The next η. Only the support and the groups that most want to join it may move."""
    chosen = now.ratios.masked_fill(now.eta > 0, torch.inf).topk(size, sorted=False).indices
    hessian = system.hessian(now.point, chosen)
    # Newton's step for 1/‖X_jᵀr‖ = 1/t_j, which is nearly linear in η_j.
    pull = now.lengths.gather(1, chosen).square_() * (now.ratios.gather(1, chosen) - 1)
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal.addcmul_(diagonal, damping.unsqueeze(1))
    moved = _step_within_bounds(hessian, pull, now.eta.gather(1, chosen))
    return torch.zeros_like(now.eta).scatter_(1, chosen, moved)


def _step_within_bounds(hessian: Tensor, pull: Tensor, eta: Tensor) -> Tensor:
    """η + Δ, for about the least ½ΔᵀHΔ − pull·Δ with η + Δ ≥ 0, by block pivoting."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    free = (torch.addcmul(pull, diagonal, eta) > 0).unsqueeze(2)
    target = torch.baddbmm(pull.unsqueeze(2), hessian, eta.unsqueeze(2))
    identity = torch.eye(eta.shape[1], dtype=eta.dtype, device=eta.device)
    for _ in range(PIVOTS):
        root = torch.linalg.cholesky_ex(hessian.where(free & free.mT, identity)).L
        moved = torch.cholesky_solve(target * free, root)
        guess = moved.where(free, torch.baddbmm(target, hessian, moved, alpha=-1)) > 0
        if guess.is_cpu and guess.equal(free):
            break
        free = guess
    return moved.squeeze(2).clamp_min_(0)


def _improves(trial: Iterate, now: Iterate) -> Tensor:
    """Near the solution g is flat to rounding, and the gap is what still falls."""
    flat = (trial.gap < now.gap) & (trial.value < now.value * (1 + ROUNDING))
    return flat | (trial.value < now.value)


def _merge(taken: Tensor, trial: Iterate, now: Iterate) -> Iterate:
    masks = {field.ndim: taken.view(-1, *[1] * (field.ndim - 1)) for field in now}
    return Iterate(*(a.where(masks[a.ndim], b) for a, b in zip(trial, now, strict=True)))
