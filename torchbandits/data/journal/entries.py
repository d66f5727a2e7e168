"""A store's entries, its error and its address: all that loads without a database library."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torchbandits.data.codec import ContextCodec

DECISION = "decision"
REWARD = "reward"
EXPIRY = "expiry"  # has the reward that was learned in its place, if any
DROP = "drop"  # an expiry for lack of room
CORRECTION = "correction"  # a reward that came after an expiry; it is logged, and not learned
ARMS = "arms"
BUDGET = "budget"  # the credit and the price of cost after the decisions before it
STATE = "state"  # a change that workers follow by loading the latest snapshot

SQLITE_START = b"SQLite format 3\0"

_URL = re.compile(r"://|:.*@|password=")  # a mistyped URL must not be taken for a path, and shown


class Entry(NamedTuple):
    kind: str
    time: float
    id: str | None = None
    reward: float | None = None
    record: str | None = None  # JSON, in ASCII since PostgreSQL's text cannot hold every string
    arrays: bytes | None = None

    def contents(self) -> tuple[Any, ContextCodec]:
        return json.loads(self.record or "{}"), ContextCodec(self.arrays or b"")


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
