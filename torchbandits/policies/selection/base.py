"""What all selectors share: agents, and weights q_t over them."""

import torch
from torch import Tensor

from torchbandits.policies.agents import Agents
from torchbandits.policies.base import Policy
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration
from torchbandits.problem import Offer, Problem


class Selector(Policy):
    """Follows agent j with probability q_j. Here q stays equal, and subclasses learn it."""

    unvisited: Tensor

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
    ) -> None:
        super().__init__(problem)
        self.agents = Agents(problem, estimator, exploration)
        # The chance that each agent has never been the one followed.
        self.register_buffer("unvisited", self.per_agent(1.0, problem.dtype))

    def per_agent(self, value: float, dtype: torch.dtype = torch.float64) -> Tensor:
        """New state, `[runs, models]`."""
        return torch.full(self.agents.shape, value, dtype=dtype, device="cpu")

    def weights(self) -> Tensor:
        return torch.full_like(self.unvisited, 1 / self.problem.layout.models)

    def distribution(self, offer: Offer) -> Tensor:
        return self.agents.average(self.agents.plays, offer, self.weights())

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.agents.learn(offer, arm, reward)

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        if self.rounds == 0 or self.problem.layout.models > 1:
            self.unvisited.addcmul_(self.unvisited, self.weights(), value=-1)
        super().update(offer, arm, reward)

    def diagnostics(self) -> dict[str, Tensor]:
        return {"agents/visited": (1 - self.unvisited).sum(-1)}

    def compile_rounds(self) -> None:
        self.agents.compile_rounds()


class EqualWeights(Selector):
    """The same agents with no selection: the baseline that shows what selecting is worth."""
