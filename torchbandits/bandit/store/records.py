"""Tickets, changes to arms and the state of a budget as entries of the journal, and back."""

import time
from typing import Any

from torchbandits.bandit.inputs.tables import ArmChange, Names, pack_entries, unpack_entries
from torchbandits.bandit.pending import Ticket
from torchbandits.bandit.storage.modules import pack_module
from torchbandits.data.codec import ContextCodec
from torchbandits.data.journal.entries import ARMS, BUDGET, DECISION, Entry
from torchbandits.policies.budget import Pacer

MOST_LISTED = 100  # arms; an offer of all of more is only counted
PACKED = ("context", "features")


def entry_of(id: str, ticket: Ticket, arms: Names) -> Entry:
    """`arms` are the policy's, at the entry's place in the journal."""
    fields, codec = zip(Ticket._fields, ticket, strict=True), ContextCodec()
    record: dict[str, Any] = {name: value for name, value in fields if value is not None}
    record |= {name: codec.pack(record[name]) for name in PACKED if name in record}
    if len(arms) > MOST_LISTED and ticket.offered == arms:
        record["offered"] = len(arms)
    return Entry(DECISION, record.pop("time"), id).holding(record, codec)


def ticket_of(entry: Entry, arms: Names) -> Ticket:
    record, codec = entry.contents()
    offered = arms if isinstance(record["offered"], int) else tuple(record["offered"])
    record["offered"] = arms if offered == arms else offered  # one tuple for all such tickets
    record |= {name: codec.unpack(record.get(name)) for name in PACKED}
    return Ticket(time=entry.time, **record)


def arms_entry(change: ArmChange) -> Entry:
    """JSON keys are strings, and names need not be, so the costs become a list of pairs."""
    codec = ContextCodec()
    record = change._asdict() | {
        "features": pack_entries(change.features, codec),
        "costs": None if change.costs is None else list(change.costs.items()),
    }
    return Entry(ARMS, time.time()).holding(record, codec)


def change_of(entry: Entry) -> ArmChange:
    record, codec = entry.contents()
    return ArmChange(
        added=tuple(record["added"]),
        features=unpack_entries(record["features"], codec),
        descriptions=record["descriptions"],
        removed=tuple(record["removed"]),
        costs=None if record["costs"] is None else dict(record["costs"]),
    )


def budget_entry(pacer: Pacer) -> Entry:
    codec = ContextCodec()
    return Entry(BUDGET, time.time()).holding(pack_module(pacer, codec), codec)
