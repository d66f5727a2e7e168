"""Rows as services hold them, to flat columns of numbers, categories and tags.

A part of a cell gets a column of its own: `user.age` for a nested field, `vector.0` for an entry
of a list of floats, and `time::hour` for what a time tells.
"""

import datetime as dt
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

from torchbandits.limits import MAX_CELLS, MAX_COLUMNS, MAX_TEXT_CHARACTERS, require_within

Columns = dict[str, Sequence[Any]]  # a cell is None, a number, a string or a tuple of tags
Plain = Collection[str | None]  # the columns that are never read as times or ids

MAX_DEPTH = 8  # dicts and lists within one another, the row included
MAX_TAGS = 1_000  # in one list
MAX_ROW_CHARACTERS = 2 * MAX_TEXT_CHARACTERS
LARGEST_INTEGER = 10**300

NUMBER_TYPES = frozenset({float, int, bool, type(None)})
ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:$|[T ]\d\d:\d\d)|\d\d:\d\d(?:$|:\d\d)")
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
WORDS = "::words"  # follows the name of a column of texts, in that of their words
GOLDEN = (5**0.5 - 1) / 2


def checked_row(row: Any) -> dict[str, Any]:
    """An independent copy of a dict or a pandas row, or `ValueError` if it is past a limit.

    It holds None, ints, finite floats, strings, datetimes, dates, times, lists, and dicts by
    strings. NaN becomes None, a dataclass or a named tuple a dict, a tuple, a set or an array a
    list, a duration its seconds, and any other single value its `str`.
    """
    if hasattr(row, "columns"):
        raise ValueError("a context is one row; for a whole DataFrame use choose_batch")
    require_within(MAX_COLUMNS, len(row), "a row", "columns")
    copier = _Copier(len(row))
    return {
        copier.text(name): cell
        if type(cell) is float and cell - cell == 0
        else copier.cell(name, cell, 1)
        for name, cell in row.items()
    }


class _Copier:
    """Counts one row's values and characters as it goes, so that a huge one is refused early."""

    def __init__(self, values: int = 0) -> None:
        self.values, self.characters = values, 0

    def text(self, value: object) -> str:
        text = str.__str__(value) if isinstance(value, str) else str(value)
        self.characters += len(text)
        if self.characters > MAX_ROW_CHARACTERS:
            require_within(MAX_ROW_CHARACTERS, self.characters, "a row", "characters")
        return text

    def cell(self, name: object, cell: Any, depth: int) -> Any:
        if cell is None or (type(cell) is int and abs(cell) < LARGEST_INTEGER):
            return cell
        if isinstance(cell, str):
            return self.text(cell)
        if isinstance(cell, np.datetime64 | np.timedelta64):
            return self.cell(name, cell.astype(f"{cell.dtype.char}8[us]").item(), depth)
        if isinstance(cell, np.generic | Tensor | np.ndarray) and cell.ndim == 0:
            return self.cell(name, float(cell) if type(cell) is np.longdouble else cell.item(), 1)
        if isinstance(cell, Real | Decimal):
            return _number(name, cell)
        if is_dataclass(cell) or hasattr(cell, "_fields"):
            names = getattr(cell, "_fields", None) or [field.name for field in fields(cell)]
            cell = {field: getattr(cell, field) for field in names}
        if hasattr(cell, "__len__") and not isinstance(cell, bytes | bytearray):
            return self._collection(name, cell, depth + 1)
        if isinstance(cell, bytes | bytearray | Iterator):
            raise ValueError(f"the column {name!r:.60} cannot hold a {type(cell).__name__}")
        if isinstance(cell, dt.date | dt.time) and cell == cell:  # pandas' NaT is a date too
            return cell.to_pydatetime(warn=False) if hasattr(cell, "to_pydatetime") else cell
        if isinstance(cell, dt.timedelta):
            return cell.total_seconds()
        return None if str(cell) in ("<NA>", "NaT") else self.text(cell)

    def _collection(self, name: object, cells: Any, depth: int) -> dict[str, Any] | list[Any]:
        subject, self.values = f"the column {name!r:.60}", self.values + len(cells)
        require_within(MAX_DEPTH, depth, subject, "levels of dicts and lists")
        require_within(MAX_COLUMNS, self.values, f"a row, with {subject},", "values")
        if isinstance(cells, Mapping):
            return {self.text(key): self.cell(name, cell, depth) for key, cell in cells.items()}
        if not isinstance(cells, Collection) or hasattr(cells, "columns"):
            raise ValueError(f"{subject} cannot hold a {type(cells).__name__}")
        copied = [self.cell(name, cell, depth) for cell in cells]
        if len(copied) > MAX_TAGS and not _is_vector(copied):
            require_within(MAX_TAGS, len(copied), subject, "tags")
        return sorted(copied, key=str) if isinstance(cells, set | frozenset) else copied


