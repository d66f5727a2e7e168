"""Feature maps that are trained on the rewards, in competition with the fixed ones."""

from torchbandits.policies.learned.policy import WithLearnedMaps
from torchbandits.policies.learned.training import Train, train_in_torch

__all__ = ["Train", "WithLearnedMaps", "train_in_torch"]
