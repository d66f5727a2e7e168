"""What a bandit's log holds of each rewarded decision."""

import time
from collections.abc import Collection, Iterable
from pathlib import Path

from torchbandits.bandit.pending import Ticket
from torchbandits.data.csv_log import LogRow, LogWriter

MOST_LISTED = 100  # arms on offer; more are only counted, so rows do not grow with a catalogue

Rewarded = tuple[str, Ticket, float]  # an id, its decision and its reward


class DecisionLog:
    def __init__(self, path: str | Path) -> None:
        self.writer = LogWriter(path)
        self.earlier: dict[str, float] = {}

    def recall(self, pending: Collection[str]) -> None:
        """Find those that were rewarded after the last save, so that none is logged twice."""
        self.earlier = self.writer.file.rewards_of(pending)

    def write(self, rewarded: Iterable[Rewarded]) -> None:
        """All of them, or none if it raises."""
        now = time.time()
        rewarded = (each for each in rewarded if each[0] not in self.earlier)
        self.writer.write([log_row(*each, now) for each in rewarded])


def log_row(id: str, ticket: Ticket, reward: float, rewarded: float) -> LogRow:
    is_listed = len(ticket.offered) <= MOST_LISTED
    is_image = hasattr(ticket.features, "getbands")
    return LogRow(
        id=id,
        arm=ticket.arm,
        propensity=ticket.propensity,
        reward=reward,
        context=ticket.context,
        available=ticket.offer_size or (ticket.offered if is_listed else len(ticket.offered)),
        decided=ticket.time,
        rewarded=rewarded,
        slate=ticket.slate,
        slot=ticket.slot,
        cost=ticket.cost,
        arm_features=None if is_image else ticket.features,
    )
