"""The cells of the log back to rewarded decisions, whichever format each row is in."""

import math
import re
from collections.abc import Callable
from datetime import datetime
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from torchbandits.data.numbers import NumberFormat, as_words
from torchbandits.data.own_log import first_format
from torchbandits.data.own_log.format import (
    CONTEXT_PREFIX,
    FORMAT,
    MARKER,
    REST,
    TEXT,
    LogRow,
    entry_names,
)
from torchbandits.data.values import decode, numeric_dtype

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
    is_old = versions == 1
    new = _Cells(cells[~is_old], numbers).rows()
    if not is_old.any():
        return new
    old = cells[is_old]
    old = old.assign(**first_format.upgraded(old, numbers, [row.context for row in new]))
    sources = iter(new), iter(_Cells(old, numbers).rows())
    return [next(sources[which]) for which in is_old.tolist()]


class _Cells:
    def __init__(self, cells: pd.DataFrame, numbers: NumberFormat) -> None:
        self.cells = cells
        if numbers.decimal == ",":  # a spreadsheet saved it; text like this has an apostrophe
            self.cells = cells.replace(r"^(-?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2", regex=True)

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
            own = _Cells(self.cells[has_form], NumberFormat(".", None))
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
        try:
            kind, _, sides = form.partition(" ")
            dtype, shape = numeric_dtype(kind), [int(side) for side in sides.split("x")]
        except ValueError:
            raise self._unreadable(0, "form", f"{form!r:.40} is not a form of context") from None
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
    """None for a time that a spreadsheet has respelled, since no estimate depends on it."""
    try:
        return datetime.fromisoformat(cell).timestamp()
    except ValueError:
        return None
