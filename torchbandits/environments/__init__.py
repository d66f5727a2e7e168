"""Environments offer arms, pay rewards and know the regret."""

from torchbandits.environments.base import Environment, Outcome

__all__ = ["Environment", "Outcome"]
