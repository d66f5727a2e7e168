"""Reading and appending the one ordered journal of a store, and its latest snapshot."""

from collections.abc import Sequence
from os import PathLike

import sqlalchemy as sql

from torchbandits.data.journal.database import Database
from torchbandits.data.journal.entries import DECISION, Entry
from torchbandits.data.journal.schema import ABOUT, FORMAT, JOURNAL, SNAPSHOTS, TABLES

PAGE = 1_000  # entries that are read at a time
PRUNED_AT_ONCE = 5_000  # so that other workers get the lock in between

_ENTRY = [JOURNAL.c[name] for name in Entry._fields]
_AFTER = (
    sql.select(JOURNAL.c.position, *_ENTRY)
    .where(JOURNAL.c.position > sql.bindparam("after"))
    .order_by(JOURNAL.c.position)
    .limit(sql.bindparam("count"))
    .offset(sql.literal_column("0"))  # which would otherwise be one more parameter
)
_APPEND = JOURNAL.insert()
_KINDS = sql.select(JOURNAL.c.kind, JOURNAL.c.reward).where(JOURNAL.c.id == sql.bindparam("id"))


class Journal:
    """Positions count from 1 with no gaps, but for those that `prune` leaves."""

    def __init__(self, address: str | PathLike[str], create: bool) -> None:
        self.database = Database(address, create)
        self.name, self.locked = self.database.name, self.database.locked

    def first_arms(self) -> str | None:
        """The digest that `create` was given, or None if the database holds no store."""
        with self.database.connected() as connection:
            if not sql.inspect(connection).has_table(ABOUT.name):
                return None
            if (found := connection.scalar(sql.select(ABOUT.c.format))) != FORMAT:
                raise ValueError(
                    f"the store {self.name} has format {found}, and this version of torchbandits "
                    f"reads format {FORMAT}"
                )
            return connection.scalar(sql.select(ABOUT.c.first_arms))

    def create(self, first_arms: str, entries: Sequence[Entry], snapshot: bytes) -> None:
        """Does nothing if another worker has been quicker."""
        with self.locked() as connection:
            if self.first_arms() is None:
                TABLES.create_all(connection)
                connection.execute(ABOUT.insert(), {"format": FORMAT, "first_arms": first_arms})
                self.append(0, entries)
                self.put_snapshot(len(entries), snapshot)

    def after(self, position: int) -> list[tuple[int, Entry]]:
        """The next `PAGE` entries at most, with their positions."""
        rows = self.database.run(_AFTER, {"after": position, "count": PAGE})
        return [(row[0], Entry(*row[1:])) for row in rows]

    def append(self, last: int, entries: Sequence[Entry]) -> None:
        """Within `locked`, after the entry at `last`."""
        rows = [entry._asdict() | {"position": n} for n, entry in enumerate(entries, last + 1)]
        if rows:
            self.database.run(_APPEND, *rows)

    def rewards_by_kind(self, id: str) -> dict[str, float | None]:
        return dict(self.database.run(_KINDS, {"id": id}))

    def snapshot(self) -> tuple[int, bytes]:
        """The state of a bandit that has followed the journal up to a position."""
        with self.database.connected() as connection:
            position, state = connection.execute(sql.select(SNAPSHOTS)).one()
        return position, state

    def snapshot_position(self) -> int:
        with self.database.connected() as connection:
            position = connection.scalar(sql.select(SNAPSHOTS.c.position))
        return -1 if position is None else position

    def put_snapshot(self, position: int, state: bytes) -> None:
        """Within `locked`. Only the latest is kept."""
        with self.database.connected() as connection:
            if position > self.snapshot_position():
                connection.execute(SNAPSHOTS.delete())
                connection.execute(SNAPSHOTS.insert(), {"position": position, "state": state})

    def prune(self, before: float, last: int) -> int:
        """Delete the decisions that were closed `before` that time, and count them.

        A snapshot must cover the position `last`. A decision with a later entry stays whole.
        """
        is_old = (JOURNAL.c.position <= last) & (JOURNAL.c.time < before)
        other = JOURNAL.alias()
        is_later = (other.c.position > last) | (other.c.time >= before)
        has_later = sql.exists().where(other.c.id == JOURNAL.c.id, is_later)
        closing = (
            sql.select(JOURNAL.c.position, JOURNAL.c.id)
            .where(is_old, JOURNAL.c.kind != DECISION, JOURNAL.c.id.is_not(None), ~has_later)
            .order_by(JOURNAL.c.position)
            .limit(PRUNED_AT_ONCE)
        )
        count, reached = 0, 0
        while True:
            with self.database.connected() as connection:
                rows = connection.execute(closing.where(JOURNAL.c.position > reached)).all()
            with self.locked() as connection:
                if not rows:
                    connection.execute(JOURNAL.delete().where(is_old, JOURNAL.c.id.is_(None)))
                    return count
                ids = list({row.id for row in rows})
                connection.execute(JOURNAL.delete().where(JOURNAL.c.id.in_(ids)))
            count, reached = count + len(ids), rows[-1].position

    def close(self) -> None:
        self.database.close()
