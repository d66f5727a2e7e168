"""Rewarded decisions to the cells of the log."""

import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from torchbandits import limits
from torchbandits.data.own_log.file import LogFile
from torchbandits.data.own_log.format import (
    CONTEXT_PREFIX,
    FIXED_COLUMNS,
    FORMAT,
    MARKER,
    REST,
    TEXT,
    LogRow,
    entry_names,
)
from torchbandits.data.values import encode, encode_entries, is_visible

WIDEN_BELOW = 2**24  # bytes; a new column copies the file, which a reward must not wait long for
SEPARATORS = frozenset(";|")  # in the header, they could be taken for the table's


class LogWriter:
    """Appends to a log of any format so far. Several writers may share one."""

    def __init__(self, path: str | Path) -> None:
        self.file, self.warned = LogFile(path), False
        with self.file.opened():
            pass  # a bad path must fail now, and not at the first reward

    def write(self, rows: Sequence[LogRow]) -> None:
        """All of them, or none if it raises."""
        if not rows:
            return
        with self.file.opened():
            columns = dict.fromkeys([*self.file.columns, *FIXED_COLUMNS])
            records = [self._cells(row, columns) for row in rows]
            lines = ([cells.get(name, "") for name in columns] for cells in records)
            self.file.write(list(columns), lines)

    def _cells(self, row: LogRow, columns: dict[str, None]) -> dict[str, str]:
        """Adds to `columns` those that the context brings."""
        fixed = _fixed_cells(row)
        cells = fixed | self._context_cells(row.context, columns)
        if _length(cells) + len(columns) > limits.MAX_LINE_CHARACTERS:
            self._warn("a row was too long to be read back, so its context is left out")
            return fixed | {"form": "left out", "arm_features": ""}
        return cells

    def _context_cells(self, context: Any, columns: dict[str, None]) -> dict[str, str]:
        if isinstance(context, dict):
            return {"form": "row"} | self._row_cells(context, columns)
        if isinstance(context, np.ndarray):
            form = f"{context.dtype.name} {'x'.join(map(str, context.shape))}"
            return {"form": form} | self._array_cells(context, columns)
        if isinstance(context, str):
            return {"form": "text", TEXT if self._place(TEXT, columns) else REST: encode(context)}
        return {"form": "none" if context is None else "image"}

    def _row_cells(self, row: dict[str, Any], columns: dict[str, None]) -> dict[str, str]:
        cells, rest = {}, {}
        for name, value in row.items():
            if self._place(CONTEXT_PREFIX + name, columns):
                cells[CONTEXT_PREFIX + name] = encode(value)
            else:
                rest[name] = value
        return cells | {REST: encode(rest)} if rest else cells

    def _array_cells(self, array: np.ndarray, columns: dict[str, None]) -> dict[str, str]:
        """Only a log's first array brings columns."""
        if array.size + len(FIXED_COLUMNS) <= limits.MAX_COLUMNS:
            names = _entry_columns(array.shape)
            if not self.file.columns and len(columns) == len(FIXED_COLUMNS):
                columns |= names
            if names.keys() <= columns.keys():
                return dict(zip(names, encode_entries(array), strict=True))
        return {REST: encode(array)}

    def _place(self, name: str, columns: dict[str, None]) -> bool:
        """Whether the log has this column, or can be given it."""
        if name in columns:
            return True
        size = self.file.size
        can_widen = not self.file.columns or (size is not None and size < WIDEN_BELOW)
        is_plain = is_visible(name) and len(name) < 200 and SEPARATORS.isdisjoint(name)
        if can_widen and is_plain and len(columns) < limits.MAX_COLUMNS:
            columns[name] = None
        return name in columns

    def _warn(self, cause: str) -> None:
        if not self.warned:
            warnings.warn(f"the log {self.file.path.name} is incomplete: {cause}", stacklevel=2)
        self.warned = True


def _fixed_cells(row: LogRow) -> dict[str, str]:
    """Ids are the library's own and are written as they are, so that tables can join on them."""
    optional = {name: getattr(row, name) for name in ("available", "slot", "cost", "arm_features")}
    return {name: encode(value) for name, value in optional.items() if value is not None} | {
        MARKER: str(FORMAT),
        "id": row.id,
        "time": _time(row.rewarded),
        "arm": encode(row.arm),
        "propensity": repr(float(row.propensity)),
        "reward": repr(float(row.reward)),
        "decided": _time(row.decided),
        "slate": row.slate or "",
    }


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _length(cells: dict[str, str]) -> int:
    """At most this many characters in the file, where quotes are doubled and surround cells."""
    text = "".join(cells.values())
    return len(text) + text.count('"') + 2 * len(cells)


@lru_cache(4)
def _entry_columns(shape: tuple[int, ...]) -> dict[str, None]:
    return dict.fromkeys(CONTEXT_PREFIX + name for name in entry_names(shape))
