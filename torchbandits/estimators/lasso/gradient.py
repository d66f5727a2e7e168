"""Proximal gradient steps, for large working sets of groups that are not much correlated.

There a step costs a hundredth of a Newton step, and a few dozen suffice. The steps take
Barzilai and Borwein's lengths, and are given up as soon as the gap stops falling fast.
"""

import torch
from torch import Tensor

from torchbandits.estimators.lasso.task import Goal, Solution, duality_gap

STEPS_BETWEEN_CHECKS = 6
PATIENCE = 3  # checks in a row that may fail to halve the gap
TINY = 1e-30


def descend(features: Tensor, targets: Tensor, goal: Goal, theta: Tensor) -> Solution:
    """`features` is `[batch, models, width, n]` and `theta` is `[batch, models, width]`.

    The steps run in float32, which halves their traffic. The gap returned is as rough.
    """
    matrix = features.flatten(1, 2).float()
    residual = (
        targets.unsqueeze(1) - theta.flatten(1).unsqueeze(1) @ features.flatten(1, 2)
    ).float()
    walk = _Walk(matrix, residual, goal.thresholds.float().unsqueeze(2), theta.float())
    best, idle = torch.full_like(goal.tolerance, torch.inf), 0
    for _ in range(0, goal.max_steps, STEPS_BETWEEN_CHECKS):
        for _ in range(STEPS_BETWEEN_CHECKS):
            walk.step()
        gap = walk.gap()
        solved = gap <= goal.tolerance
        idle = 0 if (solved | (gap < best / 2)).all() else idle + 1
        if solved.all() or idle == PATIENCE:
            break
        best = gap.minimum(best) if idle == 0 else best
    theta = walk.theta.double().nan_to_num_(0, 0, 0)
    return Solution(theta.flatten(1), torch.linalg.vector_norm(theta, dim=2), gap)


class _Walk:
    """θ, with its residual r, `[batch, 1, n]`, and Xᵀr kept up to date."""

    def __init__(self, matrix: Tensor, residual: Tensor, thresholds: Tensor, theta: Tensor) -> None:
        self.matrix, self.residual, self.theta = matrix, residual, theta
        self.thresholds = thresholds
        self.pull = residual.bmm(matrix.mT).view_as(theta)
        # Dividing by each group's mean squared column makes the steps blind to its units.
        self.metric = torch.linalg.vector_norm(
            matrix.view(*theta.shape[:2], -1), dim=2, keepdim=True
        )
        self.metric = self.metric.div_(theta.shape[2] ** 0.5).clamp_min_(TINY**0.5)
        self.reach = self.metric.pow(-2)
        self.length = torch.full_like(residual[..., :1], 0.5)

    def step(self) -> None:
        rate = self.length * self.reach
        moved = torch.addcmul(self.theta, rate, self.pull)
        sizes = torch.linalg.vector_norm(moved, dim=2, keepdim=True).clamp_min_(TINY)
        moved.addcmul_(moved, (rate * self.thresholds).div_(sizes).clamp_max_(1), value=-1)
        change = moved - self.theta
        shift = change.view(len(change), 1, -1).bmm(self.matrix)
        self.theta, self.residual = moved, self.residual - shift
        self.pull = self.residual.bmm(self.matrix.mT).view_as(moved)
        ratio = _length(change.mul_(self.metric)) / _length(shift)
        self.length = ratio.square_().nan_to_num_(1, 1)

    def gap(self) -> Tensor:
        norms, thresholds = torch.linalg.vector_norm(self.theta, dim=2), self.thresholds.squeeze(2)
        explained = (self.theta * self.pull).sum((1, 2))
        fit = self.residual.square().sum((1, 2)) + explained
        ratios = torch.linalg.vector_norm(self.pull, dim=2) / thresholds
        return duality_gap(fit, (norms * thresholds).sum(1), explained, ratios).double()


def _length(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=(1, 2), keepdim=True)
