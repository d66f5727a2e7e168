"""The bare loop of a policy against an environment."""

import numpy as np
import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_finite
from torchbandits.environments.base import Environment, Outcome, Terms
from torchbandits.evaluation.slates import Slates
from torchbandits.evaluation.stretches import play_stretch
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
        terms = environment.terms
        self.slates = None if terms == Terms() else Slates(terms, problem.runs, problem.arms)
        self._checked: Offer | None = None
        self.register_buffer("regret", torch.zeros(problem.runs, dtype=torch.float64, device="cpu"))

    def choose(self, offer: Offer) -> Tensor:
        if offer is not self._checked:
            _check_offer(offer)
            self._checked = offer
        return draw(self.policy.distribution(offer), self.random)

    def round(self) -> Outcome:
        self.environment.refine(self.policy.preferences)
        if self.slates is not None:
            return self._round_of(self.slates)
        offer, arm = self.environment.agree(self.choose)
        outcome = self.environment.pay(arm)
        _check_on_cpu("the environment's reward", outcome.reward)
        self.policy.update(offer, arm, outcome.reward)
        _add(self.regret, outcome.regret)
        return outcome

    def advance(self, most: int, held: Tensor | None = None) -> Tensor:
        """Play from 1 to `most` rounds. Returns the regret so far after each, `[rounds, runs]`.

        `held`, `[runs]`, is cleared where a certified set misses θ* between those rounds.
        """
        if type(self) is Simulation and self.slates is None:
            parts = self.policy, self.environment, self.random, self.regret
            if (regrets := play_stretch(*parts, most, held)) is not None:
                return regrets
        self.round()
        return self.regret[None].clone()

    def _round_of(self, slates: Slates) -> Outcome:
        environment = self.environment
        _check_offer(offer := environment.offer())
        slots = slates.choose(self.policy, offer, self.random)
        outcome = environment.pay(torch.stack([arm for _, arm in slots], -1))
        _check_on_cpu("the environment's reward", outcome.reward)
        for slot, ((rest, arm), reward) in enumerate(zip(slots, outcome.reward.T, strict=True)):
            self.policy.update(environment.in_slot(rest, slot), arm, reward.contiguous())
        _add(self.regret, outcome.regret)
        return outcome

    def diagnostics(self) -> dict[str, Tensor]:
        """The policy's figures, and the budget's."""
        return self.policy.diagnostics() | (
            {} if self.slates is None else self.slates.diagnostics()
        )

    @torch.no_grad()
    def play(self, rounds: int) -> Tensor:
        """Play on, and return each run's cumulative regret, `[runs]`."""
        while rounds > 0:
            rounds -= len(self.advance(rounds))
        return self.regret.clone()


def _add(total: Tensor, values: Tensor) -> None:
    """NumPy adds across dtypes in a fraction of torch's time."""
    if kernels.applies(total, values):
        in_place = total.numpy()
        in_place += values.numpy()
    else:
        total.add_(values)


def _check_offer(offer: Offer) -> None:
    _check_on_cpu("the environment's offer", offer.columns)
    available = offer.available
    if available is not None and available.is_cpu and not available.any(-1).all():
        raise ValueError("the environment's offer leaves a run with no available arm")


def _check_on_cpu(name: str, values: Tensor) -> None:
    """Reading a value would stall a GPU. NumPy's test takes a fraction of the time of torch's."""
    passed = kernels.applies(values) and np.isfinite(values.numpy()).all()
    if not passed and values.is_cpu:
        require_finite(name, values)
