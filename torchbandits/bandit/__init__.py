"""The front door for applications."""

from torchbandits.bandit.bandit import Bandit
from torchbandits.bandit.decisions import Decision
from torchbandits.bandit.inputs import UnknownError
from torchbandits.data.database import StoreError

__all__ = ["Bandit", "Decision", "StoreError", "UnknownError"]
