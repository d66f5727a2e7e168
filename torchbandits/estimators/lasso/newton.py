"""Damped Newton steps on the variational form of the group lasso.

With A = I + Σ_j η_j X_jX_jᵀ and r = A⁻¹y, the convex g(η) = y·r + Σ_j η_j t_j² is least over
η ≥ 0 where θ_j = η_j X_jᵀr solves the lasso. It has one variable for each group, and second-order
steps in those are not slowed by correlated groups.

A `System` solves with A: in the columns, in the rows, or from each group's kernel matrix.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.estimators.lasso.task import (
    Goal,
    Groups,
    Solution,
    duality_gap,
    steps_between_checks,
)

FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-3, 1e-10, 1e8
EASE, STIFFEN = 0.1, 30.0  # what a step taken, and a step refused, do to the damping
NEWCOMERS = 3  # groups that may join the support in one step, or half as many as it holds
PIVOTS = 3  # guesses at which groups a step sets to zero
ROUNDING = 1e-9  # relative changes of g that tell nothing
FEW_COLUMNS = 96  # up to here, a `GramSystem` of all columns beats any working set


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


def minimise(system: System, goal: Goal, eta: Tensor, usual_support: int | None = None) -> Iterate:
    """Step from `eta` until every problem meets its tolerance, or the steps run out.

    With `usual_support`, a GPU takes its first steps without asking how many groups are in use.
    """
    now = _visit(system, goal, eta)
    damping = torch.full_like(now.gap, FIRST_DAMPING)
    return _descend(system, goal, now, damping, None if eta.is_cpu else usual_support)


def _descend(
    system: System, goal: Goal, now: Iterate, damping: Tensor, support: int | None = None
) -> Iterate:
    interval = steps_between_checks(damping)
    for step in range(goal.max_steps):
        unsolved = (now.gap > goal.tolerance) & (damping < MOST_DAMPING)
        if support is None or (step > 0 and step % interval == 0):
            counts = unsolved.sum(), now.eta.count_nonzero(-1).max()
            remaining, support = torch.stack(counts).tolist()
            if remaining == 0:
                break
            mostly_solved = 2 * remaining <= len(unsolved) and len(unsolved) - remaining > 8
            if mostly_solved and unsolved.is_cpu:
                rest = goal._replace(max_steps=goal.max_steps - step)
                return _descend_on(unsolved.nonzero()[:, 0], system, rest, now, damping)
        size = min(support + max(NEWCOMERS, support // 2), now.eta.shape[-1])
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


class GramSystem(NamedTuple):
    """For few columns, however many rows and groups there are. Groups may share columns."""

    moments: Tensor  # [X y]ᵀ[X y], `[batch, columns + 1, columns + 1]`
    groups: Groups

    @property
    def membership(self) -> Tensor:
        return self.groups.membership

    def evaluate(self, eta: Tensor) -> Point:
        spread = eta @ self.membership
        matrix = self.moments[:, :-1, :-1] * spread.unsqueeze(1)
        matrix.diagonal(dim1=1, dim2=2).add_(1)
        solved = torch.linalg.solve_ex(matrix, self.moments[:, :-1]).result  # XᵀA⁻¹[X y]
        dual, last = solved[..., -1], self.moments[:, -1]
        fit = last[:, -1] - torch.linalg.vecdot(last[:, :-1], spread * dual)
        return Point(fit, (dual.square() @ self.membership.T).sqrt_(), dual, solved[..., :-1])

    def hessian(self, point: Point, chosen: Tensor) -> Tensor:
        parts = self.membership[chosen] * point.dual.unsqueeze(1)
        return parts.bmm(point.factor).bmm(parts.mT)

    def select(self, problems: Tensor) -> "GramSystem":
        return GramSystem(self.moments[problems], self.groups)

    def solve(self, goal: Goal, norms: Tensor) -> Solution:
        if kernels.applies(self.moments, norms):
            return self._solve_fused(goal, norms)
        # A solution needs no more groups than there are columns.
        end = minimise(self, goal, goal.per_threshold(norms), self.groups.columns)
        eta = goal.with_fixed(end.eta)
        return Solution((eta @ self.membership) * end.dual, eta * end.lengths, end.gap)

    def _solve_fused(self, goal: Goal, start: Tensor) -> Solution:
        index, batch, side = self.groups.index, len(start), self.groups.columns + 1
        shape = batch, len(index)
        fixed = (
            np.empty((batch, 0)) if goal.fixed is None else kernels.array(goal.fixed.expand(shape))
        )
        given = self.moments.expand(batch, side, side), index, goal.thresholds.expand(shape)
        tolerance, norms = (
            kernels.array(goal.tolerance.expand(batch)),
            start.expand(shape).numpy().copy(),
        )
        coef, gap = np.empty((batch, side - 1)), np.empty(batch)
        arguments = (
            *map(kernels.array, given),
            fixed,
            tolerance,
            int(goal.max_steps),
            norms,
            coef,
            gap,
        )
        kernels.in_threads(
            kernels.lasso.solve, batch, 100 * batch * (index.numel() + side**2), *arguments
        )
        return Solution(*map(torch.from_numpy, (coef, norms, gap)))


class RowSystem(NamedTuple):
    """For groups side by side, with no more rows than columns."""

    features: Tensor  # `[batch, models, width, n]`
    targets: Tensor  # `[batch, n]`

    def evaluate(self, eta: Tensor) -> Point:
        scaled = (self.features * eta.sqrt()[..., None, None]).flatten(1, 2)
        root = _root_of_identity_plus(scaled.mT @ scaled)
        residual = torch.cholesky_solve(self.targets.unsqueeze(2), root)
        dual = (self.features.flatten(1, 2) @ residual).view(self.features.shape[:3])
        fit = torch.linalg.vecdot(self.targets, residual.squeeze(2))
        return Point(fit, torch.linalg.vector_norm(dual, dim=2), dual, root)

    def hessian(self, point: Point, chosen: Tensor) -> Tensor:
        pushes = (self.features * point.dual.unsqueeze(3)).sum(2)
        pushes = pushes.take_along_dim(chosen.unsqueeze(2), dim=1)
        whitened = torch.linalg.solve_triangular(point.factor, pushes.mT, upper=False)
        return whitened.mT @ whitened

    def select(self, problems: Tensor) -> "RowSystem":
        return RowSystem(self.features[problems], self.targets[problems])

    def solve(self, goal: Goal, norms: Tensor) -> Solution:
        end = minimise(self, goal, goal.per_threshold(norms))
        eta = goal.with_fixed(end.eta)
        return Solution((eta.unsqueeze(2) * end.dual).flatten(1), eta * end.lengths, end.gap)


class KernelSystem(NamedTuple):
    """For few wide groups, with an A that is block diagonal by arm."""

    kernels: Tensor  # X_jX_jᵀ, `[batch, models, arms, n, n]`
    targets: Tensor  # `[batch, arms, n]`

    def evaluate(self, eta: Tensor) -> Point:
        mixed = (eta.unsqueeze(1) @ self.kernels.flatten(2)).view_as(self.kernels[:, 0])
        root = _root_of_identity_plus(mixed)
        residual = torch.cholesky_solve(self.targets.unsqueeze(3), root)
        squares = self.kernels.flatten(2) @ (residual * residual.mT).flatten(1).unsqueeze(2)
        fit = torch.linalg.vecdot(self.targets.flatten(1), residual.flatten(1))
        return Point(fit, squares.squeeze(2).clamp_min_(0).sqrt_(), residual.squeeze(3), root)

    def hessian(self, point: Point, chosen: Tensor) -> Tensor:
        pushes = (self.kernels * point.dual[:, None, :, None]).sum(4)
        pushes = pushes.take_along_dim(chosen[..., None, None], dim=1).movedim(1, 3)
        whitened = torch.linalg.solve_triangular(point.factor, pushes, upper=False).flatten(1, 2)
        return whitened.mT @ whitened

    def select(self, problems: Tensor) -> "KernelSystem":
        return KernelSystem(self.kernels[problems], self.targets[problems])


def second_moments(columns: Tensor, targets: Tensor) -> Tensor:
    """`GramSystem.moments`, from `[batch, n, columns]` and `[batch, n]`."""
    joined = torch.cat([columns.double(), targets.double().unsqueeze(2)], dim=2)
    return joined.mT @ joined


def smaller_system(features: Tensor, targets: Tensor) -> GramSystem | RowSystem:
    """The cheaper system for `features`, `[batch, models, width, n]` in float64."""
    _, models, width, rows = features.shape
    columns = features.flatten(1, 2).mT
    if models * width <= min(FEW_COLUMNS, rows):
        groups = Groups.in_order(models, width, features.device)
        return GramSystem(second_moments(columns, targets), groups)
    if rows > models * width:  # a rotation leaves only columns + 1 rows that are not zero
        rotated = torch.linalg.qr(torch.cat([columns, targets.unsqueeze(2)], dim=2), mode="r").R
        features, targets = rotated[..., :-1].mT.unflatten(1, (models, width)), rotated[..., -1]
    return RowSystem(features.contiguous(), targets)


def _root_of_identity_plus(matrix: Tensor) -> Tensor:
    matrix.diagonal(dim1=-2, dim2=-1).add_(1)
    return torch.linalg.cholesky_ex(matrix).L
