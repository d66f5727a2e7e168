"""A store's address as a checked URL."""

import os
from pathlib import Path

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError

from torchbandits.data.journal.address import is_url

TIMEOUT = 30.0  # seconds to wait for a lock or a server, unless the URL has ?timeout=
LONGEST_TIMEOUT = 86_400
DRIVERS = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg", "postgres": "postgresql+psycopg"}
BAD_URL = (
    "a store is a file's path, or a URL such as postgresql://user:password@host/database, in which "
    "an @ of the user or the password is written %40"
)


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
