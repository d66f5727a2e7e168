"""Baselines of one online Newton step a round. Their sets grow with κ.

Their radii follow the public code of Faury et al. (2022).
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchbandits.estimators.ball import nearest_in_ball
from torchbandits.policies.logistic.baseline import Baseline, logits
from torchbandits.problem import Problem


class OnlineNewton(Baseline):
    """λ = dim. `options` are `Baseline`'s."""

    precise: ClassVar[tuple[str, ...]] = ("gram", "theta")
    theta: Tensor  # `[runs, dim]`

    def __init__(self, problem: Problem, **options: Any) -> None:
        super().__init__(problem, **options)
        self.register_buffer("theta", self.gram.new_zeros(problem.runs, self.dim))

    def step(self, x: Tensor, reward: Tensor, metric: Tensor, size: float) -> Tensor:
        """Move θ within the ball, and return the gradient's squared norm in `metric`⁻¹."""
        error = torch.linalg.vecdot(x, self.theta).sigmoid() - reward
        gradient = error.unsqueeze(-1) * x
        direction = torch.linalg.solve(metric, gradient)
        self.theta = nearest_in_ball(self.theta - size * direction, metric, self.norm_bound)
        return torch.linalg.vecdot(gradient, direction)


class GLOC(OnlineNewton):
    """Jun et al. (2017): the set lies around a ridge fit to the online learner's logits."""

    precise = ("gram", "theta", "moments", "gradients")
    moments: Tensor  # Σ a·(a·θ_t), `[runs, dim]`
    gradients: Tensor  # Σ‖gradient‖², `[runs]`

    def __init__(self, problem: Problem, **options: Any) -> None:
        super().__init__(problem, **options)
        self.register_buffer("moments", torch.zeros_like(self.theta))
        self.register_buffer("gradients", self.theta.new_zeros(problem.runs))

    def absorb(self, x: Tensor, reward: Tensor) -> None:
        self.moments += x * torch.linalg.vecdot(x, self.theta).unsqueeze(-1)
        self.gradients += self.step(x, reward, self.design(self.dim), self.kappa)

    def upper_bounds(self, arms: Tensor) -> Tensor:
        kappa, bound, delta, design = self.kappa, self.norm_bound, self.delta, self.design(self.dim)
        regret = 2 * bound**2 * self.dim / kappa + kappa / 2 * self.gradients
        spread = (1 + 2 * kappa * regret + 4 * (bound * kappa) ** 4 / delta**2).sqrt()
        squared = 1 + 4 * kappa * regret + 8 * (bound * kappa) ** 2 * (2 / delta * spread).log()
        centre = torch.linalg.solve(design, self.moments)
        return logits(arms, centre) + self.bonus(arms, squared.sqrt(), design)


class OL2M(OnlineNewton):
    """Zhang et al. (2016)."""

    @property
    def curvature(self) -> float:
        """b"""
        return 1 / (2 + 2 * math.exp(self.norm_bound))

    def absorb(self, x: Tensor, reward: Tensor) -> None:
        self.step(x, reward, self.design(self.dim, self.curvature / 2), 1.0)

    def upper_bounds(self, arms: Tensor) -> Tensor:
        bound, b, t = self.norm_bound, self.curvature, self.rounds + 1
        design = self.design(self.dim, b / 2)
        deviation = (8 / b + 16 * bound / 3) * math.log(4 * t**2 * math.log(t + 1) / self.delta)
        squared = 8 * bound + self.dim * bound**2 + deviation + 2 / b * (design / self.dim).logdet()
        return logits(arms, self.theta) + self.bonus(arms, squared.sqrt(), design)
