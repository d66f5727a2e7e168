"""Selectors: policies that weigh one agent for each feature map."""

from torchbandits.policies.selection.alexp import ALEXP
from torchbandits.policies.selection.base import EqualWeights, Selector
from torchbandits.policies.selection.baselines import (
    ED2RB,
    Corral,
    ExploreThenCommit,
    ExploreThenSelect,
)
from torchbandits.policies.selection.evidence import Evidence
from torchbandits.policies.selection.lasso_model import Decay, TheoremPenalty
from torchbandits.policies.selection.stacking import Stacking

__all__ = [
    "ALEXP",
    "ED2RB",
    "Corral",
    "Decay",
    "EqualWeights",
    "Evidence",
    "ExploreThenCommit",
    "ExploreThenSelect",
    "Selector",
    "Stacking",
    "TheoremPenalty",
]
