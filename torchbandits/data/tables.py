"""Reading a user's table, from delimited text, JSON Lines or Parquet."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from torchbandits import limits
from torchbandits.checks import require_count
from torchbandits.data.delimited import DelimitedFile
from torchbandits.data.json_lines import is_json, read_json_lines, spread_lists
from torchbandits.data.numbers import NumberFormat, as_words, holds_lists
from torchbandits.data.own_log.file import is_half_row
from torchbandits.data.own_log.format import MARKER
from torchbandits.data.text_files import TextFile
from torchbandits.limits import require_within

Column = str | int  # a name, or a position from 0


def read_table(
    path: str | Path,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
    skip_rows: int = 0,
    *,
    thousands: str | None = None,
    as_text: Iterable[Column | None] = (),
) -> pd.DataFrame:
    """Columns of numbers as float64 with NaN for gaps, and the others as strings with "".

    The index is each row's number in the file. `header=None` expects a header, and refuses one
    that looks like data. The columns `as_text` stay as written; one that is not there is left
    for `find_column` to report.
    """
    cells = read_cells(path, header, separator, decimal, encoding, skip_rows, thousands=thousands)
    return typed_table(cells, as_text, NumberFormat(decimal, thousands))


def read_cells(
    path: object,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
    skip_rows: int = 0,
    *,
    thousands: str | None = None,
) -> pd.DataFrame:
    """The table under its columns' names, with each cell as the file holds it."""
    path, numbers = Path(str(path)).expanduser(), NumberFormat(decimal, thousands)
    require_count("`skip_rows`", skip_rows, least=0)
    if header not in (None, True, False):
        raise ValueError(f"`header` must be true or false, not {header!r}")
    if _is_parquet(path):
        frame = _read_parquet(path)
    else:
        frame = _read_text(TextFile(path, str(encoding), skip_rows), separator, header, numbers)
    if frame.empty:
        raise ValueError(f"{path.name} has no rows")
    return frame


def typed_table(
    cells: pd.DataFrame, as_text: Iterable[Column | None], numbers: NumberFormat
) -> pd.DataFrame:
    as_text = list(as_text)
    whole = {name for wanted in as_text for name in _matches(cells, wanted)}
    columns: dict[str, pd.Series] = {}
    for name in cells.columns:
        columns |= {name: cells[name]} if name in whole else spread_lists(cells[name])
    cells = pd.DataFrame(columns)
    kept = whole | {n for key in as_text if isinstance(key, str) for n in _matches(cells, key)}
    return pd.DataFrame({name: _typed(cells[name], name in kept, numbers) for name in columns})


def find_column(frame: pd.DataFrame, wanted: Column | None, key: str) -> str:
    """The column's name as the frame spells it. `key` is the argument that asked for it."""
    matches = _matches(frame, wanted)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"`{key}={wanted}` could be any of {', '.join(map(repr, matches))}")
    shown = ", ".join(f"{name!r:.30}" for name in frame.columns[:12])
    shown += ", …" if frame.shape[1] > 12 else ""
    raise ValueError(f"`{key}={wanted}` is not a column: give one of {shown}, or a position from 0")


def _matches(frame: pd.DataFrame, wanted: Column | None) -> list[str]:
    names = list(frame.columns)
    if wanted is None:
        return []
    if type(wanted) is int and -len(names) <= wanted < len(names):
        return [names[wanted]]
    if wanted in names:
        return [str(wanted)]
    return [name for name in names if str(name).casefold() == str(wanted).strip().casefold()]


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        raise FileNotFoundError(f"`path`: there is no file {path}")
    with path.open("rb") as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{path.name} is a workbook or an archive: save it as CSV or Parquet")
    return start == b"PAR1"


def _read_text(
    file: TextFile, separator: str | None, header: bool | None, numbers: NumberFormat
) -> pd.DataFrame:
    head, lines, last = file.survey()
    if head[0].startswith(MARKER) and last[-1] != "\n" and is_half_row(last, head[0]):
        warnings.warn(f"{file.path.name} ends in half a row, which is left out", stacklevel=2)
        file, head = replace(file, without_last_line=True), head[: lines - 1]
    if separator is not None or not is_json(head):
        return _name_columns(DelimitedFile(file, head, lines, separator).cells(), header, numbers)
    with file.open() as text:
        return read_json_lines(text, file.path.name, file.skip_rows + 1)


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        about = parquet.read_metadata(path)
        size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        require_within(limits.MAX_ROWS, about.num_rows, path.name, "rows")
        require_within(limits.MAX_COLUMNS, about.num_columns, path.name, "columns")
        require_within(limits.MAX_CELLS, about.num_rows * about.num_columns, path.name, "cells")
        require_within(limits.MAX_TABLE_CHARACTERS, size, path.name, "bytes")
        frame = pd.read_parquet(path)
    except (pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path.name} is not a readable Parquet file: {cause}") from None
    frame = frame.reset_index(drop=not any(frame.index.names))
    frame.index += 1
    return frame.set_axis(_distinct([str(name).strip() for name in frame.columns]), axis=1)


def _name_columns(cells: pd.DataFrame, header: bool | None, numbers: NumberFormat) -> pd.DataFrame:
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


def _typed(column: pd.Series, as_text: bool, numbers: NumberFormat) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column) and not as_text:
        return column.astype("float64")
    if as_text and holds_lists(column):
        return column
    words = as_words(column)
    return words if as_text else numbers.convert(words)
