"""Logistic bandits: arm a pays 1 with probability μ(a·θ*)."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchbandits import kernels
from torchbandits.checks import require_between, require_choice, require_count, require_positive
from torchbandits.environments.base import Environment, Outcome
from torchbandits.limits import MAX_ARMS, MAX_COLUMNS
from torchbandits.problem import FixedClicks, Layout, Offer, Problem
from torchbandits.randomness import Randomness

MAX_NORM = 100.0
FINEST_MOVE = 1e-3  # how near the ball's nearest candidate lies to the arm last played


class Clicks(Environment):
    """What the logistic environments share. Policies are told the bound S = ‖θ*‖ + 1.

    `arms` is `[runs, arms, dim]` with lengths of at most 1, and `theta` is `[runs, dim]`.
    """

    arm_set = "fixed"
    arms: Tensor
    theta: Tensor
    index: Tensor

    def __init__(
        self, theta: Tensor, arms: int, runs: int, seed: int, horizon: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        require_count("arms", arms, 1, MAX_ARMS)
        require_count("runs", runs)
        require_count("horizon", horizon)
        self.norm = float(theta.norm())
        layout = Layout.side_by_side(["linear"], [len(theta)])
        self.problem = Problem(
            runs, arms, layout, reward="binary", norm_bound=self.norm + 1,
            horizon=horizon, seed=seed, dtype=dtype,
        )  # fmt: skip
        self.arm_random, self.click_random = Randomness(seed, "offers"), Randomness(seed, "clicks")
        self.register_buffer("theta", theta.to(dtype).repeat(runs, 1))
        self.register_buffer("arms", self.theta.new_zeros(runs, arms, len(theta)))
        self.register_fixed(index=layout.index)

    @cached_property
    def views(self) -> FixedClicks:
        """The offer and its chances of a click. They last until `arms` or `theta` is replaced."""
        rates = torch.linalg.vecdot(self.arms, self.theta.unsqueeze(1)).sigmoid_()
        best = self.theta.norm(dim=-1).sigmoid() if self.arm_set == "ball" else rates.amax(-1)
        return FixedClicks(Offer(self.arms, self.index), rates, best, self.theta, self.click_random)

    def offer(self) -> Offer:
        return self.views.offer

    def pay(self, arm: Tensor) -> Outcome:
        _, rates, best, *_ = self.views
        uniform = self.click_random.uniform(best.shape, best)
        if kernels.applies(rates, arm) and arm.shape == best.shape:
            arrays = [kernels.array(part) for part in (rates, best, arm, uniform)]
            out = np.empty((2, len(best)), arrays[0].dtype)
            if kernels.drawing.pay_clicks(*arrays, out):
                return Outcome(torch.from_numpy(out[0]), torch.from_numpy(out[1]))
        rate = rates.gather(1, arm.unsqueeze(1)).squeeze(1)
        return Outcome(uniform.lt_(rate), (best - rate).clamp_min_(0))

    def true_model(self) -> Tensor:
        return self.index.new_zeros(self.problem.runs)

    def true_theta(self) -> Tensor:
        return self.theta

    def facts(self) -> dict[str, float]:
        """κ is the largest 1/μ̇(a·θ*) over the arms (the median run's); its bound is 1/μ̇(S)."""
        logits = {"kappa": self._largest_logit(), "kappa_bound": self.norm + 1}
        return {name: 2 + 2 * math.cosh(logit) for name, logit in logits.items()}

    def _largest_logit(self) -> float:
        logits = torch.linalg.vecdot(self.arms, self.theta.unsqueeze(1))
        return float(logits.abs().amax(-1).median()) if self.arm_set == "fixed" else self.norm

    def _on_sphere(self, dim: int) -> Tensor:
        return normalize(self.arm_random.normal((*self.arms.shape[:2], dim), self.arms), dim=-1)

    def _in_ball(self, dim: int) -> Tensor:
        lengths = self.arm_random.uniform((*self.arms.shape[:2], 1), self.arms) ** (1 / dim)
        return self._on_sphere(dim) * lengths


class Logistic(Clicks):
    """Simulates clicks whose chance is logistic in the arm's features.

    Arms in the unit ball, and θ* = `norm`·(1, …, 1)/√dim.

    `arm_set` is `fixed` (drawn once for each run), `changing` (drawn each round) or `ball`. With
    `ball`, regret counts against the best point of the whole ball, and a policy searches it
    through `arms` candidates on its surface: half anywhere, half around the arm last played.
    """

    def __init__(
        self,
        dim: int = 2,
        arms: int = 20,
        norm: float = 5.0,
        arm_set: str = "fixed",
        *,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        require_choice("arm_set", arm_set, ("fixed", "changing", "ball"))
        horizon = 3000 if horizon is None else horizon
        super().__init__(diagonal_theta(dim, norm), arms, runs, seed, horizon, dtype)
        self.arm_set = arm_set
        self.arms = self._on_sphere(dim) if arm_set == "ball" else self._in_ball(dim)

    def fixed_clicks(self) -> FixedClicks | None:
        return self.views if self.arm_set == "fixed" else None

    def pay(self, arm: Tensor) -> Outcome:
        outcome = super().pay(arm)
        if self.arm_set == "changing":
            self.arms = self._in_ball(self.arms.shape[-1])
        elif self.arm_set == "ball":
            self.arms = self._candidates(arm)
        return outcome

    def _candidates(self, arm: Tensor) -> Tensor:
        points, near = self._on_sphere(self.arms.shape[-1]), self.problem.arms // 2
        moves = torch.logspace(math.log10(FINEST_MOVE), 0, near, device=points.device).to(points)
        around = self.offer().played(arm).unsqueeze(1) + 0.5 * moves[:, None] * points[:, :near]
        points[:, :near] = normalize(around, dim=-1)
        return points


class RareClicks(Clicks):
    """Simulates clicks that are rare on every arm.

    Arms (1, u)/√2 with u in the unit ball, and θ* = √2·(`intercept`, 1, …, 1).

    The first coordinate sets the usual click rate, μ(`intercept`): under 1% by default.
    """

    def __init__(
        self,
        dim: int = 5,
        arms: int = 50,
        intercept: float = -5.0,
        *,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        require_count("dim", dim, 2, MAX_COLUMNS)
        require_between("intercept", intercept, -MAX_NORM / 2, MAX_NORM / 2)
        theta = torch.tensor([intercept] + [1] * (dim - 1), dtype=torch.float64, device="cpu")
        horizon = 20_000 if horizon is None else horizon
        super().__init__(2**0.5 * theta, arms, runs, seed, horizon, dtype)
        self.arms = torch.nn.functional.pad(self._in_ball(dim - 1), (1, 0), value=1) / 2**0.5

    def fixed_clicks(self) -> FixedClicks:
        return self.views


def diagonal_theta(dim: int, norm: float) -> Tensor:
    require_count("dim", dim, 1, MAX_COLUMNS)
    require_between("norm", norm, 0, MAX_NORM)
    return torch.full((dim,), norm / dim**0.5, dtype=torch.float64, device="cpu")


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

    def pay(self, arm: Tensor) -> Outcome:
        outcome = super().pay(arm)
        self.rounds += 1
        angle = 2 * math.pi * self.rounds / self.period
        self.theta = math.cos(angle) * self.plane[0] + math.sin(angle) * self.plane[1]
        return outcome
