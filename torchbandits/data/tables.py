"""A user's table with named and typed columns, and its classes or rewards as tensors."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbandits.checks import require_count
from torchbandits.data import files, vowpal
from torchbandits.data.csv_log import MARKER, is_half_row
from torchbandits.data.numbers import NumberFormat, as_words, holds_lists
from torchbandits.limits import LARGEST_REWARD, MAX_ARMS, require_within

Column = str | int  # a name, or a position from 0


class Cells(NamedTuple):
    """A table under its columns' names, with each cell as the file holds it."""

    frame: pd.DataFrame
    numbers: NumberFormat

    def typed(self, as_text: Iterable[Column | None]) -> pd.DataFrame:
        kept = {name for wanted in as_text for name in columns_named(self.frame, wanted)}
        return pd.DataFrame({n: self._typed(self.frame[n], n in kept) for n in self.frame.columns})

    def _typed(self, column: pd.Series, as_text: bool) -> pd.Series:
        if holds_lists(column):
            return column.where(column.notna(), None)
        if pd.api.types.is_numeric_dtype(column) and not as_text:
            return column.astype("float64")
        return as_words(column) if as_text else self.numbers.convert(as_words(column))


def read_table(
    path: str | Path,
    *settings: Any,
    as_text: Iterable[Column | None] = (),
    as_rewards: Iterable[Column] = (),
    **options: Any,
) -> pd.DataFrame:
    """Columns of numbers as float64 with NaN for gaps, lists as lists, and the rest as strings.

    The columns `as_text` stay as written, and those `as_rewards` must be numbers throughout. One
    that is not there is left for `find_column` to report. The other arguments are `read_cells`'s.
    """
    cells, as_rewards = read_cells(path, *settings, **options), list(as_rewards)
    frame, allowed = cells.typed([*as_text, *as_rewards]), (-LARGEST_REWARD, LARGEST_REWARD)
    for name in (name for wanted in as_rewards for name in columns_named(frame, wanted)):
        frame[name] = cells.numbers.require(cells.frame[name], "arms", *allowed, "a finite number")
    return frame


def read_cells(
    path: object,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    skip_rows: int = 0,
    *,
    thousands: str | None = None,
    sheet: str | None = None,
) -> Cells:
    """`header=None` expects a header, and refuses one that looks like data."""
    path, has_header = Path(str(path)).expanduser(), header is not False
    require_count("`skip_rows`", skip_rows, least=0)
    if header not in (None, True, False):
        raise ValueError(f"`header` must be true or false, not {header!r}")
    numbers, grid = NumberFormat.of(pd.DataFrame(), decimal, thousands, None), None
    if path.is_dir() or (start := files.first_bytes(path)) == b"PAR1":
        frame = files.read_parquet(path)
        frame = frame.set_axis(_distinct([str(name).strip() for name in frame.columns]), axis=1)
    elif start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        grid = files.read_workbook(path, sheet, skip_rows, has_header, numbers.decimal)
    else:
        file = files.TextFile(path, str(encoding), skip_rows)
        if separator is None and vowpal.is_log(file.head):
            frame = vowpal.read_events(file)
        elif separator is None and re.match(r'\s*(\[\s*)?\{\s*["}]', "".join(file.head[:20])):
            frame = files.frame_of_records(files.json_objects(file), path.name)
        else:
            separator = _own_separator(file) or files.separator_of(file, separator)
            grid = files.read_delimited(file, separator, has_header)
            numbers = NumberFormat.of(grid, decimal, thousands, separator)
    if grid is not None:
        frame = grid if grid.empty else _with_names(grid, header, numbers)
    if frame.empty:
        raise ValueError(f"{path.name} has no rows")
    return Cells(frame, numbers)


def find_column(frame: pd.DataFrame, wanted: Column | None, key: str) -> str:
    """The column's name as the frame spells it. `key` is the argument that asked for it."""
    matches = columns_named(frame, wanted)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"`{key}={wanted}` could be any of {', '.join(map(repr, matches))}")
    shown = ", ".join(f"{name!r:.30}" for name in frame.columns[:12])
    shown += ", …" if frame.shape[1] > 12 else ""
    raise ValueError(f"`{key}={wanted}` is not a column: give one of {shown}, or a position from 0")


