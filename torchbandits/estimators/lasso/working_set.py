"""Many narrow groups: solve on a few of them, then look for more in one pass over the data."""

import torch
from torch import Tensor

from torchbandits.estimators.lasso.systems import smaller_system
from torchbandits.estimators.lasso.task import Goal, Groups, Solution, duality_gap

LEAST_SIZE = 6


def solve_on_working_sets(
    columns: Tensor, targets: Tensor, groups: Groups, goal: Goal, start: Solution
) -> Solution:
    """`columns` is `[batch, n, columns]` and `targets` is `[batch, n]`, both in float64."""
    coef, norms, gap = start.coef, start.norms, start.gap
    residual = targets - (coef.unsqueeze(1) @ columns.mT).squeeze(1)
    ratios = _ratios(columns, residual, groups, goal)
    for _ in range(goal.max_steps):
        chosen = _choose(goal.with_fixed(norms) > 0, ratios)
        picked = groups.index[chosen].flatten(1)
        features = columns.gather(2, picked.unsqueeze(1).expand(-1, columns.shape[1], -1))
        fixed = None if goal.fixed is None else goal.fixed.gather(1, chosen)
        narrowed = Goal(
            goal.thresholds.gather(1, chosen), goal.tolerance / 2, goal.max_steps, fixed
        )
        system = smaller_system(features.unflatten(2, (chosen.shape[1], -1)), targets)
        part = system.solve(narrowed, norms.gather(1, chosen))
        coef = torch.zeros_like(coef).scatter_add_(1, picked, part.coef)
        norms = torch.zeros_like(norms).scatter_(1, chosen, part.norms)
        residual = targets - (features @ part.coef.unsqueeze(2)).squeeze(2)
        ratios = _ratios(columns, residual, groups, goal)
        spent = (norms * goal.thresholds / ratios).where(ratios > 0, 0)
        gap = duality_gap(torch.linalg.vecdot(targets, residual), spent, ratios)
        stalled = part.gap > narrowed.tolerance
        if not ((gap > goal.tolerance) & ~stalled).any():
            break
    return Solution(coef, norms, gap)


def _ratios(columns: Tensor, residual: Tensor, groups: Groups, goal: Goal) -> Tensor:
    return goal.per_threshold(groups.lengths((residual.unsqueeze(1) @ columns).squeeze(1)))


def _choose(support: Tensor, ratios: Tensor) -> Tensor:
    size = min(max(LEAST_SIZE, 2 * int(support.sum(1).max())), support.shape[1])
    return ratios.masked_fill(support, torch.inf).topk(size, sorted=False).indices
