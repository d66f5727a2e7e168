"""A bandit's own log: from its cells to `LogRow`s, and from those to a table of columns."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from torchbandits import limits
from torchbandits.data.codec import DTYPES, decode
from torchbandits.data.csv_log import (
    CONTEXT_PREFIX,
    FORMAT,
    MARKER,
    REST,
    TEXT,
    LogRow,
    entry_names,
)
from torchbandits.data.numbers import NumberFormat, as_words
from torchbandits.limits import require_within
from torchbandits.migrate.logs import with_types

EXACT_IN_FLOAT = 2**53
ABSENT = object()  # an empty cell: the row had no such column, which is not the same as None


def read_rows(table: pd.DataFrame, numbers: NumberFormat) -> list[LogRow]:
    """`table` holds the file's cells, or what pandas made of them."""
    cells = table.apply(as_words)
    versions = pd.to_numeric(cells[MARKER], errors="coerce").to_numpy()
    if len(unknown := cells.index[~np.isin(versions, range(1, FORMAT + 1))]):
        raise ValueError(
            f"row {unknown[0]} of the log is not in format {FORMAT} or earlier, which are those "
            "that this version of torchbandits reads"
        )
    if numbers.decimal == ",":  # a spreadsheet saved it; text like this has an apostrophe
        cells = cells.replace(r"^(-?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2", regex=True)
    return _Cells(with_types(cells, versions == 1)).rows()


def outcome_table(rows: Sequence[LogRow], index: pd.Index) -> dict[str, pd.Series]:
    """An arm is its name as a string, with its outer spaces."""
    arms = [None if row.arm is None else str(row.arm) for row in rows]
    columns = {"arm": pd.Series(arms, index, object)}
    for name in ("propensity", "reward", "slot", "cost", "decided"):
        columns[name] = pd.Series([getattr(row, name) for row in rows], index, "float64")
    for name in ("id", "slate", "available"):
        columns[name] = pd.Series([getattr(row, name) for row in rows], index, object)
    return columns


def context_table(contexts: Sequence[Any], index: pd.Index) -> tuple[pd.DataFrame, bool]:
    """The columns under the log's names for them, and whether they are an array's entries."""
    if not any(isinstance(context, dict | str) for context in contexts):
        first = next((each for each in contexts if isinstance(each, np.ndarray)), None)
        if first is not None:
            return _array_table(contexts, first.shape, index), True
    rows = [context if isinstance(context, dict) else {} for context in contexts]
    names = dict.fromkeys(name for row in rows for name in row)
    require_within(limits.MAX_CELLS, len(names) * len(rows), "the log", "cells")
    columns = {CONTEXT_PREFIX + n: _column([row.get(n) for row in rows], index) for n in names}
    if any(isinstance(context, str) for context in contexts):
        texts = [context if isinstance(context, str) else "" for context in contexts]
        columns[TEXT] = pd.Series(texts, index, object)
    return frame_of(columns, index), False


def frame_of(columns: dict[str, pd.Series], index: pd.Index) -> pd.DataFrame:
    """pandas' own strings cannot hold all of Python's, so the names stay objects."""
    frame = pd.DataFrame(dict(enumerate(columns.values())), index)
    return frame.set_axis(pd.Index(list(columns), dtype="object"), axis=1)


