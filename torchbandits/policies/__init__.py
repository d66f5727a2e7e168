"""Estimates to choices: exploration rules, agents and selectors."""

from torchbandits.policies.base import Policy, Uniform
from torchbandits.policies.exploration import UCB, Greedy, Thompson

__all__ = ["UCB", "Greedy", "Policy", "Thompson", "Uniform"]
