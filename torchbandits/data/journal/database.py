"""One connection to SQLite or PostgreSQL. All that differs between the two is in this file."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError

from torchbandits.data.journal.address import StoreError
from torchbandits.data.journal.urls import checked_file, parse

LOCK = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": "BEGIN ISOLATION LEVEL READ COMMITTED; "
    "SELECT pg_advisory_xact_lock(hashtext('torchbandits/' || current_schema))",
}
# With these the server frees the lock of a machine that has vanished within a minute.
KEEPALIVES = {"tcp_keepalives_idle": 20, "tcp_keepalives_interval": 10, "tcp_keepalives_count": 3}


class Database:
    """Connects when it is needed, so again after `close`, a fork or a lost connection.

    `name` is the address without its secrets. Only with `create` is a missing file made.
    """

    def __init__(self, address: str | os.PathLike[str], create: bool) -> None:
        url, self.timeout = parse(address)
        self.is_file, self.create = url.drivername == "sqlite", create
        if self.is_file:
            url = url.set(database=str(checked_file(url.database, create)))
        shown = sql.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        self.name = str(url.database) if self.is_file else shown.render_as_string()
        self.engine, self.lock = self._engine(url), LOCK[url.get_backend_name()]
        self.errors = DBAPIError, self.engine.dialect.loaded_dbapi.Error
        self.compiled: dict[sql.ClauseElement, str] = {}
        self.connection: sql.Connection | None = None
        self.in_use, self.is_locked = threading.RLock(), False
        _OPEN.add(self)

    @contextmanager
    def connected(self) -> Iterator[sql.Connection]:
        """Outside `locked`, each statement stands by itself."""
        with self.in_use:
            try:
                yield self.connection or self._connect()
            except self.errors as error:
                raise self._failure(error) from None

    @contextmanager
    def locked(self) -> Iterator[sql.Connection]:
        """No other worker writes within it, and what it writes is committed whole or not at all."""
        with self.connected() as connection:
            try:
                self.is_locked = True
                self.cursor.execute(self.lock)
                yield connection
                self.cursor.execute("COMMIT")
            except ValueError:
                if self.connection is not None:
                    self.cursor.execute("ROLLBACK")
                raise
            except BaseException:
                self.close()  # which rolls back, wherever an interrupt has struck
                raise
            finally:
                self.is_locked = False

    def run(self, statement: sql.ClauseElement, *rows: Mapping[str, Any]) -> Any:
        """For the statements of every call: compiled once, and run on the driver's own cursor."""
        with self.in_use:
            try:
                if self.connection is None:
                    self._connect()
                if (text := self.compiled.get(statement)) is None:
                    text = self.compiled[statement] = str(statement.compile(self.engine))
                if len(rows) > 1:
                    return self.cursor.executemany(text, rows)
                self.cursor.execute(text, rows[0])
                return self.cursor.fetchall() if isinstance(statement, sql.Select) else None
            except self.errors as error:
                raise self._failure(error) from None

    def close(self) -> None:
        with self.in_use:
            connection, self.connection = self.connection, None
            if connection is not None:
                with suppress(SQLAlchemyError, *self.errors):
                    connection.close()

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
        limits = {"connect_timeout": self.timeout, "tcp_user_timeout": 1000 * self.timeout}
        url = url.set(query={key: str(int(n) + 1) for key, n in limits.items()} | dict(url.query))
        try:
            return sql.create_engine(url, **options)
        except ImportError as error:
            advice = "PostgreSQL needs an extra: pip install 'torchbandits[postgres]'"
            raise ImportError(advice) from error

    def _connect(self) -> sql.Connection:
        if self.is_locked:
            raise StoreError(f"cannot use the store {self.name}: the connection was lost")
        self.connection = connection = self.engine.connect()
        self.cursor = connection.connection.cursor()
        if self.is_file:
            self._set_up_file(connection)
        else:
            settings = KEEPALIVES | {"lock_timeout": int(1000 * self.timeout) + 1}
            calls = (sql.func.set_config(key, str(n), False) for key, n in settings.items())
            connection.execute(sql.select(*calls))
        return connection

    def _set_up_file(self, connection: sql.Connection) -> None:
        """Readers do not block the writer, and a commit has reached the disk."""
        connection.exec_driver_sql("PRAGMA synchronous = FULL")
        deadline = time.monotonic() + self.timeout
        while self.create:
            try:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                return
            except OperationalError as error:  # this one does not wait for a lock by itself
                if "locked" not in str(error.orig) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def _close_before_fork() -> None:
    """A child must inherit no connection: it would share a socket, or hold locks that it lacks."""
    for database in list(_OPEN):
        database.in_use.acquire()
        _FORKING.append(database)
        if not database.is_locked:
            database.close()


def _after_fork(is_child: bool) -> None:
    while _FORKING:
        database = _FORKING.pop()
        if is_child:
            database.in_use = threading.RLock()
        else:
            database.in_use.release()


_OPEN: WeakSet[Database] = WeakSet()
_FORKING: list[Database] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=lambda: _after_fork(is_child=False),
        after_in_child=lambda: _after_fork(is_child=True),
    )
