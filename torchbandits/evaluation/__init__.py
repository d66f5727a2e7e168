"""Policies against environments and logs, with no framework."""

from torchbandits.evaluation.hindsight import Hindsight
from torchbandits.evaluation.loop import Simulation, build_policy
from torchbandits.evaluation.off_policy import Estimate, LogWarning, doubly_robust, ips, lift, snips
from torchbandits.evaluation.ranking import Ranking, rank_maps

__all__ = [
    "Estimate",
    "Hindsight",
    "LogWarning",
    "Ranking",
    "Simulation",
    "build_policy",
    "doubly_robust",
    "ips",
    "lift",
    "rank_maps",
    "snips",
]
