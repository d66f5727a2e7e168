"""Noticing that only clicks are reported, from which every arm would seem to earn 1."""

import warnings

from torchbandits.bandit.learning.history import History
from torchbandits.bandit.pending import Pending
from torchbandits.bandit.settings import Settings

CHECKED_AT = frozenset(2**power for power in range(6, 20))  # rewards
FEWEST = 32  # remembered rewards from which to judge

ONLY_CLICKS = (
    "every reward has been 1, and many decisions have got none, so every arm will score near 1. "
    "Report a 0 for each decision that gets no click, or pass expire_after=SECONDS and "
    "expired_reward=0"
)


def check_for_only_clicks(
    rewards: int, settings: Settings, history: History, pending: Pending
) -> None:
    """A bandit that is always right also gets only ones, but few of its decisions lack a reward."""
    if settings.expire_after is not None and settings.expired_reward is not None:
        return
    are_ones = len(history.memory) >= FEWEST and all(each.reward == 1 for each in history.memory)
    if are_ones and len(pending.ids) - rewards >= rewards / 2:
        warnings.warn(ONLY_CLICKS, stacklevel=2)
