"""A logistic bandit whose θ* keeps turning."""

import math

import torch
from torch import Tensor

from torchbandits.checks import require_count, require_positive
from torchbandits.environments.logistic import Clicks, diagonal_theta


class Drifting(Clicks):
    """Fixed arms in the unit ball, and a θ* of length `norm` that turns once in `period` rounds."""

    counters = ("rounds",)
    plane: Tensor

    def __init__(
        self,
        dim: int = 2,
        arms: int = 20,
        norm: float = 3.0,
        period: float = 4000,
        *,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        require_count("dim", dim, 2)
        require_positive("period", period)
        horizon = 4000 if horizon is None else horizon
        super().__init__(diagonal_theta(dim, norm), arms, runs, seed, horizon, dtype)
        self.period, self.rounds = period, 0
        self.arms = self._in_ball(dim)
        across = torch.zeros_like(self.theta)
        across[:, 0], across[:, 1] = -norm / 2**0.5, norm / 2**0.5
        self.register_buffer("plane", torch.stack([self.theta, across]))

    def _largest_logit(self) -> float:
        within_plane = torch.einsum("prd,rkd->prk", self.plane, self.arms).norm(dim=0)
        return float(within_plane.amax(-1).median())

    def _move_on(self, arm: Tensor) -> None:
        self.rounds += 1
        angle = 2 * math.pi * self.rounds / self.period
        self.theta = math.cos(angle) * self.plane[0] + math.sin(angle) * self.plane[1]
        self._rates = None
