"""Estimates to choices: exploration rules, agents and selectors."""

from torchbandits.policies.base import Policy, Uniform
from torchbandits.policies.defaults import default_estimator, ridge
from torchbandits.policies.exploration import UCB, Greedy, Thompson
from torchbandits.policies.single import Oracle, SingleAgent

__all__ = [
    "UCB",
    "Greedy",
    "Oracle",
    "Policy",
    "SingleAgent",
    "Thompson",
    "Uniform",
    "default_estimator",
    "ridge",
]
