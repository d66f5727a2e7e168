"""One connection to SQLite or PostgreSQL. All that differs between the two is in this file."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError, SQLAlchemyError

from torchbandits.data.journal.address import StoreError, is_url

TIMEOUT = 30.0  # seconds to wait for a lock or a server, unless the URL has ?timeout=
LONGEST_TIMEOUT = 86_400
DRIVERS = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg", "postgres": "postgresql+psycopg"}
LOCK = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": "SELECT pg_advisory_xact_lock(hashtext('torchbandits/' || current_schema))",
}
# With these the server frees the lock of a machine that has vanished within a minute.
KEEPALIVES = {"tcp_keepalives_idle": 20, "tcp_keepalives_interval": 10, "tcp_keepalives_count": 3}
BAD_URL = (
    "a store is a file's path, or a URL such as postgresql://user:password@host/database, in which "
    "an @ of the user or the password is written %40"
)


class Database:
    """Connects when it is needed, so again after `close`, a fork or a lost connection.

    `name` is the address without its secrets. Only with `create` is a missing file made.
    """

    def __init__(self, address: str | os.PathLike[str], create: bool) -> None:
        url, self.timeout = _parsed(address)
        self.is_file, self.create = url.drivername == "sqlite", create
        if self.is_file:
            url = url.set(database=str(_checked_file(url.database, create)))
        shown = sql.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        self.name = str(url.database) if self.is_file else shown.render_as_string()
        self.engine = self._engine(url)
        self.connection: sql.Connection | None = None
        self.in_use = threading.RLock()
        _OPEN.add(self)

    @contextmanager
    def transaction(self, lock: bool = False) -> Iterator[sql.Connection]:
        """Commits at its end. With `lock` no other worker writes meanwhile. Reads may be nested."""
        with self.in_use:
            try:
                connection = self.connection or self._connect()
                if connection.in_transaction():
                    yield connection
                    return
                with connection.begin():
                    if lock:
                        connection.exec_driver_sql(LOCK[self.engine.name])
                    yield connection
            except DBAPIError as error:
                self.close()
                cause = " ".join(str(error.orig).split())
                raise StoreError(f"cannot use the store {self.name}: {cause:.300}") from None

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            with suppress(SQLAlchemyError):
                connection.close()

    def _engine(self, url: sql.URL) -> sql.Engine:
        options = {"poolclass": sql.NullPool, "hide_parameters": True}
        if self.is_file:
            arguments = {"timeout": self.timeout, "check_same_thread": False}
            return sql.create_engine(url, connect_args=arguments, **options)
        limits = {"connect_timeout": self.timeout, "tcp_user_timeout": 1000 * self.timeout}
        url = url.set(query={key: str(int(n) + 1) for key, n in limits.items()} | dict(url.query))
        try:
            return sql.create_engine(url, isolation_level="READ COMMITTED", **options)
        except ImportError as error:
            advice = "PostgreSQL needs an extra: pip install 'torchbandits[postgres]'"
            raise ImportError(advice) from error

    def _connect(self) -> sql.Connection:
        self.connection = connection = self.engine.connect()
        with connection.begin():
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


def _parsed(address: str | os.PathLike[str]) -> tuple[sql.URL, float]:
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


def _checked_file(name: str | None, create: bool) -> Path:
    if not name or name == ":memory:":
        raise ValueError("a store needs a file; for a bandit in memory, leave out store=…")
    path = Path(name).expanduser().absolute()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot open the store {path}: there is no folder {path.parent}")
    if not (create or path.is_file()):
        raise FileNotFoundError(f"there is no store at {path}")
    return path


def _close_before_fork() -> None:
    """A child must inherit no connection: it would share a socket, or hold locks that it lacks."""
    for database in list(_OPEN):
        database.in_use.acquire()
        _FORKING.append(database)
        if database.connection is not None and not database.connection.in_transaction():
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
