"""Holding the mean cost of decisions to a budget, whatever the policy."""

import torch
from torch import Tensor

from torchbandits.state import Stateful

LEAST_RESERVE, MOST_RESERVE = 2.0, 16.0  # deviations of a cost; it grows with √decisions
HIGHEST_LEVEL = 6.0  # a price of 400 spreads
MEMORY = 256  # decisions, of the running means
ROUNDING = 1e-9


class Pacer(Stateful):
    """Puts a price λ on cost, and lets a policy choose among the arms that are worth theirs.

    Each decision adds `budget` to the `credit`, and takes its cost. λ rises while the credit is
    under a small reserve, and falls while it is over. Its unit is the usual `spread` of an offer's
    values for each `deviation` of its costs, so the units of neither matter.

    `costs`, `values` and masks are `[runs, arms]`, and the state is `[runs]`.
    """

    counters = ("decisions",)
    precise = ("credit", "level", "spread", "deviation")
    credit: Tensor
    level: Tensor  # the lasting part of log(1 + λ)
    spread: Tensor
    deviation: Tensor

    def __init__(self, budget: float, runs: int = 1) -> None:
        super().__init__()
        self.budget, self.decisions = budget, 0
        for name in self.precise:
            self.register_buffer(name, torch.zeros(runs, dtype=torch.float64, device="cpu"))

    @property
    def price(self) -> Tensor:
        """λ, in reward for each unit of cost."""
        level = (self.level + self._shortfall() / (2 * self._reserve)).clamp(0, HIGHEST_LEVEL)
        return level.expm1() * self.spread.clamp_min(ROUNDING) / self._unit()

    @property
    def mean_cost(self) -> Tensor:
        return (self.budget * self.decisions - self.credit) / max(self.decisions, 1)

    def narrow(self, values: Tensor, costs: Tensor, available: Tensor) -> tuple[Tensor, Tensor]:
        """The most that may be spent now, `[runs]`, and the arms that a policy may choose from.

        The limit keeps the mean cost within the budget, unless even the cheapest arm is above it.
        Of the arms within it, those are left that cost no more than the one with the best
        value − λ·cost. A policy that plays the best value then plays that arm, and any other keeps
        its own rule. While λ is 0 the budget is slack, and all within the limit are left.
        """
        self._observe(values, costs, available)
        cheapest = costs.where(available, torch.inf).amin(-1)
        limit = (self.credit + self.budget * (1 + ROUNDING)).maximum(cheapest)
        affordable = available & (costs <= limit[:, None])
        price = self.price[:, None]
        net = (values - price * costs).where(affordable, -torch.inf)
        ceiling = costs.where(net >= net.amax(-1, keepdim=True), 0).amax(-1, keepdim=True)
        return limit, affordable & ((costs <= ceiling) | (price == 0))

    def _observe(self, values: Tensor, costs: Tensor, available: Tensor) -> None:
        """Count an offer into the units. No cost with this mean and range deviates by more."""
        (low, high), (cheapest, dearest) = _ends(values, available), _ends(costs, available)
        variance = (self.budget - cheapest).clamp_min(0) * (dearest - self.budget).clamp_min(0)
        rate = 1 / min(self.decisions + 1, MEMORY)
        self.spread.lerp_(high - low, rate)
        self.deviation.lerp_(variance.sqrt(), rate)

    def charge(self, cost: Tensor) -> None:
        self.credit += self.budget - cost
        self.decisions += 1
        # With this gain the credit settles on the reserve without swinging past it.
        self.level.add_(self._shortfall() / (4 * self._reserve) ** 2).clamp_(0, HIGHEST_LEVEL)

    @property
    def _reserve(self) -> float:
        return min(max(self.decisions**0.5 / 2, LEAST_RESERVE), MOST_RESERVE)

    def _unit(self) -> Tensor:
        return self.deviation.clamp_min(self.budget / 100 or ROUNDING)

    def _shortfall(self) -> Tensor:
        reserve = self._reserve
        return (reserve - self.credit / self._unit()).clamp(-reserve, reserve)


def values_of(scores: Tensor, lows: Tensor, highs: Tensor, available: Tensor) -> Tensor:
    """Hopeful estimates, so that a dear arm is still explored. Either bound may have been cut.

    Each is half a deviation above its score. An arm that is far less known than another is raised
    toward the best by up to two more, since its score is mostly the prior's.
    """
    deviations = (highs - scores).maximum(scores - lows).double().nan_to_num(0, 0) / 2
    least, best = _ends(deviations, available)[0], _ends(scores.double(), available)[1]
    unknown = 1 - (least[:, None] / deviations).nan_to_num(1).clamp_max(1).square()
    return scores + deviations / 2 + unknown * (best[:, None] - scores).minimum(2 * deviations)


def _ends(values: Tensor, available: Tensor) -> tuple[Tensor, Tensor]:
    return values.where(available, torch.inf).amin(-1), values.where(available, -torch.inf).amax(-1)