def encode_labels(column: pd.Series, key: str, exact: bool = False) -> tuple[Tensor, list[str]]:
    """Each row's class, `[rows]`, and the classes' names, sorted as numbers if they all are.

    Unless they are `exact`, spellings that look the same are one class, under the commonest.
    Those that differ in letter case may be one class or two, and are refused.
    """
    words, where = as_words(column), f"the column {column.name!r} (`{key}`)"
    if len(blank := column.index[words == ""]):
        raise ValueError(f"row {blank[0]} has nothing in {where}")
    spellings = words.value_counts().index.tolist()
    require_within(MAX_ARMS, len(spellings), where, "different values")
    usual: dict[str, str] = {}
    name_of = {s: s if exact else usual.setdefault(_folded(s), s) for s in spellings}
    for spelling, name in name_of.items():
        if normalize("NFC", spelling).split() != normalize("NFC", name).split():
            raise ValueError(
                f"row {column.index[words == spelling][0]} has {spelling!r:.40} in {where}, where "
                f"others have {name!r:.40}: spell them alike, or list the column in `categories` "
                "to keep them apart"
            )
    names = in_order(set(name_of.values()))
    labels = pd.Index(names).get_indexer(pd.Index(words.map(name_of)))
    return torch.tensor(labels, device="cpu"), names


def encode_rewards(columns: pd.DataFrame) -> Tensor:
    """`[rows, arms]` in float64, from the columns that were read `as_rewards`."""
    rewards = columns.to_numpy("float64")
    above, last = rewards[:-1], rewards[-1]
    # With few rewards that are not 0, a row may equal their sums by chance.
    if (above != 0).sum(0).max() > 3 and np.allclose(above.sum(0), last, rtol=1e-3, atol=0):
        raise ValueError(f"row {columns.index[-1]} holds the totals of those above it: remove it")
    return torch.tensor(rewards, device="cpu")


def in_order(names: Iterable[str]) -> list[str]:
    names = sorted(names)
    values = pd.to_numeric(pd.Series(map(ascii, names)).str.strip("'"), errors="coerce")
    if values.isna().any():
        return names
    return [names[position] for position in np.argsort(values.to_numpy(), kind="stable")]


def columns_named(frame: pd.DataFrame, wanted: Column | None) -> list[str]:
    names = list(frame.columns)
    if wanted is None:
        return []
    if type(wanted) is int and -len(names) <= wanted < len(names):
        return [names[wanted]]
    if wanted in names:
        return [str(wanted)]
    return [name for name in names if _folded(str(name)) == _folded(str(wanted))]


def _folded(name: str) -> str:
    return " ".join(normalize("NFKC", name).casefold().split())


def _own_separator(file: files.TextFile) -> str | None:
    """A bandit's log shows it in the header, and may end in half a row, which is then cut off."""
    if not file.head[0].startswith(MARKER + ","):
        return None
    if file.last[-1] != "\n" and is_half_row(file.last, file.head[0]):
        warnings.warn(f"{file.name} ends in half a row, which is left out", stacklevel=2)
        file.count -= 1
        del file.head[file.count :]
    return ","


def _with_names(cells: pd.DataFrame, header: bool | None, numbers: NumberFormat) -> pd.DataFrame:
    cells = cells.loc[:, (cells != "").any()]
    if header is False:
        return cells.set_axis([str(position) for position in range(cells.shape[1])], axis=1)
    names, body = cells.iloc[0], cells.iloc[1:]
    body = body[(body != names).any(axis=1)]  # joined files repeat their header
    if header is None and _looks_like_data(names, body.head(1000), numbers):
        raise ValueError(
            f"the first row ({', '.join(names[:4]):.60}…) looks like data: set "
            f"`header=False`, or `header=True` if it is a header"
        )
    if names.iloc[0] == "" and body.iloc[:, 0].is_unique:  # row labels, as pandas and R write
        names, body = names.iloc[1:], body.iloc[:, 1:]
    return body.set_axis(_distinct(list(names)), axis=1)


def _looks_like_data(names: pd.Series, body: pd.DataFrame, numbers: NumberFormat) -> bool:
    """Half of the names are numbers or recur in their columns, as a header's seldom do."""
    numeric = numbers.parse(names).dropna()
    if len(numeric) > 2 and list(numeric) == list(range(len(numeric))):
        return False  # pandas names columns 0, 1, 2, …
    suspect = (body == names).any() | names.index.isin(numeric.index)
    return bool(suspect[names != ""].mean() >= 0.5)


def _distinct(names: list[str]) -> list[str]:
    names = [name or f"column {position}" for position, name in enumerate(names)]
    if len(twice := pd.Index(names)[pd.Index(names).duplicated()]):
        raise ValueError(f"two columns are named {twice[0]!r}: rename one")
    return names
