"""The CSV log that `Bandit` writes: its rows, its columns and its file. See `docs/formats.md`."""

import csv
import io
import math
import os
import re
import stat
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchbandits import limits
from torchbandits.data.codec import encode, encode_entries, is_visible
from torchbandits.files import replacing

if sys.platform != "win32":
    import fcntl

FORMAT = 3
MARKER = "torchbandits_log"  # each row states its own format, so a file may hold several
FIRST_COLUMNS = (MARKER, "id", "time", "arm", "propensity", "reward", "available")  # of format 1
TEXT = "text"  # holds a context that is a string
CONTEXT_PREFIX = "context."  # before each column of a row, and each entry of an array
REST = "context"  # holds whatever has no column of its own
FIXED_COLUMNS = (*FIRST_COLUMNS, "decided", "slate", "slot", "cost", "arm_features", "form", REST)

LONGEST_LINE = 4 * limits.MAX_LINE_CHARACTERS  # bytes
KNOWN_STARTS = tuple(f"{version},".encode() for version in range(1, FORMAT + 1))
WIDEN_BELOW = 2**24  # bytes; a new column copies the file, which a reward must not wait long for
SEPARATORS = frozenset(";|")  # in the header, they could be taken for the table's


class LogRow(NamedTuple):
    """One decision, with each value in the type that the bandit was given."""

    id: str
    arm: str | int
    propensity: float  # in a slate, given the slots above
    reward: float | None  # None if none was reported
    context: Any = None
    available: Sequence[str | int] | int | None = None  # the arms on offer, or only their number
    decided: float | None = None  # in seconds since 1970, as is the next
    rewarded: float | None = None
    slate: str | None = None
    slot: int | None = None  # from 0
    cost: float | None = None
    arm_features: Any = None  # as they were shown


class LogWriter:
    """Appends to a log of any format so far, which others may share, and a tool may rotate.

    A write that fails leaves the file as it was. The lock is on the file itself, since a lock file
    beside it would be rotated too, and cannot lie beside a device.
    """

    file: io.FileIO
    size: int | None  # None for a pipe or a device, which cannot be read back

    def __init__(self, path: str | Path) -> None:
        self.path, self.header = Path(path).expanduser().absolute(), b""
        self.columns: list[str] = []  # empty until the file has a header
        with self._opened():
            pass  # a bad path must fail now, and not at the first reward

    def write(self, rows: Sequence[LogRow]) -> None:
        """All of them, or none if it raises."""
        if not rows:
            return
        with self._opened():
            columns = dict.fromkeys([*self.columns, *FIXED_COLUMNS])
            records = [self._cells(row, columns) for row in rows]
            data = _encoded([cells.get(name, "") for name in columns] for cells in records)
            added = len(columns) - len(self.columns)
            header = _encoded([list(columns)]) if added else self.header
            if not self.columns:
                self._append(header + data)
            elif added:
                self._widen(header, added, data)
            elif self._append(data) == 0:  # a rotation emptied it just now, and takes no lock
                self.file.truncate(0)
                self._append(header + data)
            self.header, self.columns = header, list(columns)

    def rewards_of(self, ids: Collection[str]) -> dict[str, float]:
        """Those that the log holds already, so that a bandit which is loaded logs none twice."""
        if not (ids and self.size):
            return {}
        wanted, column = {id.encode() for id in ids}, FIRST_COLUMNS.index("reward")
        with self.path.open("rb") as file:
            lines = (line for line in file if line.partition(b",")[2].partition(b",")[0] in wanted)
            rows = [_cells(line.decode(errors="replace"))[: column + 1] for line in lines]
        return {row[1]: float(row[column]) for row in rows if len(row) > column and row[column]}

    def _cells(self, row: LogRow, columns: dict[str, None]) -> dict[str, str]:
        """Adds to `columns` those that the context brings."""
        fixed = _fixed_cells(row)
        cells = fixed | self._context_cells(row.context, columns)
        text = "".join(cells.values())  # in the file, quotes are doubled and surround cells
        if len(text) + text.count('"') + 2 * len(cells) + len(columns) > limits.MAX_LINE_CHARACTERS:
            cause = "a row was too long to be read back, so its context is left out"
            warnings.warn(f"the log {self.path.name} is incomplete: {cause}", stacklevel=2)
            return fixed | {"form": "left out", "arm_features": ""}
        return cells

    def _context_cells(self, context: Any, columns: dict[str, None]) -> dict[str, str]:
        if isinstance(context, str):
            return {"form": "text", TEXT if self._place(TEXT, columns) else REST: encode(context)}
        if isinstance(context, dict):
            own = [name for name in context if self._place(CONTEXT_PREFIX + name, columns)]
            rest = dict(context)
            cells = {CONTEXT_PREFIX + name: encode(rest.pop(name)) for name in own}
            return cells | {"form": "row", REST: encode(rest) if rest else ""}
        if not isinstance(context, np.ndarray):
            return {"form": "none" if context is None else "image"}
        cells = {"form": f"{context.dtype.name} {'x'.join(map(str, context.shape))}"}
        if context.size + len(FIXED_COLUMNS) <= limits.MAX_COLUMNS:
            names = entry_columns(context.shape)
            if not self.columns and len(columns) == len(FIXED_COLUMNS):
                columns |= names  # only a log's first array brings columns
            if names.keys() <= columns.keys():
                return cells | dict(zip(names, encode_entries(context), strict=True))
        return cells | {REST: encode(context)}

    def _place(self, name: str, columns: dict[str, None]) -> bool:
        """Whether the log has this column, or can be given it."""
        if name in columns:
            return True
        can_widen = not self.columns or (self.size is not None and self.size < WIDEN_BELOW)
        is_plain = is_visible(name) and len(name) < 200 and SEPARATORS.isdisjoint(name)
        if can_widen and is_plain and len(columns) < limits.MAX_COLUMNS:
            columns[name] = None
        return name in columns

    @contextmanager
    def _opened(self) -> Iterator[None]:
        """Keep other writers out, and take in what they or a rotation did since the last time."""
        while True:
            with io.FileIO(self.path, "a+") as self.file:
                if sys.platform != "win32":
                    fcntl.flock(self.file, fcntl.LOCK_EX)
                about = os.fstat(self.file.fileno())
                if _is_at(self.path, about):  # or it was replaced while this waited for the lock
                    self.size = about.st_size if stat.S_ISREG(about.st_mode) else None
                    self._catch_up()
                    yield
                    return

    def _catch_up(self) -> None:
        if self.size == 0:
            self.header, self.columns = b"", []
        elif self.size is not None:
            if not self.header or self._read(0, len(self.header)) != self.header:
                self._read_header()
            if self._read(self.size - 1, 1) != b"\n":
                self._drop_half_row(self.size)

    def _read(self, start: int, count: int) -> bytes:
        self.file.seek(start)
        return self.file.read(count)

    def _read_header(self) -> None:
        with self.path.open("rb") as file:
            header, first = file.readline(LONGEST_LINE), file.readline(8)
        names = header.decode("utf-8-sig", errors="replace")
        is_known = not first or first.startswith(KNOWN_STARTS)
        if not (is_known and names.startswith(",".join(FIRST_COLUMNS))):
            raise ValueError(
                f"{self.path} is not a log of format {FORMAT} or earlier: choose another path"
            )
        self.header, self.columns = header, _cells(names)

    def _drop_half_row(self, size: int) -> None:
        """A writer that was killed never acknowledged it. Anything else is the user's to judge."""
        start = max(size - LONGEST_LINE, 0)
        last = self._read(start, size - start).rpartition(b"\n")[2]
        if not is_half_row(last.decode(errors="replace"), self.header.decode(errors="replace")):
            raise ValueError(f"{self.path} ends in half a row: remove it, or start a new log")
        warnings.warn(f"{self.path.name} ended in half a row, which was removed", stacklevel=2)
        self.size = self.file.truncate(size - len(last))

    def _append(self, data: bytes) -> int | None:
        """Returns the place in the file at which `data` begins."""
        written = 0
        try:
            while written < len(data):
                written += self.file.write(data[written:])
        except BaseException:
            if written and self.size is not None:
                self.file.truncate(self.file.tell() - written)
            raise
        return None if self.size is None else self.file.tell() - written

    def _widen(self, header: bytes, added: int, data: bytes) -> None:
        """Replace the file by one with more columns, which are empty in the old rows."""
        path, padding = self.path.resolve(), b"," * added
        with replacing(path) as scratch, path.open("rb") as old, scratch.open("wb") as new:
            new.write(header)
            new.writelines(row + padding + b"\r\n" for row in islice(_records(old), 1, None))
            new.write(data)
            if sys.platform == "win32":  # which replaces no file that is open
                self.file.close()


