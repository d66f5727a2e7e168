"""The tables of a store: one ordered journal, its latest snapshot, and decisions that arrive."""

import json
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, nullcontext
from os import PathLike
from typing import Any, NamedTuple

from torchbandits import limits
from torchbandits.data.codec import ContextCodec
from torchbandits.data.csv_log import LogRow
from torchbandits.data.database import SQLite, database_at, marks
from torchbandits.limits import require_within

FORMAT = 2
PAGE = 1_000  # entries that are read at a time
IDS_AT_ONCE = 5_000  # in one statement, so that other workers get the lock in between
PART = 2**26  # bytes of a snapshot in one row; PostgreSQL cannot send a value of 512 MiB

DECISION = "decision"
REWARD = "reward"
EXPIRY = "expiry"  # has the reward that was learned in its place, if any
DROP = "drop"  # an expiry for lack of room
CORRECTION = "correction"  # a reward that came after an expiry; it is logged, and not learned
ARMS = "arms"
BUDGET = "budget"  # the credit and the price of cost after the decisions before it
STATE = "state"  # a change that workers follow by loading the latest snapshot

ABOUT, JOURNAL = "torchbandits_store", "torchbandits_journal"
ARRIVALS, SNAPSHOTS = "torchbandits_arrivals", "torchbandits_snapshots"


class Entry(NamedTuple):
    kind: str
    time: float
    id: str | None = None
    reward: float | None = None
    record: str | None = None  # JSON, in ASCII since PostgreSQL's text cannot hold every string
    arrays: bytes | None = None

    def contents(self) -> tuple[Any, ContextCodec]:
        return json.loads(self.record or "{}"), ContextCodec(self.arrays or b"")


ENTRY = ", ".join(Entry._fields)


