"""The tables of a store: one ordered journal, its latest snapshot, and decisions that arrive."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from os import PathLike
from typing import Any

import sqlalchemy as sql

from torchbandits import limits
from torchbandits.data.csv_log import LogRow
from torchbandits.data.journal.database import Database
from torchbandits.data.journal.entries import CORRECTION, DECISION, DROP, EXPIRY, REWARD, Entry
from torchbandits.limits import require_within

FORMAT = 2
PAGE = 1_000  # entries that are read at a time
IDS_AT_ONCE = 5_000  # in one statement, so that other workers get the lock in between
PART = 2**26  # bytes of a snapshot in one row; PostgreSQL cannot send a value of 512 MiB

_NUMBER = sql.BigInteger().with_variant(sql.Integer(), "sqlite")  # there, the row's own key


def _entry_columns(indexed: bool) -> list[sql.Column[Any]]:
    return [
        sql.Column("kind", sql.Text, nullable=False),
        sql.Column("time", sql.Double, nullable=False),
        sql.Column("id", sql.Text, index=indexed),
        sql.Column("reward", sql.Double),
        sql.Column("record", sql.Text),
        sql.Column("arrays", sql.LargeBinary),
    ]


TABLES = sql.MetaData()
ABOUT = sql.Table(
    "torchbandits_store",
    TABLES,
    sql.Column("format", sql.Integer, nullable=False),
    sql.Column("first_arms", sql.Text, nullable=False),  # a digest
)
JOURNAL = sql.Table(
    "torchbandits_journal",
    TABLES,
    sql.Column("position", _NUMBER, primary_key=True, autoincrement=False),
    *_entry_columns(indexed=True),
)
ARRIVALS = sql.Table(
    "torchbandits_arrivals",
    TABLES,
    sql.Column("number", _NUMBER, primary_key=True),
    *_entry_columns(indexed=False),
)
SNAPSHOTS = sql.Table(
    "torchbandits_snapshots",
    TABLES,
    sql.Column("position", _NUMBER, primary_key=True, autoincrement=False),
    sql.Column("part", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("state", sql.LargeBinary, nullable=False),
)

_ENTRY = [JOURNAL.c[name] for name in Entry._fields]
_APPEND = JOURNAL.insert()
_ARRIVE = ARRIVALS.insert().inline().values({name: sql.bindparam(name) for name in Entry._fields})
_TAKE = ARRIVALS.delete().returning(*ARRIVALS.c)
_ANY_ARRIVAL = sql.select(sql.exists(ARRIVALS.select()))
_KINDS = sql.select(JOURNAL.c.kind, JOURNAL.c.reward).where(JOURNAL.c.id == sql.bindparam("id"))


class Journal:
    """Positions count from 1 with no gaps, but for those that `prune` leaves.

    Only the holder of the lock appends. Others may leave decisions among the *arrivals*, and the
    next holder moves those into the journal. So there is one order, however their commits overlap.
    """

    def __init__(self, address: str | PathLike[str], create: bool) -> None:
        self.database = database = Database(address, create)
        self.name, self.transaction = database.name, database.transaction
        self.takes_arrivals = not database.is_file  # a file has one writer at a time anyway
        self.clock: tuple[float, float] | None = None  # the server's, and this machine's steady one
        self._from = (
            sql.select(JOURNAL.c.position, *_ENTRY, database.clock)
            .where(JOURNAL.c.position >= sql.bindparam("first"))
            .order_by(JOURNAL.c.position)
            .limit(sql.bindparam("count"))
            .offset(sql.literal_column("0"))  # which would otherwise be one more parameter
        )

    def about(self) -> tuple[int, str] | None:
        """The format and the digest that `create` was given, or None if there is no store."""
        with self.database.connected() as connection:
            if not sql.inspect(connection).has_table(ABOUT.name):
                return None
            format, first_arms = connection.execute(ABOUT.select()).one()
        if format > FORMAT:
            raise ValueError(
                f"the store {self.name} has format {format}, and this version of torchbandits "
                f"reads formats up to {FORMAT}: upgrade torchbandits"
            )
        return format, first_arms

    def create(self, first_arms: str, entries: Sequence[Entry], snapshot: bytes) -> None:
        """Does nothing if another worker has been quicker."""
        with self.transaction(), self.database.connected() as connection:
            if self.about() is None:
                TABLES.create_all(connection)
                connection.execute(ABOUT.insert(), {"format": FORMAT, "first_arms": first_arms})
                self.append(0, entries)
                self.put_snapshot(len(entries), snapshot)

    def now(self) -> float:
        """By the database's clock, as it stood at the last read."""
        return (
            time.time() if self.clock is None else self.clock[0] + time.monotonic() - self.clock[1]
        )

    def read(self, first: int) -> list[tuple[int, Entry]]:
        """The entries from that position on, `PAGE` at most, with their positions."""
        rows = self.database.run(self._from, {"first": first, "count": PAGE})
        if rows and rows[-1][-1] is not None:
            self.clock = rows[-1][-1], time.monotonic()
        return [(row[0], Entry(*row[1:-1])) for row in rows]

    def append(self, last: int, entries: Sequence[Entry]) -> None:
        """Under the lock, after the entry at `last`."""
        rows = [entry._asdict() | {"position": n} for n, entry in enumerate(entries, last + 1)]
        if rows:
            self.database.run(_APPEND, *rows)

    def arrive(self, entries: Sequence[Entry]) -> None:
        """All of them or none, without the lock."""
        rows = [entry._asdict() for entry in entries]
        if len(rows) == 1:
            self.database.run(_ARRIVE, *rows)
            return
        with self.transaction(lock=None):
            self.database.run(_ARRIVE, *rows)

    def has_arrivals(self) -> bool:
        return self.takes_arrivals and self.database.run(_ANY_ARRIVAL, {})[0][0]

    def take_arrivals(self) -> list[Entry]:
        """Under the lock. The caller appends them."""
        rows = self.database.run(_TAKE, {}) if self.takes_arrivals else []
        return [Entry(*row[1:]) for row in sorted(rows, key=lambda row: row[0])]

    def rewards_by_kind(self, id: str) -> dict[str, float | None]:
        return dict(self.database.run(_KINDS, {"id": id}))

    def decisions(self, ids: Sequence[str]) -> Iterator[Entry]:
        for start in range(0, len(ids), IDS_AT_ONCE):
            is_wanted = JOURNAL.c.id.in_(ids[start : start + IDS_AT_ONCE])
            with self.database.connected() as connection:
                query = sql.select(*_ENTRY).where(is_wanted, JOURNAL.c.kind == DECISION)
                rows = connection.execute(query).all()
            yield from (Entry(*row) for row in rows)

    def snapshot(self) -> tuple[int, bytes]:
        """The state of a bandit that has followed the journal up to a position."""
        with self.database.connected() as connection:
            parts = connection.execute(SNAPSHOTS.select().order_by(SNAPSHOTS.c.part)).all()
        return parts[0].position, b"".join(part.state for part in parts)

    def snapshot_position(self) -> int:
        with self.database.connected() as connection:
            position = connection.scalar(sql.select(SNAPSHOTS.c.position))
        return -1 if position is None else position

    def put_snapshot(self, position: int, state: bytes) -> None:
        """Under the lock. Only the latest is kept."""
        with self.database.connected() as connection:
            if position > self.snapshot_position():
                connection.execute(SNAPSHOTS.delete())
                for part, start in enumerate(range(0, len(state) + 1, PART)):
                    row = {"position": position, "part": part, "state": state[start : start + PART]}
                    connection.execute(SNAPSHOTS.insert(), row)

    def delete(self, ids: Sequence[str]) -> set[str]:
        """Under the lock: all entries of these decisions. Returns those that there were."""
        found: set[str] = set()
        with self.database.connected() as connection:
            for start in range(0, len(ids), IDS_AT_ONCE):
                is_named = JOURNAL.c.id.in_(ids[start : start + IDS_AT_ONCE])
                found.update(
                    connection.scalars(JOURNAL.delete().where(is_named).returning(JOURNAL.c.id))
                )
        return found

    def prune(self, before: float, last: int, kept: Collection[str]) -> set[str]:
        """Delete the decisions whose entries are all from `before` that time, but for those `kept`.

        A snapshot must cover the position `last`, and no later entry is touched.
        """
        is_old = (JOURNAL.c.position <= last) & (JOURNAL.c.time < before)
        other = JOURNAL.alias()
        is_later = (other.c.position > last) | (other.c.time >= before)
        has_later = sql.exists().where(other.c.id == JOURNAL.c.id, is_later)
        old = sql.select(JOURNAL.c.position, JOURNAL.c.id).order_by(JOURNAL.c.position)
        old = old.where(is_old, JOURNAL.c.kind == DECISION, ~has_later).limit(IDS_AT_ONCE)
        deleted, reached = set[str](), 0
        while True:
            with self.transaction(), self.database.connected() as connection:
                rows = connection.execute(old.where(JOURNAL.c.position > reached)).all()
                if not rows:
                    connection.execute(JOURNAL.delete().where(is_old, JOURNAL.c.id.is_(None)))
                    return deleted
                deleted |= self.delete([row.id for row in rows if row.id not in kept])
            reached = rows[-1].position

    def history(self, last_rows: int | None) -> list[tuple[Entry, Entry | None]]:
        """Each decision in order, and the entry that ended it, or else corrected that one."""
        about = self.about()
        if about is None:
            raise ValueError(f"the database {self.name} holds no bandit's store")
        is_decision = JOURNAL.c.kind == DECISION
        latest = (
            sql.select(JOURNAL.c.position).where(is_decision).order_by(JOURNAL.c.position.desc())
        )
        with self.database.connected() as connection:
            size = connection.scalar(sql.select(sql.func.count()).where(is_decision)) or 0
            require_within(limits.MAX_ROWS, min(size, last_rows or size), "the log", "rows")
            first = last_rows and connection.scalar(latest.offset(last_rows - 1).limit(1))
            # Arrivals are read first, so that one that moves meanwhile is not missed.
            waiting = ARRIVALS.select().order_by(ARRIVALS.c.number)
            arrivals = connection.execute(waiting).all() if about[0] > 1 else []
            query = sql.select(*_ENTRY).where(JOURNAL.c.position >= (first or 0))
            query = query.where(JOURNAL.c.id.is_not(None)).order_by(JOURNAL.c.position)
            entries = [Entry(*row) for row in connection.execute(query)]
        entries += [Entry(*row[1:]) for row in arrivals]
        decisions = {entry.id: entry for entry in entries if entry.kind == DECISION}
        ends = {e.id: e for e in entries if e.kind in (REWARD, EXPIRY, DROP, CORRECTION)}
        return [(each, ends.get(id)) for id, each in decisions.items()][-(last_rows or 0) :]

    def close(self) -> None:
        self.database.close()


def read_store(address: str | PathLike[str], last_rows: int | None = None) -> list[LogRow]:
    """A row for every decision, with or without a reward. Workers may go on writing meanwhile."""
    with closing(Journal(address, create=False)) as journal:
        return [_log_row(*each) for each in journal.history(last_rows)]


def _log_row(decision: Entry, end: Entry | None) -> LogRow:
    ticket, codec = decision.contents()
    end = None if end is None or end.reward is None else end
    offered = ticket.get("offer_size", ticket["offered"])
    return LogRow(
        id=str(decision.id),
        arm=ticket["arm"],
        propensity=ticket["propensity"],
        reward=end and end.reward,
        context=codec.unpack(ticket.get("context")),
        available=offered if isinstance(offered, int) else tuple(offered),
        decided=decision.time,
        rewarded=end and end.time,
        slate=ticket.get("slate"),
        slot=ticket.get("slot"),
        cost=(ticket | (end.contents()[0] if end else {})).get("cost"),
        arm_features=codec.unpack(ticket.get("features")),
    )
