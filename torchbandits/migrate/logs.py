"""Rows of a CSV log in earlier formats, respelled as today's.

Format 2 needs nothing: format 3 only adds kinds of value, and rows with no reward.
"""

import json
from typing import Any

import numpy as np
import pandas as pd

from torchbandits.data.codec import encode
from torchbandits.data.csv_log import CONTEXT_PREFIX, TEXT, shape_of_entries
from torchbandits.data.numbers import GAPS, NumberFormat


def with_types(cells: pd.DataFrame, is_first_format: np.ndarray) -> pd.DataFrame:
    """Format 1 has no types. A column holds numbers if all its cells, old and new, look so."""
    if not is_first_format.any():
        return cells
    old, later = cells[is_first_format], cells[~is_first_format]
    both = pd.concat([old.assign(**_changed(old, later)), later]).fillna("")
    return both.iloc[np.argsort(np.argsort(~is_first_format, kind="stable"))]


def _changed(cells: pd.DataFrame, later: pd.DataFrame) -> dict[str, Any]:
    filled = [name for name in cells.columns if (cells[name] != "").any()]
    changed: dict[str, Any] = {n: _strings(cells[n]) for n in ("arm", TEXT) if n in cells}
    if "available" in cells:
        offers = cells["available"]
        changed["available"] = offers.map({cell: _offer(cell) for cell in offers.unique()})
    if TEXT in filled:
        return changed | {"form": "text"}
    columns = [name for name in filled if name.startswith(CONTEXT_PREFIX)]
    names = [name.removeprefix(CONTEXT_PREFIX) for name in columns]
    numeric = {c: _numbers(cells[c]) for c in columns if not _holds_words(later[c])}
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


def _holds_words(cells: pd.Series) -> bool:
    return bool((NumberFormat().respelled(cells[~cells.isin(["", "null"])]) == "").any())


def _numbers(cells: pd.Series) -> pd.Series | None:
    """None for a column of strings. No number is written with a zero in front, as 01234 is."""
    respelled = NumberFormat().respelled(cells)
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
