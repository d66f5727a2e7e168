"""What the logistic baselines share: optimism, a bound on θ*, and the design matrix."""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from torchbandits.checks import require_between
from torchbandits.policies.base import Policy, share_best
from torchbandits.policies.ecolog import require_clicks
from torchbandits.problem import Offer, Problem

LARGEST_NORM_BOUND = 150.0  # κ⁴ is still finite in float64


class Baseline(Policy):
    """Plays the arm of the largest upper bound, on all of the offer's columns, in float64.

    `scale` multiplies the published radius; below 1 it gives up the guarantee.
    """

    precise: ClassVar[tuple[str, ...]] = ("gram",)
    gram: Tensor  # Σaaᵀ, `[runs, dim, dim]`

    def __init__(
        self,
        problem: Problem,
        norm_bound: float | None = None,
        delta: float = 0.05,
        scale: float = 1.0,
    ) -> None:
        require_clicks(problem)
        norm_bound = problem.norm_bound if norm_bound is None else norm_bound
        if problem.per_arm or norm_bound is None:
            raise ValueError(
                "this baseline needs features for each arm and a bound on θ*, as `Logistic` "
                'has; on tables use `policy="evidence"` or `policy="ts_ecolog"`'
            )
        require_between("norm_bound", norm_bound, 1e-6, LARGEST_NORM_BOUND)
        require_between("delta", delta, 1e-12, 1)
        require_between("scale", scale, 0)
        super().__init__(problem)
        self.norm_bound, self.delta, self.scale = norm_bound, delta, scale
        self.dim, self.kappa = problem.layout.columns, 2 + 2 * math.cosh(norm_bound)
        shape = problem.runs, self.dim, self.dim
        self.register_buffer("gram", torch.zeros(shape, dtype=torch.float64, device="cpu"))

    @abstractmethod
    def upper_bounds(self, arms: Tensor) -> Tensor:
        """On each arm's logit or click rate: `[runs, arms, dim]` -> `[runs, arms]`."""

    @abstractmethod
    def absorb(self, x: Tensor, reward: Tensor) -> None:
        """`x` is `[runs, dim]`, and `gram` counts it already."""

    def distribution(self, offer: Offer) -> Tensor:
        arms = offer.columns.double().expand(self.problem.runs, -1, -1)
        return share_best(self.upper_bounds(arms), offer).to(offer.columns.dtype)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        x = offer.played(arm).double()
        self.gram += x.unsqueeze(-1) * x.unsqueeze(-2)
        self.absorb(x, reward.double())

    def design(self, penalty: float, weight: float = 1.0) -> Tensor:
        """V = λI + weight·Σaaᵀ"""
        design = weight * self.gram
        design.diagonal(dim1=-2, dim2=-1).add_(penalty)
        return design

    def bonus(self, arms: Tensor, radius: Tensor, metric: Tensor) -> Tensor:
        """r·‖a‖ in the inverse of `metric`, `[runs, arms]`."""
        squares = torch.linalg.vecdot(arms, torch.linalg.solve(metric, arms.mT).mT)
        return self.scale * radius.unsqueeze(-1) * squares.clamp_min(0).sqrt()


def logits(arms: Tensor, theta: Tensor) -> Tensor:
    return torch.linalg.vecdot(arms, theta.unsqueeze(-2))
