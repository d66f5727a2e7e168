"""Environments offer arms, pay rewards and know the regret."""

from torchbandits.environments.base import Environment, Outcome
from torchbandits.environments.drifting import Drifting
from torchbandits.environments.legendre import Legendre
from torchbandits.environments.logistic import Logistic, RareClicks

__all__ = ["Drifting", "Environment", "Legendre", "Logistic", "Outcome", "RareClicks"]
