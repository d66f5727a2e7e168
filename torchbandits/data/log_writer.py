"""Writing a `Bandit`'s decisions to its CSV log."""

import csv
import io
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from torchbandits.data.log_format import CONTEXT_PREFIX, FIXED_COLUMNS, FORMAT, MARKER, entry_names
from torchbandits.features.inputs.contexts import is_row
from torchbandits.files import replacing
from torchbandits.limits import MAX_COLUMNS

_FORMULA = re.compile(r"\s*(?![-+]?[\d.]+$)[-=+@']")  # spreadsheets run these; numbers are safe


class LogWriter:
    """Appends one row for each rewarded decision. A row is written whole or not at all."""

    columns: list[str]  # the file's header; empty until it has one

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.warned = False
        self._open()

    def write(
        self,
        *,
        id: object,
        arm: object,
        propensity: float,
        reward: float,
        context: Any,
        available: Sequence[object] | None = None,
    ) -> None:
        """`context` is a text, an array or a row; anything else is left out of the log.

        `available` names the arms that were on offer. None means every arm in the whole log.
        """
        self._follow_path()
        cells = self._cells(context)
        columns = list(dict.fromkeys([*(self.columns or FIXED_COLUMNS), *cells]))
        names = "" if available is None else json.dumps([str(name) for name in available])
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        row = [FORMAT, _cell(id), time, _cell(arm), float(propensity), float(reward), names]
        row += [cells.get(name, "") for name in columns[len(FIXED_COLUMNS) :]]
        if self.columns and columns != self.columns:
            self._widen(columns, row)
        else:
            self._append([row] if self.columns else [columns, row])
        self.columns = columns

    def close(self) -> None:
        self.file.close()

    def _open(self) -> None:
        self.columns = self._existing_columns()
        self.file = self.path.open("ab", buffering=0)

    def _follow_path(self) -> None:
        """Open the path again if its file has been replaced, as it is when a column is added."""
        opened, about = self.file, os.fstat(self.file.fileno())
        if not (self.path.exists() and os.path.samestat(self.path.stat(), about)):
            self._open()
            opened.close()

    def _cells(self, context: Any) -> dict[str, str]:
        """The context by column. Only a row may bring columns that the log does not have yet."""
        if is_row(context) and "text" not in self.columns:
            return self._with_room(_row_cells(context))
        if is_row(context):
            cells = _row_cells(context)
        elif isinstance(context, str):
            cells = {"text": _cell(context)}
        else:
            cells = self._array_cells(_as_array(context))
        if self.columns and (unknown := cells.keys() - self.columns):
            raise ValueError(f"{self.path.name} has no column {min(unknown)!r}: start a new log")
        return cells

    def _with_room(self, cells: dict[str, str]) -> dict[str, str]:
        """Without the new columns that would make the log too wide to be read."""
        known = set(self.columns or FIXED_COLUMNS)
        new = [name for name in cells if name not in known]
        for name in new[max(0, MAX_COLUMNS - len(known)) :]:
            self._warn(f"it has {MAX_COLUMNS:,} columns, so {name!r} is left out")
            del cells[name]
        return cells

    def _array_cells(self, array: np.ndarray) -> dict[str, str]:
        """Maps may take matrices that are too large for a table, or of more than one shape."""
        if array.ndim == 0:
            return {}
        if array.ndim == 1 or len(FIXED_COLUMNS) + array.size <= MAX_COLUMNS:
            names = [CONTEXT_PREFIX + name for name in entry_names(array.shape)]
            if array.ndim == 1 or self.columns in ([], [*FIXED_COLUMNS, *names]):
                return dict(zip(names, map(str, array.flat), strict=True))
        self._warn(f"it has no columns for a context of shape {array.shape}, which is left out")
        return {}

    def _warn(self, cause: str) -> None:
        if not self.warned:
            warnings.warn(f"the log {self.path.name} is incomplete: {cause}", stacklevel=2)
        self.warned = True

    def _existing_columns(self) -> list[str]:
        if not self.path.is_file() or self.path.stat().st_size == 0:
            return []
        with self.path.open(encoding="utf-8", errors="replace", newline="") as file:
            ours = file.read(len(MARKER)) == MARKER
            file.seek(0)
            header = next(csv.reader(file)) if ours else []
            version = file.readline(100).partition(",")[0]
        if tuple(header[: len(FIXED_COLUMNS)]) != FIXED_COLUMNS or version not in ("", str(FORMAT)):
            raise ValueError(f"{self.path} is not a log of format {FORMAT}: choose another path")
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                raise ValueError(f"{self.path} ends in half a row: remove it, or start a new log")
        return header

    def _append(self, rows: Sequence[Sequence[Any]]) -> None:
        data = _encoded(rows)
        written = self.file.write(data)
        if written < len(data):
            self.file.truncate(self.file.tell() - written)
            raise OSError(f"there is no room for another row in {self.path}")

    def _widen(self, columns: list[str], row: Sequence[Any]) -> None:
        """Replace the file by one with more columns, empty in the old rows, and with `row`."""
        path, padding = self.path.resolve(), b"," * (len(columns) - len(self.columns))
        with replacing(path) as scratch, path.open("rb") as old, scratch.open("wb") as new:
            shutil.copymode(path, scratch)
            new.write(_encoded([columns]))
            new.writelines(line + padding + b"\r\n" for line in islice(_records(old), 1, None))
            new.write(_encoded([row]))


def _row_cells(row: Any) -> dict[str, str]:
    return {f"{CONTEXT_PREFIX}{name}": _cell(value) for name, value in row.items()}


def _as_array(context: Any) -> np.ndarray:
    """A context that is no array gives one with no axes."""
    if isinstance(context, Tensor):
        context = context.detach().cpu()
        return (context.float() if context.element_size() < 4 else context).numpy()
    return np.asarray(context if isinstance(context, np.ndarray | list | tuple) else 0)


def _encoded(rows: Sequence[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="replace")


def _records(lines: Iterable[bytes]) -> Iterator[bytes]:
    """A CSV file's rows as they were written, without their ends. Quoted cells may span lines."""
    record = b""
    for line in lines:
        record += line
        if record.count(b'"') % 2 == 0:
            yield record.rstrip(b"\r\n")
            record = b""


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if (word := str(value)) in ("None", "nan", "<NA>", "NaT") else word
    return ("'" if _FORMULA.match(value) else "") + value.replace("\0", " ")
