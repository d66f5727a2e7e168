"""JSON Lines as a table: a row for each line, and a column for each path to a field."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from torchbandits import limits
from torchbandits.limits import require_within


def is_json(head: list[str]) -> bool:
    """By a file's first lines. An array of objects counts, so that it is refused as what it is."""
    return bool(re.match(r'\s*(\[\s*)?\{\s*["}]', "".join(head[:20])))


def read_json_lines(lines: Iterable[str], name: str, first_line: int) -> pd.DataFrame:
    """Indexed by line. A field inside another is named as in `user.age`, and lists stay lists."""
    rows: dict[int, dict[str, Any]] = {}
    columns: set[str] = set()
    for number, line in enumerate(lines, first_line):
        if line.strip():
            rows[number] = _row(line, f"line {number} of {name}")
            columns.update(rows[number])
            _require_small(len(rows), len(columns), name)
    return pd.DataFrame(list(rows.values()), list(rows), dtype=object)


def spread_lists(column: pd.Series) -> dict[str, pd.Series]:
    """A column for each position in its lists, named as in `sizes.0` and `items.0.price`."""
    if column.dtype != object or not any(isinstance(cell, list) for cell in column):
        return {str(column.name): column}
    rows = [dict(_fields(cell, str(column.name), (dict, list))) for cell in column]
    _require_small(len(rows), len(set().union(*rows)), f"the field {column.name!r}")
    spread = pd.DataFrame(rows, column.index, dtype=object).dropna(axis=1, how="all")
    return {str(name): cells for name, cells in spread.items()}


def _row(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
        fields = list(_fields(record, "", (dict,))) if isinstance(record, dict) else None
    except (ValueError, RecursionError):
        fields = None
    if fields is None:
        raise ValueError(f"{where} is not a JSON object: each line must hold one, whole")
    if len(row := dict(fields)) < len(fields):
        raise ValueError(f"{where} has two fields with the same path: rename the one with a dot")
    return row


def _fields(value: Any, path: str, opened: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    if type(value) not in opened:
        yield path, value
        return
    pairs: Any = value.items() if isinstance(value, dict) else enumerate(value)
    for key, inner in pairs:
        yield from _fields(inner, f"{path}.{key}" if path else key, opened)


def _require_small(rows: int, columns: int, name: str) -> None:
    require_within(limits.MAX_COLUMNS, columns, name, "columns")
    require_within(limits.MAX_CELLS, rows * columns, name, "cells")
