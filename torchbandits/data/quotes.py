"""Finding a stray quote in delimited text, which makes one cell of the rows that follow it."""

import re
from functools import cache

import pandas as pd

_NUMBER = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?")


def line_of_stray_quote(cells: pd.DataFrame, separator: str) -> int | None:
    """The first line on which a cell of several lines begins, whose lines look like rows."""
    breaks = cells.apply(lambda column: column.str.count("\n"))

    @cache
    def values(column: int) -> frozenset[str]:
        return frozenset(cells.iloc[:, column])

    @cache
    def holds_numbers(column: int) -> bool:
        return 2 * sum(map(bool, map(_NUMBER.fullmatch, values(column)))) >= len(values(column))

    def fits(text: str, column: int) -> bool:
        return text in values(column) or (bool(_NUMBER.fullmatch(text)) and holds_numbers(column))

    for row, column in zip(*breaks.to_numpy().nonzero(), strict=True):
        others = _swallowed(str(cells.iloc[row, column]), column, cells.shape[1], separator)
        if others and 2 * sum(fits(text.strip(), at) for at, text in others) >= len(others):
            return int(cells.index[row] + breaks.iloc[:row].to_numpy().sum())
    return None


def _swallowed(cell: str, column: int, width: int, separator: str) -> list[tuple[int, str]]:
    """The rest of its row and the start of the next by column, if it has just the cells for it."""
    first, second, *later = (line.split(separator) for line in cell.split("\n", 2))
    if len(first) != width - column or (later and len(second) != width) or len(second) > width:
        return []
    return [*enumerate(first[1:], column + 1), *enumerate(second[:-1][:column])]
