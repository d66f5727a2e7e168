"""Many narrow groups: solve on a few of them, then look for more in one pass over the data."""

import torch
from torch import Tensor

from torchbandits.estimators.lasso.gradient import descend
from torchbandits.estimators.lasso.systems import FEW_COLUMNS, smaller_system
from torchbandits.estimators.lasso.task import Goal, Groups, Solution, duality_gap

FIRST_SIZE = 3
NEARLY = 0.9  # groups with ‖X_jᵀr‖ above this share of t_j are candidates
COLUMNS_PER_ROW = 2  # up to this size a working set grows at once, and past it by doubling
INNER_SHARE = 0.02  # of the present gap, that gradient steps may leave while the set grows fast


class WorkingSet:
    """The groups `chosen`, `[batch, size]`, and their `features`, `[batch, size, width, n]`.

    `columns` is `[batch, n, columns]`, and `scale`, `[batch, n]`, multiplies its rows.
    """

    def __init__(self, columns: Tensor, groups: Groups, scale: Tensor | None) -> None:
        self.columns, self.groups, self.scale = columns, groups, scale
        self.chosen = self.picked = groups.index.new_empty(len(columns), 0)

    @property
    def size(self) -> int:
        return self.chosen.shape[1]

    @property
    def is_large(self) -> bool:
        return min(self.picked.shape[1], self.columns.shape[1]) > FEW_COLUMNS

    def extend(self, ratios: Tensor) -> int:
        """Add all groups with an infinite ratio, and the best candidates. Returns how many."""
        outside = ratios.scatter(1, self.chosen, -1)
        counts = torch.stack([outside == torch.inf, outside > 1, outside > NEARLY]).sum(2).amax(1)
        needed, violators, candidates = counts.tolist()
        held = self.size + needed
        room = COLUMNS_PER_ROW * self.columns.shape[1] // self.groups.index.shape[1] - held
        most = needed + max(held, room if held else 0, FIRST_SIZE)
        count = min(candidates, most) if violators else 0
        if count > 0 or self.size == 0:
            self._add(outside.topk(max(count, 1), sorted=False).indices.sort().values)
        return count

    def predict(self, coef: Tensor) -> Tensor:
        """Xβ over all columns."""
        return self._scaled(_times(coef, self.columns.mT))

    def correlate(self, residual: Tensor) -> Tensor:
        """Xᵀr over all columns. Only those in the set need float64, and get it."""
        dual = _times(self._scaled(residual), self.columns)
        if self.size and self.columns.dtype != dual.dtype:
            dual.scatter_(1, self.picked, _times(residual, self.features.flatten(1, 2).mT))
        return dual

    def theta(self, now: Solution) -> Tensor:
        """`[batch, size, width]`. A shared column's β is split in proportion to ‖θ_j‖."""
        shares = (now.coef / self.groups.spread(now.norms)).nan_to_num_(0, 0, 0)
        by_group = shares.gather(1, self.picked).unflatten(1, (self.size, -1))
        return by_group * now.norms.gather(1, self.chosen).unsqueeze(2)

    def _add(self, new: Tensor) -> None:
        picked = self.groups.index[new].flatten(1)
        if len(new) == 1:  # several times faster than the indexing below
            rows = self.columns[0].T.index_select(0, picked[0]).unsqueeze(0)
        else:
            rows = self.columns.mT[torch.arange(len(new), device=new.device)[:, None], picked]
        rows = rows.double() if self.scale is None else rows * self.scale.unsqueeze(1)
        features = rows.unflatten(1, (new.shape[1], -1))
        self.features: Tensor = torch.cat([self.features, features], 1) if self.size else features
        self.chosen = torch.cat([self.chosen, new], 1)
        self.picked = torch.cat([self.picked, picked], 1)

    def _scaled(self, vector: Tensor) -> Tensor:
        return vector if self.scale is None else vector * self.scale


def solve_on_working_set(held: WorkingSet, targets: Tensor, goal: Goal, now: Solution) -> Solution:
    residual = targets - held.predict(now.coef) if now.coef.any() else targets
    ratios = goal.per_threshold(held.groups.lengths(held.correlate(residual)))
    ratios.masked_fill_(goal.with_fixed(now.norms) > 0, torch.inf)
    gradient_pays = goal.fixed is None
    for turn in range(goal.max_steps):
        added = held.extend(ratios)
        inner = goal.among(held.chosen, goal.tolerance / 2)
        by_gradient = gradient_pays and held.is_large
        if by_gradient:
            if turn > 0 and 2 * added > held.size:
                inner = inner._replace(tolerance=inner.tolerance.maximum(INNER_SHARE * now.gap))
            part = descend(held.features, targets, inner, held.theta(now))
            gradient_pays = added > 0 and bool((part.gap <= inner.tolerance).all())
        else:
            part = smaller_system(held.features, targets).solve(
                inner, now.norms.gather(1, held.chosen)
            )
        now, ratios = _widen(held, targets, goal, part)
        stalled = not by_gradient and added == 0
        if stalled or not (now.gap > goal.tolerance).any():
            break
    return now


def _widen(
    held: WorkingSet, targets: Tensor, goal: Goal, part: Solution
) -> tuple[Solution, Tensor]:
    """The working set's solution as one of the whole problem, and every group's ‖X_jᵀr‖/t_j."""
    residual = targets - _times(part.coef, held.features.flatten(1, 2))
    dual = held.correlate(residual)
    ratios = goal.per_threshold(held.groups.lengths(dual))
    coef = torch.zeros_like(dual).scatter_add_(1, held.picked, part.coef)
    norms = torch.zeros_like(ratios).scatter_(1, held.chosen, part.norms)
    fit, penalty = (targets * residual).sum(1), (norms * goal.thresholds).sum(1)
    return Solution(coef, norms, duality_gap(fit, penalty, (coef * dual).sum(1), ratios)), ratios


def _times(vector: Tensor, matrix: Tensor) -> Tensor:
    return vector.to(matrix.dtype).unsqueeze(1).bmm(matrix).squeeze(1).double()
