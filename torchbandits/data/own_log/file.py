"""The log's file, which other writers may share and a tool may rotate at any time."""

import csv
import io
import os
import shutil
import stat
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from torchbandits.data.own_log.format import FIRST_COLUMNS, FORMAT
from torchbandits.files import replacing
from torchbandits.limits import MAX_LINE_CHARACTERS

if sys.platform != "win32":
    import fcntl

LONGEST_LINE = 4 * MAX_LINE_CHARACTERS  # bytes
KNOWN_STARTS = tuple(f"{version},".encode() for version in range(1, FORMAT + 1))


class LogFile:
    """Write inside `opened`. A write that fails leaves the file as it was."""

    file: io.FileIO
    size: int | None  # None for a pipe or a device, which cannot be read back

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.header = b""
        self.columns: list[str] = []  # empty until the file has a header

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep other writers out, and take in what they or a rotation did since the last time."""
        while True:
            with io.FileIO(self.path, "a+") as self.file:
                if sys.platform != "win32":
                    fcntl.flock(self.file, fcntl.LOCK_EX)
                about = os.fstat(self.file.fileno())
                if self._is_at_path(about):  # or it was replaced while this waited for the lock
                    self.size = about.st_size if stat.S_ISREG(about.st_mode) else None
                    self._catch_up()
                    yield
                    return

    def write(self, columns: list[str], rows: Iterable[Sequence[str]]) -> None:
        """`columns` are the file's, and perhaps more after them."""
        data = _encoded(rows)
        header = self.header if columns == self.columns else _encoded([columns])
        if not self.columns:
            self._append(header + data)
        elif columns != self.columns:
            self._widen(header, len(columns) - len(self.columns), data)
        elif self._append(data) == 0:  # a rotation emptied it just now, and takes no lock
            self.file.truncate(0)
            self._append(header + data)
        self.header, self.columns = header, columns

    def rewards_of(self, ids: Collection[str]) -> dict[str, float]:
        """The rewards of those of `ids` that the file holds. Only their rows are parsed."""
        if not (ids and self.size):
            return {}
        wanted, column = {id.encode() for id in ids}, FIRST_COLUMNS.index("reward")
        with self.path.open("rb") as file:
            lines = (line for line in file if line.partition(b",")[2].partition(b",")[0] in wanted)
            rows = [_cells(line.decode(errors="replace"))[: column + 1] for line in lines]
        return {row[1]: float(row[column]) for row in rows if len(row) > column}

    def _is_at_path(self, about: os.stat_result) -> bool:
        try:
            return os.path.samestat(self.path.stat(), about)
        except FileNotFoundError:
            return False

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
        if not names.startswith(",".join(FIRST_COLUMNS)) or (
            first and not first.startswith(KNOWN_STARTS)
        ):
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
            shutil.copymode(path, scratch)
            new.write(header)
            new.writelines(row + padding + b"\r\n" for row in islice(_records(old), 1, None))
            new.write(data)
            if sys.platform == "win32":  # which replaces no file that is open
                self.file.close()


def is_half_row(line: str, header: str) -> bool:
    """Whether a last line that has no end is the start of a row, which since format 2 is a line."""
    is_ours = f"{FORMAT},".startswith(line[:2])
    return is_ours and (line.count('"') % 2 == 1 or len(_cells(line)) < len(_cells(header)))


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
