"""Exploration by the network's predictions alone: SquareCB and ε-greedy."""

from typing import Any

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_positive
from torchbandits.policies.base import share_best
from torchbandits.policies.neural.policy import NeuralPolicy
from torchbandits.problem import Offer, Problem


class SquareCB(NeuralPolicy):
    """Foster and Rakhlin (2020): an arm `gap` below the best has the chance 1/(K + γ_t·gap).

    K counts the available arms, and γ_t is `rate`·√(Kt). The best arms share what is left. The
    other options are `NeuralPolicy`'s.
    """

    def __init__(self, problem: Problem, rate: float = 10.0, **options: Any) -> None:
        require_positive("rate", rate)
        super().__init__(problem, **options)
        self.rate = rate

    def explore(self, offer: Offer, activations: list[Tensor]) -> Tensor:
        predictions, available = self.predictions(activations), self.uniform(offer) > 0
        predictions = predictions.masked_fill(~available, -torch.inf)
        gaps = predictions.amax(-1, keepdim=True) - predictions
        count = available.sum(-1, keepdim=True).to(gaps)
        chances = 1 / (count + self.rate * (count * (self.rounds + 1)).sqrt() * gaps)
        rest = (1 - chances.sum(-1, keepdim=True)).clamp_min_(0)
        return chances.addcmul_(rest, share_best(predictions, offer))


class EpsilonGreedy(NeuralPolicy):
    """Plays a uniform arm with the chance `epsilon`·t^(−`power`), and else the best predicted one.

    The other options are `NeuralPolicy`'s.
    """

    def __init__(
        self, problem: Problem, epsilon: float = 0.05, power: float = 0.0, **options: Any
    ) -> None:
        require_between("epsilon", epsilon, 0)
        require_between("power", power, 0, 1)
        super().__init__(problem, **options)
        self.epsilon, self.power = epsilon, power

    def explore(self, offer: Offer, activations: list[Tensor]) -> Tensor:
        chance = min(1.0, self.epsilon * (self.rounds + 1) ** -self.power)
        greedy = share_best(self.predictions(activations).clone(), offer)
        return greedy.lerp_(self.uniform(offer), chance)
