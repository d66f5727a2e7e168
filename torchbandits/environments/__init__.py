"""Environments offer arms, pay rewards and know the regret."""

from torchbandits.environments.base import Environment, Outcome
from torchbandits.environments.legendre import Legendre

__all__ = ["Environment", "Legendre", "Outcome"]
