"""Choosing several arms in a round of a simulation, and keeping their cost to a budget."""

import torch
from torch import Tensor

from torchbandits.environments.base import SlateRules
from torchbandits.policies.base import Policy, draw
from torchbandits.policies.budget import Pacer, values_of
from torchbandits.problem import Offer
from torchbandits.randomness import Randomness
from torchbandits.state import Stateful


class Slates(Stateful):
    """Fills the slots in order, each from the policy's distribution over the arms that are left."""

    precise = ("costs",)
    costs: Tensor  # `[1, arms]`

    def __init__(self, rules: SlateRules, runs: int, arms: int) -> None:
        super().__init__()
        self.size, self.shape = rules.slate, (runs, arms)
        self.pacer = None if rules.budget is None else Pacer(rules.budget, runs)
        costs = torch.tensor([rules.costs or [0] * arms], dtype=torch.float64, device="cpu")
        self.register_buffer("costs", costs, persistent=False)

    def choose(
        self, policy: Policy, offer: Offer, random: Randomness
    ) -> list[tuple[Offer, Tensor]]:
        """For each slot, the offer from which it was filled and the arms drawn, `[runs]`."""
        left = self.costs.new_ones(self.shape, dtype=torch.bool)
        left, slots = left if offer.available is None else left & offer.available, []
        for _ in range(self.size):
            rest = Offer(offer.columns, offer.index, left)
            if self.pacer is not None:
                rest = Offer(offer.columns, offer.index, self._worthwhile(self.pacer, policy, rest))
            arm = draw(policy.distribution(rest), random)
            if self.pacer is not None:
                self.pacer.charge(self.costs[0, arm])
            slots.append((rest, arm))
            left = left.scatter(1, arm[:, None], False)
        return slots

    def diagnostics(self) -> dict[str, Tensor]:
        if (pacer := self.pacer) is None:
            return {}
        return {"budget/mean_cost": pacer.mean_cost, "budget/price": pacer.price}

    def _worthwhile(self, pacer: Pacer, policy: Policy, offer: Offer) -> Tensor:
        assert offer.available is not None
        costs, (_, scores, lows, highs, *_) = self.costs.expand(self.shape), policy.answer(offer)
        if scores is None or lows is None or highs is None:
            return pacer.narrow(torch.zeros_like(costs), costs, offer.available)[1]
        return pacer.narrow(
            values_of(scores, lows, highs, offer.available), costs, offer.available
        )[1]
