"""Stacking: one prediction from all agents, and exploration that calibrates itself."""

from torchbandits.policies.selection.stacking.agents import NO_CONTEXT
from torchbandits.policies.selection.stacking.policy import Stacking

__all__ = ["NO_CONTEXT", "Stacking"]
