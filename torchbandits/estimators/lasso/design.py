"""The features of a batch of problems, and the choice of the solver that suits their shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits.estimators.lasso.pages import Pages
from torchbandits.estimators.lasso.subspace import solve_in_subspace
from torchbandits.estimators.lasso.systems import FEW_COLUMNS, GramSystem, second_moments
from torchbandits.estimators.lasso.task import Goal, Groups, Solution
from torchbandits.estimators.lasso.working_set import WorkingSet, solve_on_working_set

WIDE_GROUP, MANY_ROWS = 64, 256  # past both, rows by rows and columns by columns are both large


class Design(NamedTuple):
    """With `arms`, row i meets only the coefficients of `arm[i]`, and β is `[batch, arms, …]`."""

    columns: Tensor  # `[batch, n, columns]`
    groups: Groups
    arms: int | None = None
    arm: Tensor | None = None  # `[batch, n]`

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

    def zero(self) -> Solution:
        batch, _, columns = self.columns.shape
        like = self.columns.new_zeros(batch, dtype=torch.float64)
        coef = like.new_zeros(batch, *([] if self.arms is None else [self.arms]), columns)
        return Solution(coef, like.new_zeros(batch, len(self.groups.index)), like)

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
        arms, solutions = self.arms or 1, []
        for run, columns in enumerate(self.columns):
            one = slice(run, run + 1)
            pages = Pages(
                columns, targets[run], arm[run], arms, scale if scale is None else scale[run]
            )
            begin = Solution(start.coef[one].view(1, arms, -1), start.norms[one], start.gap[one])
            solutions.append(solve_in_subspace(pages, self.groups, goal.select(one), begin))
            del pages
        coef, norms, gap, excess = map(torch.cat, zip(*solutions, strict=True))
        return Solution(coef.view_as(start.coef), norms, gap, excess)
