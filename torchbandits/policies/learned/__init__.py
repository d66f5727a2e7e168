"""Feature maps that are trained on the rewards, in competition with the fixed ones."""

from torchbandits.policies.learned.learner import Train
from torchbandits.policies.learned.policy import WithLearnedMaps

__all__ = ["Train", "WithLearnedMaps"]
