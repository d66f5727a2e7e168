"""What all selectors share: agents, and weights q_t over them."""

from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from torchbandits.policies.agents import AgentKind, AgentPolicy, Agents
from torchbandits.policies.base import Round
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration
from torchbandits.problem import Offer, Problem
from torchbandits.reindexing import Change, Reindex, inherit_state


class Selector(AgentPolicy):
    """Follows agent j with probability q_j. Here q stays equal, and subclasses learn it.

    There is one agent on each map, unless `agents` lists other kinds.
    """

    unvisited: Tensor  # the chance that each agent has never been the one followed

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        agents: Sequence[AgentKind] | None = None,
    ) -> None:
        super().__init__(problem)
        self.agents = Agents(problem, estimator, exploration, agents)
        self.register_buffer("unvisited", self.per_agent(1.0, problem.dtype))

    def per_agent(self, value: float, dtype: torch.dtype = torch.float64) -> Tensor:
        """New state, `[runs, agents]`."""
        return torch.full(self.agents.shape, value, dtype=dtype, device="cpu")

    def agent_weights(self) -> Tensor:
        """q over the agents, `[runs, agents]`."""
        return torch.full_like(self.unvisited, 1 / self.agents.shape[1])

    def weights(self) -> Tensor:
        return self.agents.by_map(self.agent_weights())

    def following(self) -> Tensor:
        # Where maps and agents are the same, a subclass may have set q by overriding `weights`.
        return self.weights() if self.agents.one_on_each_map else self.agent_weights()

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.agents.learn(offer, arm, reward)

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        followed = Selector.following(self)
        super().update(offer, arm, reward)
        self.unvisited.addcmul_(self.unvisited, followed, value=-1)

    def diagnostics(self) -> dict[str, Tensor]:
        return {"agents/visited": (1 - self.unvisited).sum(-1)}

    def inherit(self, old: Self, change: Change) -> None:
        agents = Reindex.between(old.agents.names, self.agents.names)
        inherit_state(self, old, change, agents)
        if change.trainees is not None:
            self.agents.take_over(change.trainees.agents, change.arms)
        if change.maps.changes and agents.target:
            self.admit(agents.added, agents.target)

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        """Start new agents level with the leader: they answer for no reward before their time."""

    @torch.no_grad()
    def train_newcomers(self, trainees: Self, rounds: Iterable[Round]) -> None:
        for offer, arm, reward in rounds:
            reward = reward if self.units is None else self.units.convert(reward)
            trainees.agents.learn(offer, arm, reward.to(offer.columns.dtype))

    def renew_maps(self, trainees: Self, rounds: Iterable[Round]) -> None:
        self.train_newcomers(trainees, rounds)
        self.agents.take_over(trainees.agents, Reindex.unchanged(self.problem.arms))


def without_negligible(weights: Tensor, share: float) -> Tensor:
    """`[runs, agents]`, with exactly 0 below `share` of the top weight, and a sum of 1 again."""
    weights = weights * (weights >= share * weights.amax(-1, keepdim=True))
    return weights.div_(weights.sum(-1, keepdim=True))


class EqualWeights(Selector):
    """The same agents with no selection: the baseline that shows what selecting is worth."""
