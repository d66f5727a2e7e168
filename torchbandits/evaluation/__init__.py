"""Policies against environments and logs, with no framework."""

from torchbandits.evaluation.loop import Simulation

__all__ = ["Simulation"]
