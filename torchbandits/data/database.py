"""One connection to SQLite or PostgreSQL. All that differs between the two is in this file.

Statements are plain SQL on the driver's own cursor: through a toolkit, those of one call would take
longer than the decision itself.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

TIMEOUT = 30.0  # seconds to wait for a lock or a server, unless the URL has ?timeout=
LONGEST_TIMEOUT = 86_400
IDLE_SHARE, LEAST_IDLE = 0.5, 2.0  # of the timeout, so that those who wait get their turn; seconds
SQLITE_START = b"SQLite format 3\0"

_LIKE_A_URL = re.compile(r"://|:.*@|password=")  # a mistyped one must not be shown as a path
_FILE_URL = re.compile(r"sqlite(\+\w+)?://(/(?P<dbname>[^?]*))?(\?(?P<query>.*))?")
_SERVER_URL = re.compile(
    r"(?!.*@.*@)postgres(ql)?(\+\w+)?://((?P<user>[^:/]*)(:(?P<password>.*))?@)?"
    r"\[?(?P<host>(?<=\[)[^]]*|[^:/?]*)\]?(:(?P<port>\d+))?"  # an IPv6 host is in brackets
    r"(/(?P<dbname>[^?]*))?(\?(?P<query>.*))?"
)


class StoreError(OSError):
    """The database could not be read or written. The call may be tried again."""


class Database:
    """Connects when it is needed, so again after `close` or a lost connection. For one thread."""

    # Its SQL for a value, a key that counts up, bytes, the time, and the names of its tables.
    MARK: str
    SERIAL: str
    BYTES: str
    CLOCK: str
    TABLES: str

    def __init__(self, driver: Any, name: str, timeout: float) -> None:
        """`name` is the address without its secrets."""
        self.driver, self.name, self.timeout = driver, name, timeout
        self.cursor: Any = None
        self.in_transaction = False

    def run(self, statement: str, *values: Any) -> list[Any]:
        """Each ? stands for a value. Outside a transaction, a statement stands by itself.

        A read is tried once more, since the server may have closed an idle connection.
        """
        may_be_idle = self.cursor is not None and not self.in_transaction
        try:
            return self._execute(statement, [values])
        except StoreError:
            if may_be_idle and statement.startswith("SELECT"):
                return self._execute(statement, [values])
            raise

    def insert(self, table: str, rows: Sequence[Sequence[Any]]) -> None:
        """`table` may name its columns, as in `t (a, b)`."""
        if rows:
            self._execute(f"INSERT INTO {table} VALUES ({marks(rows[0])})", rows)

    @contextmanager
    def transaction(self, lock: str | None = "wait", seconds: float = 0.0) -> Iterator[bool]:
        """What is written within it is committed whole or not at all.

        No other worker holds the store's lock meanwhile, unless `lock` is None. With "try" it
        yields whether the lock was free. `seconds` is how much longer than usual the work may take.
        """
        try:
            is_locked = self._begin(lock, seconds)
            self.in_transaction = True
            yield is_locked
            self.run("COMMIT")
        except BaseException:
            self.close()  # which rolls back, wherever an interrupt has struck
            raise
        finally:
            self.in_transaction = False

    def heartbeat(self) -> None:
        """Show a server that the holder of the lock is at work."""

    def scrub(self) -> None:
        """Have a file let go of the pages that held deleted rows."""

    def close(self) -> None:
        cursor, self.cursor = self.cursor, None
        if cursor is not None:
            with suppress(self.driver.Error):
                cursor.close()
                cursor.connection.close()

    def _execute(self, statement: str, rows: Sequence[Sequence[Any]]) -> list[Any]:
        try:
            if self.cursor is None:
                if self.in_transaction:
                    raise self.driver.Error("the connection was lost")
                self._connect()
            cursor, statement = self.cursor, statement.replace("?", self.MARK)
            if len(rows) == 1:
                cursor.execute(statement, rows[0])
            else:
                cursor.executemany(statement, rows)
            return cursor.fetchall() if cursor.description else []
        except BaseException as error:
            self.close()  # also after an interrupt, which leaves it in an unknown state
            if not isinstance(error, self.driver.Error):
                raise
            cause = " ".join(str(error).split())
            raise StoreError(f"cannot use the store {self.name}: {cause:.300}") from None

    def _connect(self) -> None:
        raise NotImplementedError

    def _begin(self, lock: str | None, seconds: float) -> bool:
        raise NotImplementedError


class SQLite(Database):
    """Its workers share their machine's clock. Only with `create` is a missing file made."""

    MARK, SERIAL, BYTES, CLOCK = "?", "INTEGER", "BLOB", "NULL"
    TABLES = "SELECT name FROM sqlite_master"

    def __init__(self, name: str | None, timeout: float, create: bool) -> None:
        import sqlite3

        if not name or name == ":memory:":
            raise ValueError("a store needs a file; for a bandit in memory, leave out store=…")
        path, self.create = Path(name).expanduser().absolute(), create
        if not (folder := path.parent).is_dir():
            raise FileNotFoundError(f"cannot open the store {path}: there is no folder {folder}")
        if not (create or path.is_file()):
            raise FileNotFoundError(f"there is no store at {path}")
        super().__init__(sqlite3, str(path), timeout)

    def scrub(self) -> None:
        self.run("PRAGMA wal_checkpoint(TRUNCATE)")

    def _connect(self) -> None:
        """Readers do not block the writer, and a commit has reached the disk, on macOS too."""
        options = {"timeout": self.timeout, "isolation_level": None, "check_same_thread": False}
        self.cursor = self.driver.connect(self.name, **options).cursor()
        for setting in "synchronous = FULL", "fullfsync = ON", "secure_delete = ON":
            self.cursor.execute(f"PRAGMA {setting}")
        deadline = time.monotonic() + self.timeout
        while self.create:
            try:
                self.cursor.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except self.driver.OperationalError as error:  # this one does not wait for a lock
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _begin(self, lock: str | None, seconds: float) -> bool:
        self.run("BEGIN IMMEDIATE")
        return True


