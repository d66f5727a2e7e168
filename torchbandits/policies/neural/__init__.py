"""The neural baselines: one network predicts the rewards, and a rule explores around it."""

from torchbandits.policies.neural.gaps import EpsilonGreedy, SquareCB
from torchbandits.policies.neural.gradients import NeuralTS, NeuralUCB
from torchbandits.policies.neural.policy import NeuralPolicy

__all__ = ["EpsilonGreedy", "NeuralPolicy", "NeuralTS", "NeuralUCB", "SquareCB"]
