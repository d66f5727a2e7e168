"""Corral (Agarwal et al., 2017): log-barrier mirror descent over agents that learn apart."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchbandits.checks import require_positive
from torchbandits.policies.agents import AgentKind
from torchbandits.policies.base import draw
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration
from torchbandits.policies.selection.base import Selector
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import Randomness

NEWTON_STEPS = 20


class Corral(Selector):
    """Weighs the agents by mirror descent on the rewards that they earn.

    Only the agent that was followed learns. The step size starts at `rate`·√(M/T).
    """

    precise = ("shares", "rates", "thresholds")
    shares: Tensor  # p, `[runs, agents]`
    rates: Tensor  # η
    thresholds: Tensor  # ρ

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        rate: float = 1.0,
        agents: Sequence[AgentKind] | None = None,
    ) -> None:
        require_positive("rate", rate)
        if problem.horizon is None:
            raise ValueError("corral needs to know the horizon; evidence and alexp do not")
        super().__init__(problem, estimator, exploration, agents)
        models, self.horizon = self.agents.shape[1], max(problem.horizon, 2)
        self.random = Randomness(problem.seed, "corral")
        self.register_buffer("shares", self.per_agent(1 / models))
        self.register_buffer("rates", self.per_agent(rate * math.sqrt(models / self.horizon)))
        self.register_buffer("thresholds", self.per_agent(2.0 * models))

    def agent_weights(self) -> Tensor:
        return self._smoothed().to(self.unvisited.dtype)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        smoothed = self._smoothed()
        followed = self._followed(offer, arm, smoothed)
        self.agents.learn(offer, arm, reward, followed)
        self.shares.copy_(
            barrier_step(self.shares, self.rates, followed * self._loss(reward)[:, None] / smoothed)
        )
        inverse = 1 / self._smoothed()
        starved = inverse > self.thresholds
        self.thresholds.copy_(torch.where(starved, 2 * inverse, self.thresholds))
        self.rates.mul_(math.exp(1 / math.log(self.horizon)) ** starved.double())

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        self.shares[:, newcomers] = self.shares[:, veterans].amax(-1, keepdim=True)
        self.shares /= self.shares.sum(-1, keepdim=True)

    def _smoothed(self) -> Tensor:
        """p̄"""
        return self.shares * (1 - 1 / self.horizon) + 1 / (self.horizon * self.shares.shape[-1])

    def _followed(self, offer: Offer, arm: Tensor, smoothed: Tensor) -> Tensor:
        """Mark one agent of each run, `[runs, agents]`.

        Drawing the agent given the arm has the same law as drawing the arm given the agent.
        Where no agent would have played the arm, the draw is from p̄.
        """
        chances = torch.empty_like(smoothed)
        for runs, agents, plays in self.agents.all_plays(offer):
            played = plays.take_along_dim(arm[runs, None, None], -1).squeeze(-1)
            chances[runs, agents] = played.to(chances)
        agent = draw(smoothed * (chances + 1e-12), self.random)
        return torch.arange(smoothed.shape[-1], device=arm.device) == agent[:, None]

    def _loss(self, reward: Tensor) -> Tensor:
        """On [0, 1]. Real rewards are taken to lie within ±S."""
        if self.problem.reward == "binary":
            return 1 - reward
        return ((1 - reward / (self.problem.norm_bound or 1.0)) / 2).clamp(0, 1)


def barrier_step(shares: Tensor, rates: Tensor, losses: Tensor) -> Tensor:
    """1/p ← 1/p + η(loss − ν), with ν such that p sums to 1. All are `[runs, agents]`."""
    inverse = 1 / shares + rates * losses
    # Here one share is 1, so Σp ≥ 1. Newton steps on the concave 1/Σp then fall to the root.
    level = ((inverse - 1) / rates).amin(-1, keepdim=True)
    for _ in range(NEWTON_STEPS):
        moved = 1 / (inverse - rates * level)
        total = moved.sum(-1, keepdim=True)
        level = level - total * (total - 1) / (rates * moved.square()).sum(-1, keepdim=True)
    moved = 1 / (inverse - rates * level)
    return moved / moved.sum(-1, keepdim=True)
