"""The bare loop of a policy against an environment."""

import torch
from torch import Tensor

from torchbandits.environments.base import Environment, Outcome
from torchbandits.policies.base import Policy, draw
from torchbandits.problem import Offer
from torchbandits.randomness import Randomness
from torchbandits.state import Stateful


class Simulation(Stateful):
    """A policy, an environment and the regret so far: all that a checkpoint must hold."""

    precise = ("regret",)
    regret: Tensor

    def __init__(self, policy: Policy, environment: Environment) -> None:
        super().__init__()
        self.policy, self.environment = policy, environment
        problem = environment.problem
        self.random = Randomness(problem.seed, "arms")
        self.register_buffer("regret", torch.zeros(problem.runs, dtype=torch.float64, device="cpu"))

    def choose(self, offer: Offer) -> Tensor:
        return draw(self.policy.distribution(offer), self.random)

    def round(self) -> Outcome:
        offer, arm = self.environment.agree(self.choose)
        outcome = self.environment.pay(arm)
        self.policy.update(offer, arm, outcome.reward)
        self.regret.add_(outcome.regret)
        return outcome

    @torch.no_grad()
    def play(self, rounds: int) -> Tensor:
        """Play on, and return each run's cumulative regret, `[runs]`."""
        for _ in range(rounds):
            self.round()
        return self.regret.clone()
