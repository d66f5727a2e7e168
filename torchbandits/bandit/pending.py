"""Decisions that wait for their rewards."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchbandits.bandit.errors import UnknownError
from torchbandits.bandit.ids import Ids
from torchbandits.bandit.inputs.arms import Arm, Names
from torchbandits.bandit.inputs.contexts import Context, ContextCodec
from torchbandits.bandit.settings import Settings

KEPT, KEPT_BYTES = 4_096, 2**25  # limits on the columns that are kept


class Ticket(NamedTuple):
    """All that is needed to learn from a decision and to log it.

    In a slate, `propensity` and `offered` are those of this slot, given the slots above it.
    """

    context: Context
    arm: Arm
    propensity: float
    offered: Names  # from a catalogue, only the shortlist and `arm`
    time: float  # on the wall clock, which a restart does not reset
    slate: str | None = None  # the id of the decision in the slate's first slot
    slot: int | None = None  # from 0
    features: Context = None  # the arm's, as they were shown
    cost: float | None = None  # as expected at the choice, until the reward reports it
    offer_size: int | None = None  # how many arms were on offer, if more than `offered`


class Pending:
    """Tickets by id, oldest first.

    The latest decisions' `columns` are kept, so that a reward that comes soon does not run the
    maps again. They hold for one `version` of the features.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tickets: OrderedDict[str, Ticket] = OrderedDict()
        self.ids = Ids()
        self.columns: OrderedDict[str, np.ndarray] = OrderedDict()
        self.version = 0

    def issue(self, context: Context, arm: Arm, propensity: float, offered: Names) -> str:
        id = self.ids.new()
        self.tickets[id] = Ticket(context, arm, propensity, offered, time.time())
        return id

    def note(self, id: str, **details: Any) -> None:
        """Fill in the optional fields of a ticket that was just issued."""
        self.tickets[id] = self.tickets[id]._replace(**details)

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

    def is_done(self, id: str) -> bool:
        """Whether this decision was rewarded, has expired, or was learned from a log."""
        return id in self.ids and id not in self.tickets

    def mark_done(self, ids: list[str]) -> None:
        self.ids.add(ids)
        for id in ids:
            self.forget(id)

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
            [id, *converted(ticket, codec.pack, offers.setdefault(ticket.offered, len(offers)))]
            for id, ticket in self.tickets.items()
        ]
        return {"ids": self.ids.record(), "offers": list(offers), "tickets": tickets}

    def restore(self, record: dict[str, Any], codec: ContextCodec) -> None:
        offers = [tuple(offered) for offered in record["offers"]]
        self.ids.restore(record.get("ids", {}))
        self.tickets = OrderedDict(
            (id, converted(Ticket(*fields), codec.unpack, offers[fields[3]]))
            for id, *fields in record["tickets"]
        )


def converted(ticket: Ticket, convert: Callable[[Any], Any], offered: Any) -> Ticket:
    """With its context and features packed for a file, or unpacked from one."""
    context, features = convert(ticket.context), convert(ticket.features)
    return ticket._replace(context=context, features=features, offered=offered)
