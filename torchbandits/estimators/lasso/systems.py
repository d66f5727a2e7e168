"""Three ways to solve with A = I + Σ_j η_j X_jX_jᵀ: in the columns, the rows, or from kernels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.estimators.lasso.newton import Point, minimise
from torchbandits.estimators.lasso.task import Goal, Groups, Solution

FEW_COLUMNS = 96  # up to here, a `GramSystem` of all columns beats any working set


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
        end = minimise(self, goal, goal.per_threshold(norms))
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
