"""Rewards that are a function of a context and an action, with finite or continuous actions."""

from torchbandits.environments.function.environment import Function

__all__ = ["Function"]
