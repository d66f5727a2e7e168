"""Many narrow groups: solve on a few of them, then look for more in one pass over the data.

A large set of groups that are not much correlated takes proximal gradient steps, of Barzilai and
Borwein's lengths. One costs a hundredth of a Newton step, and a few dozen suffice. They are given
up as soon as the gap stops falling fast.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchbandits.estimators.lasso.newton import FEW_COLUMNS, smaller_system
from torchbandits.estimators.lasso.task import Goal, Groups, Solution, duality_gap

FIRST_SIZE = 3
NEARLY = 0.9  # groups with ‖X_jᵀr‖ above this share of t_j are candidates
COLUMNS_PER_ROW = 2  # up to this size a working set grows at once, and past it by doubling
INNER_SHARE = 0.02  # of the present gap, that gradient steps may leave while the set grows fast
STEPS_BETWEEN_CHECKS = 6
PATIENCE = 3  # checks in a row that may fail to halve the gap
TINY = 1e-30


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
    ratios.masked_fill_(goal.eta(now.norms) > 0, torch.inf)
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
            norms = now.norms.gather(1, held.chosen)
            part = smaller_system(held.features, targets).solve(inner, norms)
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


def descend(features: Tensor, targets: Tensor, goal: Goal, theta: Tensor) -> Solution:
    """`features` is `[batch, models, width, n]` and `theta` is `[batch, models, width]`.

    The steps run in float32, which halves their traffic. The gap returned is as rough.
    """
    residual = targets - _times(theta.flatten(1), features.flatten(1, 2))
    given = features.flatten(1, 2), residual.unsqueeze(1), goal.thresholds.unsqueeze(2), theta
    steps = _gradient_steps(*(part.float() for part in given))
    best, idle = torch.full_like(goal.tolerance, torch.inf), 0
    for _ in range(0, goal.max_steps, STEPS_BETWEEN_CHECKS):
        theta, gap = next(steps)
        solved = gap <= goal.tolerance
        idle = 0 if (solved | (gap < best / 2)).all() else idle + 1
        if solved.all() or idle == PATIENCE:
            break
        best = gap.minimum(best) if idle == 0 else best
    theta = theta.double().nan_to_num_(0, 0, 0)
    return Solution(theta.flatten(1), vector_norm(theta, dim=2), gap)


def _gradient_steps(
    matrix: Tensor, residual: Tensor, thresholds: Tensor, theta: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """θ and its gap, after every few steps. `residual` is `[batch, 1, n]`."""
    (batch, models, width), both = theta.shape, (1, 2)
    norms = partial(vector_norm, dim=2, keepdim=True)
    # Dividing by each group's mean squared column makes the steps blind to its units.
    metric = (norms(matrix.view(batch, models, -1)) / width**0.5).clamp_min_(TINY**0.5)
    reach = metric.pow(-2)
    rate, pull = reach / 2, residual.bmm(matrix.mT).view_as(theta)
    while True:
        for _ in range(STEPS_BETWEEN_CHECKS):
            moved = torch.addcmul(theta, rate, pull)
            cut = (rate * thresholds).div_(norms(moved).clamp_min_(TINY)).clamp_max_(1)
            change = moved.addcmul_(moved, cut, value=-1) - theta
            shift = change.view(batch, 1, -1).bmm(matrix)
            theta, residual = moved, residual - shift
            pull = residual.bmm(matrix.mT).view_as(theta)
            length = norms(change.mul_(metric).view(batch, 1, -1)) / norms(shift)
            rate = reach * length.square_().nan_to_num_(1, 1)
        explained, penalty = (theta * pull).sum(both), (norms(theta) * thresholds).sum(both)
        fit, ratios = residual.square().sum(both) + explained, norms(pull) / thresholds
        yield theta, duality_gap(fit, penalty, explained, ratios.squeeze(2)).double()
