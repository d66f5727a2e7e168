"""The cells of a table's rows, as numbers and as words."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

Columns = Mapping[str, Sequence[Any]]

FEWEST_DECIMALS = 5  # different strings such as "3.25", from which they are numbers and not codes


def as_columns(rows: Any) -> Columns:
    """From a DataFrame, or a list of dicts or pandas rows. A cell that a row lacks is None."""
    if hasattr(rows, "columns"):
        return {str(name): column.to_numpy() for name, column in rows.items()}
    rows = [row if isinstance(row, dict) else dict(row.items()) for row in rows]
    names = dict.fromkeys(name for row in rows for name in row)
    return {str(name): [row.get(name) for row in rows] for name in names}


def as_word(cell: Any) -> str:
    """A cell as text, which is empty for None, NaN and pandas' NA."""
    if isinstance(cell, str):
        return cell.strip()
    word = str(cell)
    return "" if word in ("None", "nan", "<NA>", "NaT") else word


def as_number(cell: Any) -> float:
    """NaN for a gap or a word. A string counts if it spells a finite number."""
    try:
        number = float(cell)
    except (TypeError, ValueError):
        return math.nan
    return math.nan if isinstance(cell, str) and math.isinf(number) else number


def as_numbers(columns: Columns, names: Sequence[str], count: int) -> np.ndarray:
    """`[count, names]` in float64, which timestamps need, with NaN for gaps and words."""
    numbers = np.full((count, len(names)), math.nan)
    for position, name in enumerate(names):
        if (cells := columns.get(name)) is not None:
            numbers[:, position] = cells if _is_typed(cells) else list(map(as_number, cells))
    if np.isinf(numbers).any():
        raise ValueError(f"the column {names[np.isinf(numbers).any(0).argmax()]!r} holds infinity")
    return numbers


def words_in(cells: Sequence[Any], beside_numbers: bool) -> list[str]:
    """Without the gaps. In a column that is read as numbers, without those too."""
    if beside_numbers:
        cells = [] if _is_typed(cells) else [c for c in cells if math.isnan(as_number(c))]
    return [word for word in map(as_word, cells) if word]


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(map(as_word, cells))


def only_numbers(cells: Sequence[Any]) -> bool:
    return _is_typed(cells) or all(isinstance(c, Real | np.bool_) or not as_word(c) for c in cells)


def mostly_numbers(cells: Sequence[Any]) -> bool:
    """Strings of digits alone are codes, unless they have decimals and seldom repeat."""
    if only_numbers(cells):
        return True
    present = [cell for cell in cells if as_word(cell)]
    numbers = [cell for cell in present if not math.isnan(as_number(cell))]
    if all(isinstance(cell, str) for cell in numbers):
        decimals = len({cell for cell in numbers if "." in cell})
        return decimals >= FEWEST_DECIMALS and 2 * decimals > len(present)
    return 2 * len(numbers) >= len(present)


def _is_typed(cells: Sequence[Any]) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf"
