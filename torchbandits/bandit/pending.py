"""Decisions that wait for their rewards."""

import time
import zlib
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from torchbandits.bandit.errors import UnknownError
from torchbandits.bandit.inputs.arms import Arm, Names
from torchbandits.bandit.inputs.contexts import Context, ContextCodec
from torchbandits.bandit.settings import Settings

KEPT, KEPT_BYTES = 4_096, 2**25  # limits on the columns that are kept


class Ticket(NamedTuple):
    """All that is needed to learn from a decision and to log it."""

    context: Context
    arm: Arm
    propensity: float
    offered: Names
    time: float  # on the wall clock, which a restart does not reset


class Pending:
    """Tickets by id, oldest first.

    The latest decisions' `columns` are kept, so that a reward that comes soon does not run the
    maps again. They hold for one `version` of the features.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tickets: OrderedDict[str, Ticket] = OrderedDict()
        self.issued = 0
        self.columns: OrderedDict[str, np.ndarray] = OrderedDict()
        self.version = 0

    def issue(self, context: Context, arm: Arm, propensity: float, offered: Names) -> str:
        """An id is a serial number and a checksum of the decision.

        A bandit loaded from an old file counts the lost decisions' numbers again. The checksum
        keeps their rewards from being taken for those of the new ones.
        """
        checksum = zlib.crc32(f"({self.settings.seed!a}, {arm!a})".encode(), _checksum(context))
        id = f"{self.issued}-{checksum:08x}"
        self.tickets[id] = Ticket(context, arm, propensity, offered, time.time())
        self.issued += 1
        return id

    def valid_columns(self, version: int) -> OrderedDict[str, np.ndarray]:
        if version != self.version:
            self.columns, self.version = OrderedDict(), version
        return self.columns

    def keep(self, id: str, columns: np.ndarray, version: int) -> None:
        kept = self.valid_columns(version)
        kept[id] = columns
        if len(kept) > KEPT or len(kept) * columns.nbytes > KEPT_BYTES:
            kept.popitem(last=False)

    def forget(self, id: str) -> None:
        self.tickets.pop(id, None)
        self.columns.pop(id, None)

    def find(self, id: str) -> Ticket:
        ticket = self.tickets.get(id) if isinstance(id, str) else None
        if ticket is None:
            raise UnknownError(
                f"no decision {id!r:.80} is pending: it was rewarded already, it expired, or "
                "this bandit never made it"
            )
        if self.settings.expire_after is not None and self._is_late(ticket):
            waited = self.settings.expire_after
            raise UnknownError(f"the decision {id!r} expired after {waited:g} s (expire_after)")
        return ticket

    def may_be_overdue(self) -> bool:
        """Whether anything could have to expire before another decision."""
        settings = self.settings
        return len(self.tickets) >= settings.max_pending or settings.expire_after is not None

    def overdue(self, room: int = 0) -> list[tuple[str, Ticket]]:
        """The tickets that are too old, or too many to leave `room` for more."""
        excess = len(self.tickets) + room - self.settings.max_pending
        found: list[tuple[str, Ticket]] = []
        for id, ticket in self.tickets.items():
            if len(found) >= excess and not self._is_late(ticket):
                break
            found.append((id, ticket))
        return found

    def _is_late(self, ticket: Ticket) -> bool:
        limit = self.settings.expire_after
        return limit is not None and time.time() - ticket.time > limit

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        offers: dict[Names, int] = {}  # most tickets share one
        tickets = [
            [
                id,
                codec.pack(context),
                arm,
                propensity,
                offers.setdefault(offered, len(offers)),
                at,
            ]
            for id, (context, arm, propensity, offered, at) in self.tickets.items()
        ]
        return {"issued": self.issued, "offers": list(offers), "tickets": tickets}

    def restore(self, record: dict[str, Any], codec: ContextCodec) -> None:
        offers = [tuple(offered) for offered in record["offers"]]
        self.issued = record["issued"]
        self.tickets = OrderedDict(
            (id, Ticket(codec.unpack(context), arm, propensity, offers[offer], at))
            for id, context, arm, propensity, offer, at in record["tickets"]
        )


def _checksum(context: Context) -> int:
    if isinstance(context, np.ndarray):
        return zlib.crc32(context.tobytes())
    return zlib.crc32(
        context.tobytes() if hasattr(context, "getbands") else ascii(context).encode()
    )