class _Cells:
    def __init__(self, cells: pd.DataFrame) -> None:
        self.cells = cells

    def rows(self) -> list[LogRow]:
        fields = {
            "id": self._column("id", str, ""),
            "arm": self._column("arm", decode),
            "propensity": self._column("propensity", _number),
            "reward": self._column("reward", _number),
            "context": self._contexts(),
            "available": self._column("available", _offer),
            "decided": self._column("decided", _seconds),
            "rewarded": self._column("time", _seconds),
            "slate": self._column("slate", str),
            "slot": self._column("slot", lambda cell: int(float(cell))),
            "cost": self._column("cost", _number),
            "arm_features": self._column("arm_features", decode),
        }
        return list(map(LogRow, *(fields[name] for name in LogRow._fields)))

    def _column(self, name: str, read: Callable[[str], Any], gap: Any = None) -> list[Any]:
        """Each spelling is read once, so equal cells share their value."""
        if name not in self.cells:
            return [gap] * len(self.cells)
        codes, spellings = pd.factorize(self.cells[name])
        values: list[Any] = []
        try:
            values.extend(read(cell) if cell else gap for cell in spellings.tolist())
        except (ValueError, OverflowError) as error:
            raise self._unreadable(int((codes == len(values)).argmax()), name, error) from None
        return [values[code] for code in codes.tolist()]

    def _unreadable(self, position: int, name: str, cause: object) -> ValueError:
        cell = self.cells[name].iloc[position]
        comma = '; for decimal commas, set `decimal=","`' * bool(re.match(r"-?\d+,\d", cell))
        where = f"row {self.cells.index[position]} of the log cannot be read in the column {name!r}"
        return ValueError(f"{where}: {cause}{comma}")

    def _contexts(self) -> list[Any]:
        contexts, forms = self._column(REST, decode), np.array(self._column("form", str, "none"))
        for form in set(forms.tolist()) - {"none", "image", "left out"}:
            has_form = forms == form
            if form != "row":
                has_form &= np.array([context is None for context in contexts])
            positions = has_form.nonzero()[0].tolist()
            own = _Cells(self.cells[has_form])
            found = own._of_form(form) if positions else []
            for position, context in zip(positions, found, strict=True):
                rest = contexts[position]
                contexts[position] = context | rest if isinstance(rest, dict) else context
        return contexts

    def _of_form(self, form: str) -> list[Any]:
        if form == "text":
            return self._column(TEXT, decode, "")
        if form != "row":
            return list(self._arrays(form))
        columns = [name for name in self.cells.columns if name.startswith(CONTEXT_PREFIX)]
        names = [name.removeprefix(CONTEXT_PREFIX) for name in columns]
        values = [self._column(name, decode, ABSENT) for name in columns]
        return [
            {name: value for name, value in zip(names, row, strict=True) if value is not ABSENT}
            for row in (zip(*values, strict=True) if values else repeat((), len(self.cells)))
        ]

    def _arrays(self, form: str) -> np.ndarray:
        """`[rows, ...]`, for a form such as "float32 2x3"."""
        kind, _, sides = form.partition(" ")
        if kind not in DTYPES or not re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9})*", sides):
            raise self._unreadable(0, "form", f"{form!r:.40} is not a form of context")
        dtype, shape = np.dtype(kind), [int(side) for side in sides.split("x")]
        fits = 0 < math.prod(shape) <= self.cells.shape[1] and min(shape) > 0
        names = [CONTEXT_PREFIX + name for name in entry_names(shape)] if fits else []
        if not names or not set(names) <= set(self.cells.columns):
            raise self._unreadable(0, "form", f"the log has no columns for {form!r:.40}")
        entries = [self._entries(name, dtype) for name in names]
        return np.stack(entries, -1).reshape(len(self.cells), *shape)

    def _entries(self, name: str, dtype: np.dtype) -> np.ndarray:
        exact = dtype if dtype.kind in "iu" else np.float64
        try:
            return self.cells[name].to_numpy(object).astype(exact).astype(dtype)
        except (ValueError, OverflowError):  # the slow way names the row
            return np.array(self._column(name, _number, math.nan)).astype(dtype)


def _number(cell: str) -> float:
    if not isinstance(value := decode(cell), int | float):
        raise ValueError(f"{cell!r:.40} is not a number")
    return float(value)


def _offer(cell: str) -> tuple[Any, ...] | int:
    offer = decode(cell)
    return tuple(offer) if isinstance(offer, list) else int(_number(cell))


def _seconds(cell: str) -> float | None:
    """None for a time that a spreadsheet has respelled. The log is then read as it stands."""
    try:
        return datetime.fromisoformat(cell).timestamp()
    except ValueError:
        return None


def _array_table(contexts: Sequence[Any], shape: tuple[int, ...], index: pd.Index) -> pd.DataFrame:
    """A context of another shape leaves its row blank."""
    blank = np.full(shape, np.nan)
    require_within(limits.MAX_CELLS, blank.size * len(contexts), "the log", "cells")
    arrays = [each if getattr(each, "shape", None) == shape else blank for each in contexts]
    names = [CONTEXT_PREFIX + name for name in entry_names(shape)]
    return pd.DataFrame(np.array(arrays, np.float64).reshape(len(arrays), -1), index, names)


def _column(cells: list[Any], index: pd.Index) -> pd.Series:
    """float64 where that changes no value, and otherwise the cells as they are."""
    is_numeric = all(
        cell is None or type(cell) is float or (type(cell) is int and abs(cell) <= EXACT_IN_FLOAT)
        for cell in cells
    )
    return pd.Series(cells, index, "float64" if is_numeric else object)
