"""A bandit's own log: from its cells to `LogRow`s, and from those to a table of columns."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cache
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
    entry_columns,
)
from torchbandits.data.numbers import NumberFormat, as_words
from torchbandits.limits import require_within
from torchbandits.migrate.logs import with_types

EXACT_IN_FLOAT = 2**53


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
    cells = with_types(cells, versions == 1)
    names, parsed = cells.columns.tolist(), cache(lambda parse, cell: parse(cell))
    lines = zip(cells.index, cells.to_numpy(object), strict=True)
    return [_row(number, dict(zip(names, line, strict=True)), parsed) for number, line in lines]


def _row(number: int, cells: Mapping[str, str], parsed: Callable[..., Any]) -> LogRow:
    """`parsed` reads each spelling once, so that equal cells share their value."""

    def read(name: str, parse: Callable[[str], Any] = decode) -> Any:
        try:
            return parsed(parse, cells[name]) if cells.get(name) else None
        except (ValueError, OverflowError) as error:
            hint = '; for decimal commas, set `decimal=","`'
            hint = hint if re.match(r"-?\d+,\d", cells[name]) else ""
            where = f"row {number} of the log cannot be read in the column {name!r}"
            raise ValueError(f"{where}: {error}{hint}") from None

    context, form = read(REST), cells.get("form") or "none"
    if form == "row":  # an empty cell is a column that the row lacked, which is not None
        own = (name for name in cells if name.startswith(CONTEXT_PREFIX) and cells[name])
        rest = context if isinstance(context, dict) else {}
        context = {name.removeprefix(CONTEXT_PREFIX): read(name) for name in own} | rest
    elif context is None and form == "text":
        context = read(TEXT) or ""
    elif context is None and form not in ("none", "image", "left out"):
        dtype, shape, names = read("form", _array_form)
        if not names.keys() <= cells.keys():
            raise ValueError(f"the log has no columns for the {form!r:.40} of row {number}")
        try:
            exact = dtype if dtype.kind in "iu" else float
            entries = np.array([cells[name] for name in names], exact)
        except (ValueError, OverflowError):  # the slow way names the cell
            entries = np.array([read(name, _number) for name in names], float)
        context = entries.astype(dtype).reshape(shape)
    return LogRow(
        id=cells.get("id", ""),
        arm=read("arm"),
        propensity=read("propensity", _number),
        reward=read("reward", _number),
        context=context,
        available=read("available", _offer),
        decided=_seconds(cells.get("decided", "")),
        rewarded=_seconds(cells.get("time", "")),
        slate=read("slate", str),
        slot=read("slot", _whole),
        cost=read("cost", _number),
        arm_features=read("arm_features"),
    )


def _number(cell: str) -> float:
    if not isinstance(value := decode(cell), int | float):
        raise ValueError(f"{cell!r:.40} is not a number")
    return float(value)


def _whole(cell: str) -> int:
    return int(_number(cell))


def _offer(cell: str) -> tuple[Any, ...] | int:
    return tuple(offer) if isinstance(offer := decode(cell), list) else _whole(cell)


def _seconds(cell: str) -> float | None:
    """None for a time that a spreadsheet has respelled. The log is then read as it stands."""
    try:
        return datetime.fromisoformat(cell).timestamp()
    except ValueError:
        return None


def _array_form(form: str) -> tuple[np.dtype, tuple[int, ...], dict[str, None]]:
    """The dtype, the shape and the columns of a form such as "float32 2x3"."""
    found = re.fullmatch(rf"({'|'.join(DTYPES)}) ([1-9][0-9]{{0,8}}(x[1-9][0-9]{{0,8}})*)", form)
    if not found or math.prod(shape := tuple(map(int, found[2].split("x")))) > limits.MAX_COLUMNS:
        raise ValueError(f"{form!r:.40} is not a form of context")
    return np.dtype(found[1]), shape, entry_columns(shape)


def columns_of(rows: Sequence[LogRow], index: pd.Index) -> tuple[dict[str, pd.Series], bool]:
    """The rows' fields and their contexts' columns, and whether those are an array's entries."""
    names = "id", "propensity", "decided", "slate", "slot", "cost"
    columns = {name: _column([getattr(row, name) for row in rows], index) for name in names}
    columns["arm"] = _column([None if row.arm is None else str(row.arm) for row in rows], index)
    columns["available"] = pd.Series([row.available for row in rows], index, object)
    contexts = [row.context for row in rows]
    first = next((each for each in contexts if isinstance(each, np.ndarray)), None)
    if first is not None and not any(isinstance(each, dict | str) for each in contexts):
        require_within(limits.MAX_CELLS, first.size * len(rows), "the log", "cells")
        blank = np.full(first.shape, np.nan)  # for a context of another shape
        arrays = [x if getattr(x, "shape", None) == first.shape else blank for x in contexts]
        entries = np.array(arrays, np.float64).reshape(len(rows), -1).T
        pairs = zip(entry_columns(first.shape), entries, strict=True)
        return columns | {name: pd.Series(values, index) for name, values in pairs}, True
    dicts = [each if isinstance(each, dict) else {} for each in contexts]
    keys = dict.fromkeys(key for each in dicts for key in each)
    require_within(limits.MAX_CELLS, len(keys) * len(rows), "the log", "cells")
    columns |= {CONTEXT_PREFIX + key: _column([d.get(key) for d in dicts], index) for key in keys}
    if any(isinstance(each, str) for each in contexts):
        columns[TEXT] = _column([each if isinstance(each, str) else "" for each in contexts], index)
    return columns, False


def _column(cells: list[Any], index: pd.Index) -> pd.Series:
    """float64 where that changes no value, and otherwise the cells as they are."""
    is_numeric = all(
        cell is None or type(cell) is float or (type(cell) is int and abs(cell) <= EXACT_IN_FLOAT)
        for cell in cells
    )
    return pd.Series(cells, index, "float64" if is_numeric else object)
