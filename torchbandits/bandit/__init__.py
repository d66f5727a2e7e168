"""The front door for applications."""

from torchbandits.bandit.bandit import Bandit
from torchbandits.bandit.decisions import Decision
from torchbandits.bandit.errors import UnknownError

__all__ = ["Bandit", "Decision", "UnknownError"]
