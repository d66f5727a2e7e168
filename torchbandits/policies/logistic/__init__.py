"""Policies for click rewards: ECOLog agents, and the baselines that they are compared with."""

from torchbandits.policies.ecolog import ecolog
from torchbandits.policies.logistic.agents import ofu_ecolog, ts_ecolog

__all__ = ["ecolog", "ofu_ecolog", "ts_ecolog"]
