"""Rewarded decisions as a table, which is what maps are ranked and policies are replayed on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from torchbandits import limits
from torchbandits.data.own_log.format import CONTEXT_PREFIX, TEXT, LogRow, entry_names
from torchbandits.limits import require_within

EXACT_IN_FLOAT = 2**53


def outcome_table(rows: Sequence[LogRow], index: pd.Index) -> dict[str, pd.Series]:
    """An arm is its name as a string, with its outer spaces."""
    arms = [None if row.arm is None else str(row.arm) for row in rows]
    columns = {"arm": pd.Series(arms, index, object)}
    for name in ("propensity", "reward", "slot", "cost"):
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
