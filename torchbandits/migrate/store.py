"""A store of format 1, as format 2: snapshots in parts, arrivals, and budgets as plain numbers."""

import json
from collections.abc import Callable

import sqlalchemy as sql

from torchbandits.data.journal.entries import BUDGET
from torchbandits.data.journal.journal import ABOUT, JOURNAL, PART, SNAPSHOTS, TABLES, Journal
from torchbandits.migrate.bandit import plain_numbers


def upgrade(journal: Journal, check: Callable[[], object]) -> None:
    """The snapshot is a saved bandit, which is converted when it is opened.

    If `check` raises, as for a worker that does not match, the store stays as it was.
    """
    with journal.transaction(seconds=3_600), journal.database.connected() as connection:
        if connection.scalar(sql.select(ABOUT.c.format)) != 1:  # another worker was quicker
            return
        state = SNAPSHOTS.c.state
        position, size = connection.execute(
            sql.select(SNAPSHOTS.c.position, sql.func.length(state))
        ).one()
        parts = (sql.select(sql.func.substr(state, at + 1, PART)) for at in range(0, size, PART))
        snapshot = b"".join(connection.execute(part).scalar_one() for part in parts)
        SNAPSHOTS.drop(connection)
        TABLES.create_all(connection)
        journal.put_snapshot(position, snapshot)
        unread = JOURNAL.select().where(JOURNAL.c.kind == BUDGET, JOURNAL.c.position > position)
        for row in connection.execute(unread).all():
            record = json.dumps(plain_numbers(json.loads(row.record), row.arrays))
            this = JOURNAL.update().where(JOURNAL.c.position == row.position)
            connection.execute(this.values(record=record, arrays=None))
        connection.execute(ABOUT.update().values(format=2))
        check()
