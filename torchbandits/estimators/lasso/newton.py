"""Damped Newton steps on the variational form of the group lasso.

With A = I + Σ_j η_j X_jX_jᵀ and r = A⁻¹y, the convex g(η) = y·r + Σ_j η_j t_j² is least over
η ≥ 0 where θ_j = η_j X_jᵀr solves the lasso. It has one variable for each group, and second-order
steps in those are not slowed by correlated groups. A is too badly conditioned for float32.

A `System` solves with A: in the columns, in the rows, or from each group's kernel matrix.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_ex, solve_triangular, vecdot, vector_norm

from torchbandits import kernels
from torchbandits.estimators.lasso.task import Goal, Groups, Solution, duality_gap
from torchbandits.kernels.tuning import DAMPING, FLAT, NEWCOMERS, PIVOTS

FEW_COLUMNS = 96  # up to here, a `GramSystem` of all columns beats any working set
STEPS_BETWEEN_GPU_CHECKS = 4  # since each look at the gap stalls it


class Iterate(NamedTuple):
    eta: Tensor  # `[batch, models]`
    ratios: Tensor  # ‖X_jᵀr‖/t_j: 1 on the support and at most 1 off it, at the solution
    value: Tensor  # g(η)
    gap: Tensor
    lengths: Tensor  # ‖X_jᵀr‖
    dual: Tensor  # Xᵀr, or r where the system has only kernels
    factor: Tensor  # whatever the system needs for `hessian`


class System(Protocol):
    def evaluate(self, eta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """y·r, `[batch]`, and the last three of an `Iterate`."""

    def hessian(self, now: Iterate, chosen: Tensor) -> Tensor:
        """v_iᵀA⁻¹v_j with v_j = X_jX_jᵀr, among the groups `chosen`, `[batch, size]`."""


def minimise(system: System, goal: Goal, eta: Tensor, support: int | None = None) -> Iterate:
    """Step from `eta` until every problem meets its tolerance, or the steps run out.

    With a guess at the size of the `support`, a GPU takes its first steps without a wait.
    """
    now = _visit(system, goal, eta)
    damping = torch.full_like(now.gap, DAMPING.first)
    interval, support = (1, None) if eta.is_cpu else (STEPS_BETWEEN_GPU_CHECKS, support)
    for step in range(goal.max_steps):
        unsolved = (now.gap > goal.tolerance) & (damping < DAMPING.most)
        if support is None or (step > 0 and step % interval == 0):
            counts = unsolved.sum(), now.eta.count_nonzero(-1).max()
            remaining, support = torch.stack(counts).tolist()
            if remaining == 0:
                break
        size = min(support + max(NEWCOMERS, support // 2), eta.shape[-1])
        trial = _visit(system, goal, _propose(system, goal, now, damping, size))
        # Near the solution g is flat to rounding, and the gap is what still falls.
        limit = now.value.addcmul(now.value, trial.gap < now.gap, value=FLAT)
        taken = unsolved & (trial.value < limit)
        now = trial if taken.is_cpu and taken.all() else _merge(taken, trial, now)
        eased = (damping * DAMPING.ease).clamp_min_(DAMPING.least)
        damping = eased.where(taken, damping * DAMPING.stiffen)
    return now


def _visit(system: System, goal: Goal, eta: Tensor) -> Iterate:
    fit, lengths, dual, factor = system.evaluate(eta)
    ratios, spent = goal.per_threshold(lengths), eta * goal.thresholds.square()
    penalties = spent * ratios
    gap = duality_gap(fit, penalties.sum(-1), vecdot(penalties, ratios), ratios)
    return Iterate(eta, ratios, fit + spent.sum(-1), gap, lengths, dual, factor)


def _propose(system: System, goal: Goal, now: Iterate, damping: Tensor, size: int) -> Tensor:
    """The next η. Only the support and the groups that most want to join it may move."""
    eta = now.eta if goal.fixed is None else now.eta - goal.fixed
    chosen = now.ratios.masked_fill(eta > 0, torch.inf).topk(size, sorted=False).indices
    hessian = system.hessian(now, chosen)
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal.addcmul_(diagonal, damping.unsqueeze(1))
    # Newton's step for 1/‖X_jᵀr‖ = 1/t_j, which is nearly linear in η_j.
    pull = (now.lengths.square() * (now.ratios - 1)).gather(1, chosen)
    moved = _step_within_bounds(hessian, pull, eta.gather(1, chosen))
    unmoved = torch.zeros_like(eta) if goal.fixed is None else goal.fixed.clone()
    return unmoved.scatter_add_(1, chosen, moved)


def _step_within_bounds(hessian: Tensor, pull: Tensor, eta: Tensor) -> Tensor:
    """η + Δ, for about the least ½ΔᵀHΔ − pull·Δ with η + Δ ≥ 0, by block pivoting.

    One system gives the new η of the free groups, and the pull that is left on the others. Either
    is above 0 where the group should be free.
    """
    guess = torch.addcmul(pull, hessian.diagonal(dim1=1, dim2=2), eta) > 0
    target = torch.baddbmm(pull.unsqueeze(2), hessian, eta.unsqueeze(2))
    identity = torch.eye(eta.shape[1], dtype=eta.dtype, device=eta.device)
    for _ in range(PIVOTS):
        free = guess
        solved = solve_ex(hessian.where(free.unsqueeze(1), identity), target).result.squeeze(2)
        guess = solved > 0
        if guess.is_cpu and guess.equal(free):
            break
    return solved.clamp_min_(0).mul_(free)


def _merge(taken: Tensor, trial: Iterate, now: Iterate) -> Iterate:
    masks = (taken.view(-1, *[1] * (field.ndim - 1)) for field in now)
    return Iterate(*map(torch.where, masks, trial, now))


class GramSystem(NamedTuple):
    """For few columns, however many rows and groups there are. Groups may share columns."""

    moments: Tensor  # [X y]ᵀ[X y], `[batch, columns + 1, columns + 1]`
    groups: Groups

    def evaluate(self, eta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        spread = eta @ self.groups.membership
        scaled = self.moments[..., :-1] * spread.unsqueeze(1)
        solved = solve_ex(_plus_identity(scaled[:, :-1]), self.moments[:, :-1]).result  # XᵀA⁻¹[X y]
        dual = solved[..., -1]
        fit = self.moments[:, -1, -1] - vecdot(scaled[:, -1], dual)
        return fit, (dual.square() @ self.groups.membership.T).sqrt_(), dual, solved[..., :-1]

    def hessian(self, now: Iterate, chosen: Tensor) -> Tensor:
        parts = self.groups.membership[chosen] * now.dual.unsqueeze(1)
        return parts.bmm(now.factor).bmm(parts.mT)

    def solve(self, goal: Goal, norms: Tensor) -> Solution:
        (batch, models), columns, eta = norms.shape, self.groups.columns, goal.eta(norms)
        if kernels.applies(self.moments, eta):
            given = self.moments, self.groups.index, goal.thresholds, goal.tolerance, eta
            found = np.empty((batch, columns)), np.empty((batch, models)), np.empty(batch)
            arguments = tuple(map(kernels.array, given)), int(goal.max_steps), found
            work = 100 * batch * (self.groups.index.numel() + columns**2)
            kernels.in_threads(kernels.lasso.solve, batch, work, *arguments)
            return Solution(*map(torch.from_numpy, found))
        end = minimise(self, goal, eta, support=columns)  # a solution needs no more groups
        coef = (end.eta @ self.groups.membership) * end.dual
        return Solution(coef, end.eta * end.lengths, end.gap)


class RowSystem(NamedTuple):
    """For groups side by side, with no more rows than columns."""

    features: Tensor  # `[batch, models, width, n]`
    targets: Tensor  # `[batch, n]`

    def evaluate(self, eta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        scaled = (self.features * eta.sqrt()[..., None, None]).flatten(1, 2)
        fit, residual, root = _residual(scaled.mT @ scaled, self.targets)
        dual = (self.features.flatten(1, 2) @ residual).view(self.features.shape[:3])
        return fit, vector_norm(dual, dim=2), dual, root

    def hessian(self, now: Iterate, chosen: Tensor) -> Tensor:
        pushes = (self.features * now.dual.unsqueeze(3)).sum(2)
        pushes = pushes.take_along_dim(chosen.unsqueeze(2), dim=1)
        whitened = solve_triangular(now.factor, pushes.mT, upper=False)
        return whitened.mT @ whitened

    def solve(self, goal: Goal, norms: Tensor) -> Solution:
        end = minimise(self, goal, goal.eta(norms))
        coef = (end.eta.unsqueeze(2) * end.dual).flatten(1)
        return Solution(coef, end.eta * end.lengths, end.gap)


class KernelSystem(NamedTuple):
    """For few wide groups, with an A that is block diagonal by arm."""

    kernels: Tensor  # X_jX_jᵀ, `[batch, models, arms, n, n]`
    targets: Tensor  # `[batch, arms, n]`

    def evaluate(self, eta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        mixed = (eta.unsqueeze(1) @ self.kernels.flatten(2)).view_as(self.kernels[:, 0])
        fit, residual, root = _residual(mixed, self.targets)
        squares = self.kernels.flatten(2) @ (residual * residual.mT).flatten(1).unsqueeze(2)
        return fit, squares.squeeze(2).clamp_min_(0).sqrt_(), residual.squeeze(3), root

    def hessian(self, now: Iterate, chosen: Tensor) -> Tensor:
        pushes = (self.kernels * now.dual[:, None, :, None]).sum(4)
        pushes = pushes.take_along_dim(chosen[..., None, None], dim=1).movedim(1, 3)
        whitened = solve_triangular(now.factor, pushes, upper=False).flatten(1, 2)
        return whitened.mT @ whitened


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


def _residual(mixed: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """y·r, r as a column, and the root of A = I + `mixed`."""
    root = cholesky_ex(_plus_identity(mixed)).L
    # On a GPU, `cholesky_solve` may wait for the device, and triangular solves do not.
    whitened = solve_triangular(root, targets.unsqueeze(-1), upper=False)
    residual = solve_triangular(root.mT, whitened, upper=True)
    return whitened.square().flatten(1).sum(1), residual, root


def _plus_identity(matrix: Tensor) -> Tensor:
    matrix.diagonal(dim1=-2, dim2=-1).add_(1)
    return matrix
