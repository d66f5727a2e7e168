"""The interface of every environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from torchbandits.problem import Offer, Problem
from torchbandits.state import Stateful

Preferences = Callable[[Offer], Tensor | None]  # a policy's method of that name


class Outcome(NamedTuple):
    """Both are `[runs]`. Regret is by expected reward, and the policy never sees it."""

    reward: Tensor
    regret: Tensor


class Environment(Stateful, ABC):
    """Offers arms and pays rewards, in `runs` independent runs.

    A constructor takes its own options and the keywords `runs`, `seed`, `horizon` (None for its
    default) and `dtype`; one that takes a user's feature maps has `features` too. It builds on
    the CPU. Its random draws never depend on the arms played, so that one seed gives every
    policy the same problems and noise.
    """

    problem: Problem  # with the horizon filled in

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
        """Play `arm`, `[runs]`, and move on to the next round."""

    def true_model(self) -> Tensor | None:
        """The index of each run's true feature map, `[runs]`, if there is one."""
        return None

    def true_theta(self) -> Tensor | None:
        """θ* over the offer's columns, `[runs, columns]`, if there is one."""
        return None

    def facts(self) -> dict[str, float]:
        """Figures that describe the problem, for a job's summary."""
        return {}
