"""Environments offer arms, pay rewards and know the regret."""

from torchbandits.environments.base import Environment, Outcome
from torchbandits.environments.catalogue import Catalogue
from torchbandits.environments.datasets import Digits, Images, Rewards, Table, digit_checkpoints
from torchbandits.environments.function import Function
from torchbandits.environments.legendre import Legendre
from torchbandits.environments.logistic import Drifting, Logistic, RareClicks
from torchbandits.environments.replay import Replay
from torchbandits.environments.rows import KnownRewards, Labelled

__all__ = [
    "Catalogue",
    "Digits",
    "Drifting",
    "Environment",
    "Function",
    "Images",
    "KnownRewards",
    "Labelled",
    "Legendre",
    "Logistic",
    "Outcome",
    "RareClicks",
    "Replay",
    "Rewards",
    "Table",
    "digit_checkpoints",
]