def _number(name: object, cell: Any) -> float | None:
    if isinstance(cell, Integral | Decimal) and cell == cell and abs(cell) >= LARGEST_INTEGER:  # type: ignore[operator]
        raise ValueError(f"the column {name!r:.60} holds a number of more than 300 digits")
    if isinstance(cell, Integral):
        return int(cell)
    if math.isinf(cell):
        raise ValueError(f"the column {name!r:.60} holds infinity")
    return None if math.isnan(cell) else float(cell)


@dataclass(frozen=True)
class CellReader:
    """The section "cells" of a recipe, and the reading of rows that it sets."""

    time_parts: tuple[str, ...] = ("hour", "cos", "sin", "weekday", "month", "year")
    id_names: str = r"(?:^|[_. -])(?i:id)$|[a-z]I[dD]$"  # whose whole numbers are categories
    most_words: int = 128  # of one text
    numeric_share: float = 0.5  # of a column's cells, from which it holds numbers
    fewest_decimals: int = 5  # different strings such as "3.25", from which they are not codes

    def columns(self, rows: Any, plain: Plain = ()) -> Columns:
        """From a DataFrame, or a list of dicts or pandas rows. A cell that a row lacks is None."""
        if hasattr(rows, "columns"):
            given = [(str(name), column.to_numpy()) for name, column in rows.items()]
        else:
            rows = [row if isinstance(row, dict) else dict(row.items()) for row in rows]
            names = dict.fromkeys(name for row in rows for name in row)
            require_within(MAX_COLUMNS, len(names), "a row", "columns")
            given = [(str(name), [row.get(name) for row in rows]) for name in names]
        columns = Columns()
        for name, cells in given:
            is_flat = _is_flat(cells) and not _is_id(self.id_names, name)
            parts = {name: cells} if is_flat else self._split(name, cells, plain)
            for part, own in parts.items():
                columns[part] = _merged(part, columns[part], own) if part in columns else own
        require_within(MAX_COLUMNS, len(columns), "a row", "columns")
        return columns

    def _split(self, name: str, cells: Sequence[Any], plain: Plain) -> Columns:
        parts: dict[str, Any] = {}
        for row, cell in enumerate(cells):
            for part, value in self.parts(name, _Copier().cell(name, cell, 1), plain):
                if part not in parts:
                    subject = f"the column {name!r}"
                    require_within(MAX_COLUMNS, len(parts) + 1, subject, "parts")
                    require_within(MAX_CELLS, len(parts) * len(cells), subject, "cells")
                    parts[part] = [None] * len(cells)
                parts[part][row] = value
        return parts or {name: [None] * len(cells)}

    def parts(self, name: str, cell: Any, plain: Plain = ()) -> Iterator[tuple[str, Any]]:
        """The flat columns of one checked cell, with their values."""
        if type(cell) is float and cell % 1:  # most cells, and never an id
            yield name, cell
        elif isinstance(cell, dict):
            for key, value in cell.items():
                yield from self.parts(f"{name}.{key}", value, plain)
        elif isinstance(cell, list) and _is_vector(cell):
            yield from ((f"{name}.{at}", value) for at, value in enumerate(cell))
        elif isinstance(cell, list):
            yield from _gathered(name, (p for each in cell for p in self.parts(name, each, plain)))
        elif name in plain:
            yield name, cell
        elif self.time_parts and (time := _as_time(cell)) is not None:
            told = _told_by(time)
            yield from ((f"{name}::{part}", told[part]) for part in self.time_parts if part in told)
        elif isinstance(cell, int | float) and cell % 1 == 0 and _is_id(self.id_names, name):
            yield name, str(int(cell))
        elif cell is not None:
            yield name, cell

    def words(self, cell: Any) -> tuple[str, ...] | None:
        """The different words of a text, in lower case and without those that hold digits."""
        if not isinstance(cell, str):
            return None
        words = filter(str.isalpha, WORD.findall(cell[: 16 * self.most_words].casefold()))
        return tuple(dict.fromkeys(words))[: self.most_words] or None

    def is_text(self, cells: Sequence[Any]) -> bool:
        """Whether the cells seldom repeat, but their words do. A few cells are judged by length."""
        given = [cell for cell in cells[:: len(cells) // 512 + 1] if isinstance(cell, str)]
        texts = [self.words(text) or () for text in set(given)]
        counts = Counter(word for text in texts for word in text)
        if len(given) < 16:
            return counts.total() >= 4 * len(texts) > 0
        shared = sum(count for count in counts.values() if 1 < count < 0.95 * len(texts))
        varied = len(texts) > min(len(given) / 2, 32)
        return varied and counts.total() >= 2 * len(texts) and 2 * shared >= len(texts)

    def holds_numbers(self, cells: Sequence[Any]) -> bool:
        """Strings of digits alone are codes, unless they have decimals and seldom repeat."""
        if _is_typed(cells) or all(isinstance(c, Real | np.bool_) or not as_word(c) for c in cells):
            return True
        present = [cell for cell in cells if as_word(cell)]
        numbers = [cell for cell in present if not math.isnan(as_number(cell))]
        least = self.numeric_share * len(present)
        if all(isinstance(cell, str) for cell in numbers):
            decimals = len({cell for cell in numbers if "." in cell})
            return decimals >= self.fewest_decimals and decimals > least
        return len(numbers) >= least


def _is_flat(cells: Sequence[Any]) -> bool:
    """Whether there are only numbers, and strings that are not times."""
    if _is_typed(cells) or NUMBER_TYPES.issuperset(types := set(map(type, cells))):
        return True
    strings = (cell for cell in cells if type(cell) is str)
    return types - NUMBER_TYPES == {str} and not any(map(ISO_TIME.match, strings))


@lru_cache(maxsize=MAX_COLUMNS)
def _is_id(pattern: str, name: str) -> bool:
    return bool(pattern and re.search(pattern, name))


def _is_vector(cells: list[Any]) -> bool:
    """Whole numbers alone are taken for ids, unless they are flags."""
    types = set(map(type, cells))
    return types <= NUMBER_TYPES and (float in types or (len(cells) > 1 and set(cells) <= {0, 1}))


def _gathered(name: str, parts: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A list's entries as tags. Of dicts, each field gives tags, or the mean of its numbers."""
    found: dict[str, list[Any]] = {}
    for part, value in parts:
        found.setdefault(part, []).extend(value if type(value) is tuple else [value])
    for part, values in found.items():
        if part != name and all(isinstance(value, int | float) for value in values):
            yield part, sum(values) / len(values)
        elif tags := tuple(dict.fromkeys(filter(None, map(as_word, values)))):
            yield part, tags


def _merged(name: str, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Some rows may give a field nested, and others under its dotted name."""
    if any(as_word(a) and as_word(b) for a, b in zip(first, second, strict=True)):
        raise ValueError(f"a row gives the column {name!r} twice, by its name or nested")
    return [a if as_word(a) else b for a, b in zip(first, second, strict=True)]


def _as_time(cell: Any) -> dt.date | dt.time | None:
    if not (isinstance(cell, str) and ISO_TIME.match(cell)):
        return cell if isinstance(cell, dt.date | dt.time) else None
    kind: Any = dt.time if cell[2] == ":" else dt.date if len(cell) == 10 else dt.datetime
    try:
        return kind.fromisoformat(cell.strip().removesuffix(" UTC"))
    except ValueError:
        return None


def _told_by(time: dt.date | dt.time) -> dict[str, Any]:
    """By the clock that the time was given in, whatever its zone."""
    told: dict[str, Any] = {}
    if isinstance(time, dt.datetime | dt.time):
        angle = (hour := time.hour + time.minute / 60) * math.pi / 12
        told |= {"hour": hour, "cos": math.cos(angle), "sin": math.sin(angle)}
    if isinstance(time, dt.date):
        told |= {"weekday": f"day {time.weekday()}", "month": time.month, "year": time.year}
    return told


def with_whole_cycles(columns: Columns) -> Columns:
    """With times from all over a year in place of the given ones, to take statistics from.

    A stream's first rows may all be from one hour, but the range of an hour is known.
    """
    cycles = {"hour", "cos", "sin", "weekday", "month"}
    names = [name for name in columns if "::" in name and name.rpartition("::")[2] in cycles]
    if not names:
        return columns
    turns, start = range(len(columns[names[0]])), dt.datetime(2001, 1, 1)
    days = (7 * (turn * 19 % 52) + turn % 7 + turn * GOLDEN % 1 for turn in turns)
    told, spread = [_told_by(start + dt.timedelta(day)) for day in days], Columns()
    for name in names:
        part, pairs = name.rpartition("::")[2], zip(columns[name], told, strict=True)
        spread[name] = [None if cell is None else time[part] for cell, time in pairs]
    return columns | spread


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
    except OverflowError:
        raise ValueError("a column holds a number of more than 300 digits") from None
    return math.nan if isinstance(cell, str) and math.isinf(number) else number


def as_numbers(columns: Columns, names: Sequence[str], count: int) -> np.ndarray:
    """`[count, names]` in float64, which timestamps need, with NaN for gaps and words."""
    found = [columns.get(name, [None] * count) for name in names]
    found = [cells if _is_typed(cells) else list(map(as_number, cells)) for cells in found]
    numbers = np.ascontiguousarray(np.array(found, float).reshape(len(names), count).T)
    if np.isinf(numbers).any():
        raise ValueError(f"the column {names[np.isinf(numbers).any(0).argmax()]!r} holds infinity")
    return numbers


def values_of(cell: Any) -> tuple[str, ...]:
    """A cell's tags, or its one category."""
    return cell if type(cell) is tuple else (word,) if (word := as_word(cell)) else ()


def values_in(cells: Sequence[Any], beside_numbers: bool = False) -> list[str]:
    """The categories and tags of a column. In one that is read as numbers, without those."""
    if beside_numbers:
        cells = [] if _is_typed(cells) else [c for c in cells if math.isnan(as_number(c))]
    return [value for cell in cells for value in values_of(cell)]


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(map(as_word, cells))


def _is_typed(cells: Sequence[Any]) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf"
