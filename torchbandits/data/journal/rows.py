"""A store as a log: its rewarded decisions, in the order in which they were learned."""

import json
from contextlib import closing
from os import PathLike
from typing import Any

import sqlalchemy as sql

from torchbandits import limits
from torchbandits.data.codec import ContextCodec
from torchbandits.data.csv_log import LogRow
from torchbandits.data.journal.entries import CORRECTION, DECISION, EXPIRY, REWARD
from torchbandits.data.journal.journal import Journal
from torchbandits.data.journal.schema import JOURNAL
from torchbandits.limits import require_within


def read_store(address: str | PathLike[str], last_rows: int | None = None) -> list[LogRow]:
    """Workers may go on writing meanwhile. A late reward replaces that of its expiry."""
    outcome, decision, late = JOURNAL.alias(), JOURNAL.alias(), JOURNAL.alias()
    is_learned = outcome.c.kind.in_([REWARD, EXPIRY]) & outcome.c.reward.is_not(None)
    joined = outcome.join(decision, (decision.c.id == outcome.c.id) & (decision.c.kind == DECISION))
    joined = joined.outerjoin(late, (late.c.id == outcome.c.id) & (late.c.kind == CORRECTION))
    final = (sql.func.coalesce(late.c[n], outcome.c[n]) for n in ("reward", "time", "record"))
    chosen = (decision.c[name] for name in ("id", "time", "record", "arrays"))
    query = sql.select(*chosen, *final).select_from(joined)
    query = query.where(is_learned).order_by(outcome.c.position.desc()).limit(last_rows)
    count = sql.select(sql.func.count()).where(is_learned)
    with closing(Journal(address, create=False)) as journal:
        if journal.first_arms() is None:
            raise ValueError(f"the database {journal.name} holds no bandit's store")
        with journal.database.connected() as connection:
            size = last_rows or connection.execute(count).scalar_one()
            require_within(limits.MAX_ROWS, size, "the log", "rows")
            rows = [_log_row(*row) for row in connection.execute(query)]
    if not rows:
        raise ValueError(f"the store {journal.name} holds no rewarded decision yet")
    return rows[::-1]


def _log_row(
    id: str,
    decided: float,
    record: str,
    arrays: bytes | None,
    reward: float,
    rewarded: float,
    outcome: str | None,
) -> LogRow:
    ticket: dict[str, Any] = json.loads(record) | json.loads(outcome or "{}")
    codec, offered = ContextCodec(arrays or b""), ticket.get("offer_size", ticket["offered"])
    return LogRow(
        id=id,
        arm=ticket["arm"],
        propensity=ticket["propensity"],
        reward=reward,
        context=codec.unpack(ticket.get("context")),
        available=offered if isinstance(offered, int) else tuple(offered),
        decided=decided,
        rewarded=rewarded,
        slate=ticket.get("slate"),
        slot=ticket.get("slot"),
        cost=ticket.get("cost"),
        arm_features=codec.unpack(ticket.get("features")),
    )
