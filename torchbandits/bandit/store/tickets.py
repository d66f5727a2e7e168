"""Tickets to entries of the journal, and back."""

from torchbandits.bandit.inputs.arms import Names
from torchbandits.bandit.pending import Ticket, converted
from torchbandits.data.codec import ContextCodec
from torchbandits.data.journal.entries import DECISION, Entry

MOST_LISTED = 100  # arms; an offer of all of more is only counted


def entry_of(id: str, ticket: Ticket, arms: Names) -> Entry:
    """`arms` are the bandit's at the entry's place in the journal."""
    codec, offered = ContextCodec(), ticket.offered
    is_counted = len(offered) > MOST_LISTED and offered == arms
    fields = converted(ticket, codec.pack, len(offered) if is_counted else offered)._asdict()
    record = {name: value for name, value in fields.items() if value is not None}
    return Entry(DECISION, record.pop("time"), id).holding(record, codec)


def ticket_of(entry: Entry, arms: Names) -> Ticket:
    record, codec = entry.contents()
    offered = arms if isinstance(record["offered"], int) else tuple(record["offered"])
    ticket = Ticket(**{"context": None, "time": entry.time} | record)
    return converted(ticket, codec.unpack, arms if offered == arms else offered)
