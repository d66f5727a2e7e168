"""Many rounds in one kernel, where nothing between them needs Python."""

from torch import Tensor

from torchbandits.environments.base import Environment
from torchbandits.environments.logistic import Clicks
from torchbandits.policies import Policy
from torchbandits.problem import FixedClicks
from torchbandits.randomness import Randomness


def play_stretch(
    policy: Policy,
    environment: Environment,
    random: Randomness,
    regret: Tensor,
    most: int,
    held: Tensor | None,
) -> Tensor | None:
    """`Simulation.advance` for one UCB ECOLog agent on fixed arms, and None for any other."""
    if not (isinstance(environment, Clicks) and environment.stands_still):
        return None
    clicks = FixedClicks(
        environment.offer(), *environment.rates(), environment.theta, environment.click_random
    )
    return policy.play_rounds(clicks, random, regret, most, held)
