"""The bare loop of a policy against an environment."""

import numpy as np
import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_finite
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
        self._checked: Offer | None = None
        self.register_buffer("regret", torch.zeros(problem.runs, dtype=torch.float64, device="cpu"))

    def choose(self, offer: Offer) -> Tensor:
        if offer is not self._checked:
            _check_offer(offer)
            self._checked = offer
        return draw(self.policy.distribution(offer), self.random)

    def round(self) -> Outcome:
        self.environment.refine(self.policy.preferences)
        offer, arm = self.environment.agree(self.choose)
        outcome = self.environment.pay(arm)
        _check_on_cpu("the environment's reward", outcome.reward)
        self.policy.update(offer, arm, outcome.reward)
        self.regret.add_(outcome.regret)
        return outcome

    @torch.no_grad()
    def play(self, rounds: int) -> Tensor:
        """Play on, and return each run's cumulative regret, `[runs]`."""
        for _ in range(rounds):
            self.round()
        return self.regret.clone()


def _check_offer(offer: Offer) -> None:
    _check_on_cpu("the environment's offer", offer.columns)
    available = offer.available
    if available is not None and available.is_cpu and not available.any(-1).all():
        raise ValueError("the environment's offer leaves a run with no available arm")


def _check_on_cpu(name: str, values: Tensor) -> None:
    """Reading a value would stall a GPU. NumPy's test takes a fraction of the time of torch's."""
    passed = kernels.applies(values) and np.isfinite(values.numpy()).all()
    if values.is_cpu and not passed:
        require_finite(name, values)