class Journal:
    """Positions count from 1 with no gaps, but for those that `prune` leaves.

    Only the holder of the lock appends. Others may leave decisions among the *arrivals*, and the
    next holder moves those into the journal. So there is one order, however their commits overlap.
    """

    def __init__(self, address: str | PathLike[str], create: bool) -> None:
        self.database = database = database_at(address, create)
        self.name, self.run, self.close = database.name, database.run, database.close
        self.transaction = database.transaction
        self.takes_arrivals = not isinstance(database, SQLite)  # it has one writer at a time anyway
        self.ahead: float | None = None  # the server's clock, less this machine's steady one
        self.page = f"SELECT position, {ENTRY}, {database.CLOCK} FROM {JOURNAL} "
        self.page += "WHERE position >= ? ORDER BY position LIMIT ?"

    def about(self) -> tuple[int, str] | None:
        """The format and the digest that `create` was given, or None if there is no store."""
        if not self.run(f"SELECT 1 FROM ({self.database.TABLES}) AS t WHERE name = ?", ABOUT):
            return None
        ((format, first_arms),) = self.run(f"SELECT format, first_arms FROM {ABOUT}")
        if format > FORMAT:
            raise ValueError(
                f"the store {self.name} has format {format}, and this version of torchbandits "
                f"reads formats up to {FORMAT}: upgrade torchbandits"
            )
        return format, first_arms

    def create(self, first_arms: str, entries: Sequence[Entry], snapshot: bytes) -> None:
        """Does nothing if another worker has been quicker."""
        with self.transaction():
            if self.about() is None:
                self.create_tables()
                self.run(f"CREATE INDEX ix_{JOURNAL}_id ON {JOURNAL} (id)")
                self.database.insert(ABOUT, [(FORMAT, first_arms)])
                self.append(0, entries)
                self.put_snapshot(len(entries), snapshot)

    def create_tables(self) -> None:
        """Those that are missing."""
        key, blob = f"{self.database.SERIAL} PRIMARY KEY", self.database.BYTES
        entry = "kind TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, id TEXT, "
        entry += f"reward DOUBLE PRECISION, record TEXT, arrays {blob}"
        for table in (
            f"{ABOUT} (format INTEGER NOT NULL, first_arms TEXT NOT NULL)",
            f"{JOURNAL} (position {key}, {entry})",
            f"{ARRIVALS} (number {key}, {entry})",
            f"{SNAPSHOTS} (position BIGINT, part INTEGER PRIMARY KEY, state {blob} NOT NULL)",
        ):
            self.run(f"CREATE TABLE IF NOT EXISTS {table}")

    def now(self) -> float:
        """By the database's clock, as it stood at the last read."""
        return time.time() if self.ahead is None else self.ahead + time.monotonic()

    def read(self, first: int) -> list[Any]:
        """From that position on, `PAGE` rows at most: a position, an entry's fields, the clock."""
        rows = self.run(self.page, first, PAGE)
        if rows and rows[-1][-1] is not None:
            self.ahead = rows[-1][-1] - time.monotonic()
        return rows

    def append(self, last: int, entries: Sequence[Entry]) -> None:
        """Under the lock, after the entry at `last`."""
        self.database.insert(JOURNAL, [(n, *entry) for n, entry in enumerate(entries, last + 1)])

    def arrive(self, entries: Sequence[Entry]) -> None:
        """All of them or none, without the lock."""
        with self.transaction(lock=None) if len(entries) > 1 else nullcontext():
            self.database.insert(f"{ARRIVALS} ({ENTRY})", entries)

    def has_arrivals(self) -> bool:
        return self.takes_arrivals and bool(self.run(f"SELECT 1 FROM {ARRIVALS} LIMIT 1"))

    def take_arrivals(self) -> list[Entry]:
        """Under the lock. The caller appends them."""
        rows = self.run(f"DELETE FROM {ARRIVALS} RETURNING *")
        return [Entry(*row[1:]) for row in sorted(rows)]

    def entries_of(self, ids: Sequence[str]) -> Iterator[Entry]:
        rows = self._for_ids(f"SELECT {ENTRY} FROM {JOURNAL} WHERE id IN ({{}})", ids)
        return map(Entry._make, rows)

    def delete(self, ids: Sequence[str]) -> set[str]:
        """Under the lock: all entries of these decisions. Returns those that there were."""
        rows = self._for_ids(f"DELETE FROM {JOURNAL} WHERE id IN ({{}}) RETURNING id", ids)
        return {id for (id,) in rows}

    def snapshot(self) -> tuple[int, bytes]:
        """The state of a bandit that has followed the journal up to a position."""
        parts = self.run(f"SELECT position, state FROM {SNAPSHOTS} ORDER BY part")
        return parts[0][0], b"".join(state for _, state in parts)

    def snapshot_position(self) -> int:
        return self.run(f"SELECT coalesce(max(position), -1) FROM {SNAPSHOTS}")[0][0]

    def put_snapshot(self, position: int, state: bytes) -> None:
        """Under the lock. Only the latest is kept."""
        if position > self.snapshot_position():
            self.run(f"DELETE FROM {SNAPSHOTS}")
            for part, start in enumerate(range(0, len(state) + 1, PART)):
                self.database.insert(SNAPSHOTS, [(position, part, state[start : start + PART])])

    def prune(self, before: float, last: int, kept: Collection[str]) -> set[str]:
        """Delete the decisions whose entries are all from `before` that time, but for those `kept`.

        A snapshot must cover the position `last`, and no later entry is touched.
        """
        is_old = "position <= ? AND time < ?"
        next_ones = (
            f"SELECT position, id FROM {JOURNAL} AS decision WHERE position > ? AND {is_old} "
            f"AND kind = '{DECISION}' AND NOT EXISTS "
            f"(SELECT 1 FROM {JOURNAL} WHERE id = decision.id AND NOT ({is_old})) "
            f"ORDER BY position LIMIT {IDS_AT_ONCE}"
        )
        deleted, reached = set[str](), 0
        while True:
            with self.transaction():
                if not (rows := self.run(next_ones, reached, last, before, last, before)):
                    self.run(f"DELETE FROM {JOURNAL} WHERE {is_old} AND id IS NULL", last, before)
                    return deleted
                deleted |= self.delete([id for _, id in rows if id not in kept])
            reached = rows[-1][0]

    def _for_ids(self, statement: str, ids: Sequence[str]) -> Iterator[Any]:
        for start in range(0, len(ids), IDS_AT_ONCE):
            some = ids[start : start + IDS_AT_ONCE]
            yield from self.run(statement.format(marks(some)), *some)


class StoreLog(NamedTuple):
    """A row for every decision, with or without a reward, and the ids of those that still wait."""

    rows: list[LogRow]
    waiting: set[str]


def read_store(address: str | PathLike[str], last_rows: int | None = None) -> StoreLog:
    """Workers may go on writing meanwhile."""
    with closing(Journal(address, create=False)) as journal:
        if (about := journal.about()) is None:
            raise ValueError(f"the database {journal.name} holds no bandit's store")
        latest = f"SELECT position FROM {JOURNAL} WHERE kind = '{DECISION}' ORDER BY 1 DESC LIMIT ?"
        span = f"SELECT count(*), coalesce(min(position), 0) FROM ({latest}) AS t"
        ((size, first),) = journal.run(span, last_rows or limits.MAX_ROWS + 1)
        require_within(limits.MAX_ROWS, size, "the log", "rows")
        # Arrivals are read first, so that one that moves meanwhile is not missed.
        query = f"SELECT {ENTRY} FROM {ARRIVALS} ORDER BY number"
        late = journal.run(query) if about[0] > 1 else []
        query = f"SELECT {ENTRY} FROM {JOURNAL} WHERE position >= ? ORDER BY position"
        entries = list(map(Entry._make, journal.run(query, first) + late))
    decisions = {str(entry.id): entry for entry in entries if entry.kind == DECISION}
    ends = {e.id: e for e in entries if e.kind in (REWARD, EXPIRY, DROP, CORRECTION)}
    ids = list(decisions)[-(last_rows or 0) :]
    return StoreLog([_log_row(decisions[id], ends.get(id)) for id in ids], set(ids) - ends.keys())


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
