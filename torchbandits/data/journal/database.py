"""One connection to SQLite or PostgreSQL. All that differs between the two is in this file."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError, SQLAlchemyError

from torchbandits.data.journal.entries import StoreError, is_url

TIMEOUT = 30.0  # seconds to wait for a lock or a server, unless the URL has ?timeout=
LONGEST_TIMEOUT = 86_400
DRIVERS = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg", "postgres": "postgresql+psycopg"}
BAD_URL = (
    "a store is a file's path, or a URL such as postgresql://user:password@host/database, in which "
    "an @ of the user or the password is written %40"
)
# Settings last for one transaction, since a pooler hands the connection to other clients after it.
# The server ends the transaction of a worker that has frozen or vanished, which frees the lock.
BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {wait}; "
    "SET LOCAL idle_in_transaction_session_timeout = {idle}; "
)
LOCK = "SELECT {function}(hashtext('torchbandits/' || current_schema))::text"
IDLE_SHARE, LEAST_IDLE = 0.5, 2.0  # of the timeout, so that those who wait get their turn; seconds


class Database:
    """Connects when it is needed, so again after `close` or a lost connection. For one thread.

    `name` is the address without its secrets. Only with `create` is a missing file made.
    """

    def __init__(self, address: str | os.PathLike[str], create: bool) -> None:
        url, self.timeout = parse(address)
        self.is_file, self.create = url.drivername == "sqlite", create
        if self.is_file:
            url = url.set(database=str(checked_file(url.database, create)))
        shown = sql.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        self.name = str(url.database) if self.is_file else shown.render_as_string()
        self.engine = self._engine(url)
        self.errors = DBAPIError, self.engine.dialect.loaded_dbapi.Error
        self.compiled: dict[sql.ClauseElement, str] = {}
        self.connection: sql.Connection | None = None
        self.in_transaction, self.beat = False, 0.0

    @property
    def clock(self) -> sql.ColumnElement[Any]:
        """The server's time in seconds. A file's workers share their machine's."""
        if self.is_file:
            return sql.null()
        return sql.literal_column("extract(epoch FROM clock_timestamp())::float8")

    @contextmanager
    def connected(self) -> Iterator[sql.Connection]:
        """Outside a transaction, each statement stands by itself."""
        try:
            yield self.connection or self._connect()
        except self.errors as error:
            raise self._failure(error) from None
        except BaseException as error:
            if not isinstance(error, ValueError):
                self.close()  # an interrupt leaves the connection in an unknown state
            raise

    @contextmanager
    def transaction(self, lock: str | None = "wait", seconds: float = 0.0) -> Iterator[bool]:
        """What is written within it is committed whole or not at all.

        No other worker holds the store's lock meanwhile, unless `lock` is None. With "try" it
        yields whether the lock was free. `seconds` is how much longer than usual the work may take.
        """
        with self.connected():
            try:
                self.in_transaction, self.beat = True, time.monotonic()
                yield self._begin(lock, seconds)
                self.cursor.execute("COMMIT")
            except BaseException:
                self.close()  # which rolls back, wherever an interrupt has struck
                raise
            finally:
                self.in_transaction = False

    def run(self, statement: sql.ClauseElement, *rows: Mapping[str, Any]) -> Any:
        """For the statements of every call, on the driver's own cursor.

        Through SQLAlchemy's they would take longer than the decision itself. A read is tried once
        more, since the server may have closed an idle connection.
        """
        may_be_idle = not (self.is_file or self.in_transaction or self.connection is None)
        try:
            with self.connected():
                if (text := self.compiled.get(statement)) is None:
                    text = self.compiled[statement] = str(statement.compile(self.engine))
                if len(rows) > 1:
                    return self.cursor.executemany(text, rows)
                self.cursor.execute(text, rows[0])
                return self.cursor.description and self.cursor.fetchall()
        except StoreError:
            if may_be_idle and isinstance(statement, sql.Select):
                return self.run(statement, *rows)
            raise

    def heartbeat(self) -> None:
        """Show the server that the holder of the lock is at work."""
        if (
            self.in_transaction
            and not self.is_file
            and time.monotonic() > self.beat + LEAST_IDLE / 4
        ):
            with self.connected():
                self.cursor.execute("SELECT 1")
            self.beat = time.monotonic()

    def scrub(self) -> None:
        """Have a file let go of the pages that held deleted rows."""
        if self.is_file:
            with self.connected() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            with suppress(SQLAlchemyError, *self.errors):
                connection.invalidate()
                connection.close()

    def _begin(self, lock: str | None, seconds: float) -> bool:
        if self.is_file:
            self.cursor.execute("BEGIN IMMEDIATE")
            return True
        idle = max(IDLE_SHARE * self.timeout, LEAST_IDLE) + seconds
        text = BEGIN.format(
            wait=int(1000 * self.timeout) + 1, idle=min(int(1000 * idle), 2**31 - 1)
        )
        function = "pg_try_advisory_xact_lock" if lock == "try" else "pg_advisory_xact_lock"
        self.cursor.execute(text + (LOCK.format(function=function) if lock else "SELECT ''"))
        while self.cursor.nextset():
            pass
        return self.cursor.fetchall()[0][0] != "false"

    def _failure(self, error: Exception) -> StoreError:
        """In the driver's words. SQLAlchemy's own would show the statement."""
        self.close()
        cause = " ".join(str(getattr(error, "orig", error)).split())
        return StoreError(f"cannot use the store {self.name}: {cause:.300}")

    def _engine(self, url: sql.URL) -> sql.Engine:
        options = {"poolclass": sql.NullPool, "isolation_level": "AUTOCOMMIT"}
        if self.is_file:
            arguments = {"timeout": self.timeout, "check_same_thread": False}
            return sql.create_engine(url, connect_args=arguments, paramstyle="named", **options)
        # With these a call fails within about the timeout if the server vanishes.
        limits = {"connect_timeout": self.timeout, "tcp_user_timeout": 1000 * self.timeout}
        limits |= dict.fromkeys(("keepalives_idle", "keepalives_interval"), self.timeout / 4)
        url = url.set(query={key: str(int(n) + 1) for key, n in limits.items()} | dict(url.query))
        try:  # behind a pooler, a prepared statement would stay on another client's connection
            return sql.create_engine(url, connect_args={"prepare_threshold": None}, **options)
        except ImportError as error:
            advice = "PostgreSQL needs an extra: pip install 'torchbandits[postgres]'"
            raise ImportError(advice) from error

    def _connect(self) -> sql.Connection:
        if self.in_transaction:
            raise StoreError(f"cannot use the store {self.name}: the connection was lost")
        self.connection = connection = self.engine.connect()
        self.cursor = connection.connection.cursor()
        if self.is_file:
            self._set_up_file(connection)
        return connection

    def _set_up_file(self, connection: sql.Connection) -> None:
        """Readers do not block the writer, and a commit has reached the disk, on macOS too."""
        for setting in "synchronous = FULL", "fullfsync = ON", "secure_delete = ON":
            connection.exec_driver_sql(f"PRAGMA {setting}").close()
        deadline = time.monotonic() + self.timeout
        while self.create:
            try:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                return
            except OperationalError as error:  # this one does not wait for a lock by itself
                if "locked" not in str(error.orig) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def parse(address: str | os.PathLike[str]) -> tuple[sql.URL, float]:
    """No message shows any part of a URL, since any part of a mistyped one may be a password."""
    if not isinstance(address, str | os.PathLike):
        raise ValueError(BAD_URL)
    text = os.fspath(address)
    if not is_url(address):
        return sql.URL.create("sqlite", database=text), TIMEOUT
    try:
        url = sql.make_url(text)
        url = url.set(drivername=DRIVERS[url.get_backend_name()])
        timeout = float(str(url.query.get("timeout", TIMEOUT)))
    except (ArgumentError, KeyError, ValueError):
        url = None
    if url is None or (url.drivername != "sqlite" and text.count("@") > 1):
        raise ValueError(BAD_URL)
    if not 0 <= timeout <= LONGEST_TIMEOUT:
        raise ValueError(f"a store's timeout is a number of seconds from 0 to {LONGEST_TIMEOUT:,}")
    return url.difference_update_query(["timeout"]), timeout


def checked_file(name: str | None, create: bool) -> Path:
    if not name or name == ":memory:":
        raise ValueError("a store needs a file; for a bandit in memory, leave out store=…")
    path = Path(name).expanduser().absolute()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot open the store {path}: there is no folder {path.parent}")
    if not (create or path.is_file()):
        raise FileNotFoundError(f"there is no store at {path}")
    return path
