"""The interface of every environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from torchbandits.checks import require_affordable, require_between, require_count
from torchbandits.problem import FixedClicks, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.state import Stateful

Preferences = Callable[[Offer], Tensor | None]  # a policy's method of that name


class Outcome(NamedTuple):
    """What an environment pays in one round, and the regret of that round.

    Both are `[runs]`, but a slate has a reward for each slot.

    Regret is by expected reward, and the policy never sees it.
    """

    reward: Tensor
    regret: Tensor


class SlateRules(NamedTuple):
    """How many arms a round plays, what each costs, and the highest mean cost of a decision."""

    slate: int = 1
    costs: Sequence[float] | None = None
    budget: float | None = None

    @classmethod
    def of(cls, arms: int, slate: int, costs: Any = None, budget: Any = None) -> Self:
        require_count("`slate`", slate, most=arms)
        if (costs is None) != (budget is None):
            raise ValueError("`costs` and `budget` need each other: set both, or neither")
        if costs is None:
            return cls(slate)
        if not isinstance(costs, Sequence) or len(costs) != arms:
            raise ValueError(
                f"`costs` must hold a number for each of {arms:,} arms, not {costs!r:.60}"
            )
        for cost in costs:
            require_between("each of `costs`", cost, 0)
        require_between("`budget`", budget, 0)
        require_affordable(budget, sum(sorted(costs)[:slate]) / slate)
        return cls(slate, list(costs), budget)


class Environment(Stateful, ABC):
    """Offers arms and pays rewards, in `runs` independent runs.

    A constructor takes its own options and the keywords `runs`, `seed`, `horizon` (None for its
    default) and `dtype`; one that takes a user's feature maps has `features` too. It builds on
    the CPU. Its random draws never depend on the arms played, so that one seed gives every
    policy the same problems and noise.
    """

    problem: Problem  # with the horizon filled in
    rules = SlateRules()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "fixed_clicks" not in vars(cls):  # a subclass may move what its parent kept still
            cls.fixed_clicks = Environment.fixed_clicks  # type: ignore[method-assign]

    def register_fixed(self, **tensors: Tensor | None) -> None:
        """Buffers that follow from the seed and the data, so that no checkpoint holds them."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    @abstractmethod
    def offer(self) -> Offer:
        """This round's arms."""

    def refine(self, preferences: Preferences) -> None:
        """Before a round, where actions are continuous: seek those that the policy would pick."""

    def agree(self, choose: Callable[[Offer], Tensor]) -> tuple[Offer, Tensor]:
        """This round's offer and the arms chosen from it. A log may ask for several choices."""
        offer = self.offer()
        return offer, choose(offer)

    @abstractmethod
    def pay(self, arm: Tensor) -> Outcome:
        """Play `arm` and move on. It is `[runs]`, or with a slate or a budget `[runs, slate]`."""

    def in_slot(self, offer: Offer, slot: int) -> Offer:
        """`offer` as the reward of that slot is to be learned from it."""
        return offer

    def fixed_clicks(self) -> FixedClicks | None:
        """If arms and click rates never change, what a policy needs to play many rounds at once.

        This is not inherited.
        """
        return None

    def true_model(self) -> Tensor | None:
        """The index of each run's true feature map, `[runs]`, if there is one."""
        return None

    def true_theta(self) -> Tensor | None:
        """θ* over the offer's columns, `[runs, columns]`, if there is one."""
        return None

    def facts(self) -> dict[str, float]:
        """Figures that describe the problem, for a job's summary."""
        return {}


def drawn_reward(mean: Tensor, noise: float | None, random: Randomness) -> Tensor:
    """`mean` with Gaussian noise of that deviation, or with None a click of that chance."""
    if noise is None:
        return (random.uniform(mean.shape, mean) < mean).to(mean.dtype)
    return mean.add(random.normal(mean.shape, mean), alpha=noise)
