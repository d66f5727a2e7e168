"""What every solver here is asked, and what it answers.

Solvers minimise ½‖y − Xβ‖² + Σ_j t_j‖θ_j‖, which is n times the public objective: the threshold
t_j is n·α·w_j, and β holds each column's coefficient, summed over the groups that share it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Groups:
    """Which columns each group holds. `index` is `[models, width]`, with no negative entry."""

    index: Tensor
    columns: int
    side_by_side: bool = False  # `index` counts up from 0 to `columns`

    @classmethod
    def of(cls, index: Tensor, columns: int) -> Self:
        in_order = index.flatten().equal(torch.arange(columns, device=index.device))
        return cls(index, columns, in_order)

    @classmethod
    def in_order(cls, models: int, width: int, device: torch.device) -> Self:
        index = torch.arange(models * width, device=device).view(models, width)
        return cls(index, models * width, side_by_side=True)

    @cached_property
    def membership(self) -> Tensor:
        """`[models, columns]`, in float64. Only for few columns or few groups."""
        empty = self.index.new_zeros(len(self.index), self.columns, dtype=torch.float64)
        return empty.scatter_add_(1, self.index, empty.new_ones(()).expand(self.index.shape))

    def split(self, values: Tensor) -> Tensor:
        """`[..., columns]` -> `[..., models, width]`"""
        if self.side_by_side:
            return values.unflatten(-1, self.index.shape)
        return values.index_select(-1, self.index.flatten()).unflatten(-1, self.index.shape)

    def lengths(self, values: Tensor) -> Tensor:
        """The length of each group's part: `[..., columns]` -> `[..., models]`."""
        return torch.linalg.vector_norm(self.split(values), dim=-1)

    def spread(self, eta: Tensor) -> Tensor:
        """Sum over the groups that hold each column: `[batch, models]` -> `[batch, columns]`."""
        repeated = eta.repeat_interleave(self.index.shape[1], dim=-1)
        if self.side_by_side:
            return repeated
        return eta.new_zeros(len(eta), self.columns).index_add_(1, self.index.flatten(), repeated)


class Goal(NamedTuple):
    """Tensors are float64."""

    thresholds: Tensor  # `[batch, models]`
    tolerance: Tensor  # the largest duality gap allowed, times two, `[batch]`
    max_steps: int
    fixed: Tensor | None = None  # η of unpenalised groups and 0 for others, `[batch, models]`

    def select(self, problem: slice) -> "Goal":
        fixed = None if self.fixed is None else self.fixed[problem]
        return Goal(self.thresholds[problem], self.tolerance[problem], self.max_steps, fixed)

    def per_threshold(self, values: Tensor) -> Tensor:
        """`values` / t_j, and 0 for unpenalised groups."""
        ratios = values / self.thresholds
        return ratios if self.fixed is None else ratios.where(self.thresholds > 0, 0)

    def among(self, chosen: Tensor, tolerance: Tensor) -> "Goal":
        """The goal for the groups `chosen`, `[batch, size]`."""
        fixed = None if self.fixed is None else self.fixed.gather(1, chosen)
        return Goal(self.thresholds.gather(1, chosen), tolerance, self.max_steps, fixed)

    def eta(self, norms: Tensor) -> Tensor:
        """The η of `newton` that goes with these ‖θ_j‖."""
        eta = self.per_threshold(norms)
        return eta if self.fixed is None else eta + self.fixed


class Solution(NamedTuple):
    """Tensors are float64. `coef` is `[batch, arms, columns]` where each arm has its own."""

    coef: Tensor  # β, `[batch, columns]`
    norms: Tensor  # ‖θ_j‖, `[batch, models]`
    gap: Tensor  # twice the duality gap, `[batch]`
    excess: Tensor | float = 0.0  # the residual less the dual point behind `gap`, `[batch, n]`


def duality_gap(fit: Tensor, penalty: Tensor, explained: Tensor, ratios: Tensor) -> Tensor:
    """Twice the gap, from y·r, Σ_j t_j‖θ_j‖, β·Xᵀr and each ‖X_jᵀr‖/t_j, with r the residual.

    The dual point is r over the largest ratio. ‖y‖² does not enter, so it cannot cancel.
    """
    largest = ratios.amax(-1).clamp_min_(1)
    slack = penalty.addcdiv(explained, largest, value=-1)
    missed = (fit - explained) * ((largest - 1) / largest).square_()
    return missed.add_(slack, alpha=2).clamp_min_(0)
