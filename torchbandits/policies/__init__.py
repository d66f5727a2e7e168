"""Estimates to choices: exploration rules, agents and selectors."""

from torchbandits.policies.agents import AgentKind
from torchbandits.policies.base import Answer, Policy, Uniform
from torchbandits.policies.defaults import default_estimator, ridge
from torchbandits.policies.exploration import UCB, Greedy, Thompson
from torchbandits.policies.single import Oracle, SingleAgent

__all__ = [
    "UCB",
    "AgentKind",
    "Answer",
    "Greedy",
    "Oracle",
    "Policy",
    "SingleAgent",
    "Thompson",
    "Uniform",
    "default_estimator",
    "ridge",
]
