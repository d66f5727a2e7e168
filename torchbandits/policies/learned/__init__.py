"""Feature maps that are trained on the rewards, in competition with the fixed ones."""

from torchbandits.policies.learned.policy import WithLearnedMaps
from torchbandits.policies.learned.trained_map import Train

__all__ = ["Train", "WithLearnedMaps"]
