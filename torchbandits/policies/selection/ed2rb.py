"""ED²RB (Dann, Gentile and Pacchiano, 2024): balancing the agents' estimated regrets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_positive
from torchbandits.policies.agents import AgentKind
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration
from torchbandits.policies.selection.base import Selector
from torchbandits.problem import Offer, Problem


class ED2RB(Selector):
    """Follows the agent of least potential φ, which tracks the regret that it is seen to have had.

    It judges agents by the rewards that they earn, so it can choose among exploration rules as
    well as maps. An agent's mean reward over n rounds is bounded to within
    `confidence`·√(ln((n + 1)/δ)/n). Only the agent that was followed learns, as in the paper,
    unless `share` teaches them all. Each reward must come before the next choice. q_t is each
    agent's share of the rounds so far.
    """

    precise = ("counts", "totals", "potentials")
    counts: Tensor  # n, `[runs, agents]`
    totals: Tensor  # of the rewards
    potentials: Tensor  # φ

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        confidence: float = 1.0,
        delta: float = 0.1,
        share: bool = False,
        agents: Sequence[AgentKind] | None = None,
    ) -> None:
        require_positive("confidence", confidence)
        require_between("delta", delta, 1e-12, 1)
        super().__init__(problem, estimator, exploration, agents)
        self.confidence, self.delta, self.share = confidence, delta, share
        self.reward_unit = (problem.norm_bound or 1.0) if problem.noise is not None else 1.0
        for name, first in zip(self.precise, (0.0, 0.0, 1.0), strict=True):
            self.register_buffer(name, self.per_agent(first))

    def following(self) -> Tensor:
        least = self.potentials.argmin(-1, keepdim=True)
        return torch.zeros_like(self.unvisited).scatter_(-1, least, 1)

    def agent_weights(self) -> Tensor:
        counts = self.counts + self.following()
        return (counts / counts.sum(-1, keepdim=True)).to(self.unvisited.dtype)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        followed = self.following() > 0
        self.agents.learn(offer, arm, reward, None if self.share else followed)
        self.counts += followed
        self.totals += followed * reward[:, None] / self.reward_unit
        counts = self.counts.clamp_min(1)
        means = self.totals / counts
        widths = self.confidence * (((counts + 1) / self.delta).log() / counts).sqrt()
        assured = (means - widths).where(self.counts > 0, -torch.inf).amax(-1, keepdim=True)
        regrets = torch.minimum(counts * (assured - means - widths), 2 * self.potentials)
        raised = self.potentials.maximum(counts.sqrt()).maximum(regrets)
        self.potentials.copy_(raised.where(followed, self.potentials))

    def diagnostics(self) -> dict[str, Tensor]:
        return {"agents/visited": (self.counts > 0).sum(-1).to(self.unvisited.dtype)}

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        self.potentials[:, newcomers] = self.potentials[:, veterans].amin(-1, keepdim=True)