@lru_cache(4)
def entry_columns(shape: tuple[int, ...]) -> dict[str, None]:
    """An array's columns: context.0, … for a vector and context.0.0, … for a matrix."""
    indices = product(*map(range, shape))
    return dict.fromkeys(CONTEXT_PREFIX + ".".join(map(str, index)) for index in indices)


def shape_of_entries(names: Sequence[str]) -> tuple[int, ...] | None:
    """The shape whose `entry_columns` these are, less the prefix, if there is one."""
    if not names or not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", names[-1]):
        return None
    shape = tuple(int(last) + 1 for last in names[-1].split("."))
    columns = [CONTEXT_PREFIX + name for name in names]
    return shape if math.prod(shape) == len(names) and [*entry_columns(shape)] == columns else None


def is_half_row(line: str, header: str) -> bool:
    """Whether a last line that has no end is the start of a row, which since format 2 is a line."""
    is_ours = any(f"{version},".startswith(line[:2]) for version in range(2, FORMAT + 1))
    return is_ours and (line.count('"') % 2 == 1 or len(_cells(line)) < len(_cells(header)))


def _is_at(path: Path, about: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), about)
    except FileNotFoundError:
        return False


def _cells(line: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    return next(csv.reader([line]))


def _encoded(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _records(lines: Iterable[bytes]) -> Iterator[bytes]:
    """The rows as they were written, without their ends. In format 1 a cell may span lines."""
    record = b""
    for line in lines:
        record += line
        if record.count(b'"') % 2 == 0:
            yield record.rstrip(b"\r\n")
            record = b""


def _fixed_cells(row: LogRow) -> dict[str, str]:
    """Ids are the library's own and are written as they are, so that tables can join on them."""
    optional = {name: getattr(row, name) for name in ("slot", "cost", "arm_features")}
    offer = row.available
    optional["available"] = offer if offer is None or isinstance(offer, int) else list(offer)
    return {name: encode(value) for name, value in optional.items() if value is not None} | {
        MARKER: str(FORMAT),
        "id": row.id,
        "time": _time(row.rewarded),
        "arm": encode(row.arm),
        "propensity": repr(float(row.propensity)),
        "reward": "" if row.reward is None else repr(float(row.reward)),
        "decided": _time(row.decided),
        "slate": row.slate or "",
    }


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
