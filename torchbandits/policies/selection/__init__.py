"""Selectors: policies that weigh one agent for each feature map."""

from torchbandits.policies.selection.base import EqualWeights, Selector
from torchbandits.policies.selection.corral import Corral
from torchbandits.policies.selection.evidence import Evidence

__all__ = ["Corral", "EqualWeights", "Evidence", "Selector"]
