"""Telling a store from other sources, and its error, with no database library."""

import re
from os import PathLike
from pathlib import Path

SQLITE_START = b"SQLite format 3\0"

_URL = re.compile(r"://|:.*@|password=")  # a mistyped URL must not be taken for a path, and shown


class StoreError(OSError):
    """The database could not be read or written. The call may be tried again."""


def is_url(source: object) -> bool:
    return isinstance(source, str) and _URL.search(source) is not None


def is_store(source: object) -> bool:
    """Whether this is a URL, or the path of a SQLite file."""
    if is_url(source):
        return True
    if not isinstance(source, str | PathLike) or not (path := Path(source).expanduser()).is_file():
        return False
    # To close the file would drop the locks that SQLite holds on it for this process.
    if Path(f"{path.resolve()}-shm").exists():
        return True
    with path.open("rb") as file:
        return file.read(len(SQLITE_START)) == SQLITE_START
