"""Rows of format 1, whose cells have no types, respelled as format 2 would have written them."""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd

from torchbandits.data.numbers import GAPS, NumberFormat
from torchbandits.data.own_log.format import CONTEXT_PREFIX, TEXT, shape_of_entries
from torchbandits.data.values import encode


def upgraded(cells: pd.DataFrame, numbers: NumberFormat, later: Sequence[Any]) -> dict[str, Any]:
    """The columns that change. The contexts of `later` rows show which columns hold strings."""
    filled = [name for name in cells.columns if (cells[name] != "").any()]
    changed: dict[str, Any] = {n: _strings(cells[n]) for n in ("arm", TEXT) if n in cells}
    if "available" in cells:
        offers = cells["available"]
        changed["available"] = offers.map({cell: _offer(cell) for cell in offers.unique()})
    if TEXT in filled:
        return changed | {"form": "text"}
    columns = [name for name in filled if name.startswith(CONTEXT_PREFIX)]
    names = [name.removeprefix(CONTEXT_PREFIX) for name in columns]
    rows = [context for context in later if isinstance(context, dict)]
    worded = {name for row in rows for name, value in row.items() if isinstance(value, str)}
    pairs = zip(names, columns, strict=True)
    numeric = {c: _numbers(cells[c], numbers) for name, c in pairs if name not in worded}
    changed |= {c: _strings(cells[c]) if numeric.get(c) is None else numeric[c] for c in columns}
    shape = shape_of_entries(names)
    if shape is None or any(numeric.get(column) is None for column in columns):
        return changed | {"form": "row" if columns else "none"}
    is_blank = (cells[columns] == "").all(axis=1)
    form = f"float64 {'x'.join(map(str, shape))}"
    return changed | {"form": is_blank.map({True: "left out", False: form})}


def _strings(cells: pd.Series) -> pd.Series:
    spellings = {cell: encode(cell.removeprefix("'").strip()) for cell in cells.unique()}
    return cells.map(spellings)


def _numbers(cells: pd.Series, numbers: NumberFormat) -> pd.Series | None:
    """None for a column of strings. No number is written with a zero in front, as 01234 is."""
    respelled = numbers.respelled(cells)
    others = cells[respelled == ""].str.lower()
    if len(others) == len(cells) or not others.isin(GAPS).all() or cells.str.match(r"0\d").any():
        return None
    return respelled


def _offer(cell: str) -> str:
    """Its arms lose their outer spaces, as the played ones do."""
    try:
        return encode([str(name).strip() for name in json.loads(cell)])
    except (ValueError, TypeError, RecursionError):
        return cell