class PostgreSQL(Database):
    """`keys` are libpq's."""

    MARK, SERIAL, BYTES = "%s", "BIGSERIAL", "BYTEA"
    CLOCK = "extract(epoch FROM clock_timestamp())::float8"
    TABLES = "SELECT relname AS name FROM pg_class WHERE pg_table_is_visible(oid)"

    def __init__(self, keys: dict[str, str], timeout: float) -> None:
        try:
            import psycopg
        except ImportError as error:
            advice = "PostgreSQL needs an extra: pip install 'torchbandits[postgres]'"
            raise ImportError(advice) from error
        user, host, database = (keys.get(key, "") for key in ("user", "host", "dbname"))
        super().__init__(psycopg, f"postgresql://{user}@{host}/{database}", timeout)
        # With these a call fails within about the timeout if the server vanishes.
        limits = {"connect_timeout": timeout, "tcp_user_timeout": 1000 * timeout}
        limits |= dict.fromkeys(("keepalives_idle", "keepalives_interval"), timeout / 4)
        self.keys, self.beat = {key: int(n) + 1 for key, n in limits.items()} | keys, 0.0

    def heartbeat(self) -> None:
        if self.in_transaction and time.monotonic() > self.beat + LEAST_IDLE / 4:
            self.run("SELECT 1")
            self.beat = time.monotonic()

    def _connect(self) -> None:
        """Behind a pooler, a prepared statement would stay on another client's connection."""
        connection = self.driver.connect(**self.keys, autocommit=True, prepare_threshold=None)
        self.cursor = connection.cursor()

    def _begin(self, lock: str | None, seconds: float) -> bool:
        """The server ends the transaction of a worker that has frozen, which frees the lock.

        Settings last for one transaction, since a pooler then hands the connection to others.
        """
        idle = max(IDLE_SHARE * self.timeout, LEAST_IDLE) + seconds
        function = "pg_try_advisory_xact_lock" if lock == "try" else "pg_advisory_xact_lock"
        locking = f"{function}(hashtext('torchbandits/' || current_schema))" if lock else "true"
        self.run(
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL lock_timeout = {int(1000 * self.timeout) + 1};"
            f"SET LOCAL idle_in_transaction_session_timeout = {min(int(1000 * idle), 2**31 - 1)};"
            f"SELECT {locking}::text"
        )
        while self.cursor.nextset():
            pass
        self.beat = time.monotonic()
        return self.cursor.fetchone()[0] != "false"


def database_at(address: Any, create: bool) -> Database:
    """No message shows any part of a bad URL, since any part of it may be a password."""
    if isinstance(address, str | PathLike) and not _is_url(address):
        return SQLite(fspath(address), TIMEOUT, create)
    if not (url := _FILE_URL.fullmatch(str(address)) or _SERVER_URL.fullmatch(str(address))):
        raise ValueError(
            "a store is a file's path, or a URL such as postgresql://user:password@host/database, "
            "in which an @ of the user or the password is written %40"
        )
    keys = {key: unquote(part) for key, part in url.groupdict().items() if part and key != "query"}
    keys |= parse_qsl(url["query"] or "")
    text = keys.pop("timeout", str(TIMEOUT))
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text) or (timeout := float(text)) > LONGEST_TIMEOUT:
        raise ValueError(f"a store's timeout is a number of seconds from 0 to {LONGEST_TIMEOUT:,}")
    if url.re is _FILE_URL:
        return SQLite(keys.get("dbname"), timeout, create)
    return PostgreSQL(keys, timeout)


def is_store(source: object) -> bool:
    """Whether this is a URL, or the path of a SQLite file."""
    if _is_url(source):
        return True
    if not isinstance(source, str | PathLike) or not (path := Path(source).expanduser()).is_file():
        return False
    # To close the file would drop the locks that SQLite holds on it for this process.
    if Path(f"{path.resolve()}-shm").exists():
        return True
    with path.open("rb") as file:
        return file.read(len(SQLITE_START)) == SQLITE_START


def marks(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


def _is_url(source: object) -> bool:
    return isinstance(source, str) and _LIKE_A_URL.search(source) is not None
