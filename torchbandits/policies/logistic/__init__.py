"""Policies for click rewards: ECOLog agents, and the baselines that they are compared with."""

from torchbandits.policies.ecolog import ecolog
from torchbandits.policies.logistic.agents import ofu_ecolog, ts_ecolog
from torchbandits.policies.logistic.likelihood import GLMUCB, LogUCB, OFULogR
from torchbandits.policies.logistic.newton import GLOC, OL2M

__all__ = ["GLMUCB", "GLOC", "OL2M", "LogUCB", "OFULogR", "ecolog", "ofu_ecolog", "ts_ecolog"]
