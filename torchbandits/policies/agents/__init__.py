"""Agents: each is a feature map, an estimator with its prior, and an exploration rule."""

from torchbandits.policies.agents.agents import Agents
from torchbandits.policies.agents.block import AgentKind, Block
from torchbandits.policies.agents.policy import AgentPolicy

__all__ = ["AgentKind", "AgentPolicy", "Agents", "Block"]
