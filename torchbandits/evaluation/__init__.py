"""Policies against environments and logs, with no framework."""

from torchbandits.evaluation.loop import Simulation
from torchbandits.evaluation.setup import build_policy

__all__ = ["Simulation", "build_policy"]
