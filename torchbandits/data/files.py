"""A table's file as a frame of cells: delimited text, a workbook, JSON Lines or Parquet.

CleverCSV finds the separator (van den Burg, Nazábal and Sutton 2019), and pandas, openpyxl and
PyArrow parse. Each frame is indexed by its rows' numbers in the file.
"""

import csv
import gzip
import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import IO, Any

import pandas as pd

from torchbandits import limits
from torchbandits.limits import require_within

HEAD_ROWS, SAMPLE_CHARACTERS = 200, 20_000  # from which the layout is told
MOST_LEVELS = 32  # of fields that get columns; what lies deeper is for the pipeline to refuse
SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", r"\s+": " ", "comma": ",", "semicolon": ";"}


class TextFile:
    """A file of text, gzipped or not. One pass holds it to the limits before any is parsed."""

    def __init__(self, path: Path, encoding: str, skip_rows: int) -> None:
        self.path, self.name, self.encoding, self.skip_rows = path, path.name, encoding, skip_rows
        self.head: list[str] = []
        self.count, self.last, self.has_quotes = 0, "", False  # of the lines
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_LINE_CHARACTERS))
        try:
            self._survey()
        except (UnicodeError, LookupError):
            raise ValueError(
                f"{self.name} is not {encoding} text: set `encoding`, to cp1252 or utf-16 for "
                "example"
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.name} is a damaged gzip file: {error}") from None
        if not "".join(self.head).strip():
            raise ValueError(f"{self.name} is empty")

    def open(self) -> IO[str]:
        opener = gzip.open if first_bytes(self.path).startswith(b"\x1f\x8b") else open
        encoding = "utf-8-sig" if self.encoding.lower() in ("utf-8", "utf8") else self.encoding
        text = opener(self.path, "rt", encoding=encoding)
        for _ in range(min(self.skip_rows, limits.MAX_ROWS)):
            text.readline(limits.MAX_LINE_CHARACTERS)
        return text

    def lines(self) -> Iterator[tuple[int, str]]:
        with self.open() as text:
            yield from enumerate(text, self.skip_rows + 1)

    def _survey(self) -> None:
        characters, longest = 0, limits.MAX_LINE_CHARACTERS
        with self.open() as text:
            while line := text.readline(longest + 1):
                self.count, self.last, characters = self.count + 1, line, characters + len(line)
                if "\0" in line:  # UTF-16 without its mark, or no text at all
                    raise ValueError(
                        f"line {self.count + self.skip_rows} of {self.name} holds a NUL "
                        "character: remove it, or set `encoding`, to utf-16-le for example"
                    )
                if self.count <= HEAD_ROWS and characters <= 2 * longest:
                    self.head.append(line)
                self.has_quotes = self.has_quotes or '"' in line
                require_within(longest, len(line), self.name, "characters in one line")
                require_within(limits.MAX_ROWS, self.count - 1, self.name, "rows")
                require_within(limits.MAX_TABLE_CHARACTERS, characters, self.name, "characters")


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise FileNotFoundError(f"`path`: there is no file {path}")
    with path.open("rb") as file:
        return file.read(4)


def separator_of(file: TextFile, given: str | None) -> str:
    """The one given, or named by a first line such as `sep=;`, or found. " " is any run of them."""
    from clevercsv import Detector

    if given is not None:
        if len(separator := SEPARATORS.get(str(given), str(given))) != 1:
            raise ValueError("`separator` must be one character, tab or space")
        return separator
    if stated := re.match(r'"?sep=(.)', file.head[0]):
        return stated[1]
    # The detector can be misled by long quoted texts, so it is asked only where there is doubt.
    if len(even := [each for each in ",;\t|" if _splits_evenly(file.head, each)]) == 1:
        return even[0]
    # One long text must not fill the sample, and its spaces must not pass for separators.
    lines = [re.sub(r"[^,;\t|\"\n]{200,}", "a b", line) for line in file.head if line.strip()]
    is_marked = 2 * sum(bool(re.search("[,;\t|]", line)) for line in lines) > len(lines)
    sample = "".join(lines if is_marked else file.head)[:SAMPLE_CHARACTERS]
    dialect = Detector().detect(sample, delimiters=",;\t|" if is_marked else " ")
    return dialect.delimiter if dialect and dialect.delimiter else ","


def read_delimited(file: TextFile, separator: str, has_header: bool) -> pd.DataFrame:
    """Strings, in all rows from the header on."""
    quoting = _quoting(file, separator) if file.has_quotes else csv.QUOTE_NONE
    dialect: dict[str, Any] = {"skipinitialspace": True, "quoting": quoting}
    lines = (line.strip(" \n") + "\n" for line in file.head)
    head = list(csv.reader(lines, delimiter=separator, **dialect))
    start = _title_rows(head) if has_header else 0
    lengths = [len(row) for row in head[start:] if _reach(row)] or [1]
    width = max(lengths[0], *multimode(lengths))
    require_small(file.count - 1, width, file.name)
    with file.open() as text, warnings.catch_warnings(action="ignore"):
        try:
            cells = pd.read_csv(
                text,
                sep=r"\s+" if separator == " " else separator,
                names=range(width + 1),  # the spare column takes a stray last separator
                skiprows=start,
                nrows=file.count - start,
                index_col=False,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                **dialect,
            )
        except pd.errors.ParserError as error:
            raise _ragged(file, str(error).strip().rpartition("error: ")[2]) from None
    cells = _trimmed(cells, file.skip_rows + start + 1)
    if len(spilled := cells.index[cells[width] != ""]):
        raise _ragged(file, f"row {spilled[0]} has more than {width} cells")
    if separator == " " and len(short := cells.index[cells[width - 1] == ""]):
        raise _ragged(file, f"row {short[0]} has fewer than {width} cells")  # the rest have shifted
    return cells


def read_workbook(
    path: Path, sheet: str | None, skip_rows: int, has_header: bool, decimal: str
) -> pd.DataFrame:
    """Strings, as `read_delimited` gives them, with numbers spelled by `decimal`."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist())
        require_within(limits.MAX_TABLE_CHARACTERS, size, path.name, "bytes")
        with path.open("rb") as file, closing(load_workbook(file, True, data_only=True)) as book:
            rows, width = [], 0
            for row in _sheet(book, sheet, path.name).iter_rows(skip_rows + 1, values_only=True):
                rows.append([_spelled(cell, decimal) for cell in row])
                require_small(len(rows) - 1, width := max(width, len(row)), path.name)
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError):
        raise ValueError(
            f"{path.name} is no readable .xlsx file: save it as one, or as CSV"
        ) from None
    start = _title_rows(rows[:HEAD_ROWS]) if has_header else 0
    return _trimmed(pd.DataFrame(rows[start:]).fillna("").astype(str), skip_rows + start + 1)


def json_objects(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in file.lines():
        if line.strip():
            yield number, json_object(line, f"line {number} of {file.name}")


def json_object(line: str, where: str) -> dict[str, Any]:
    try:
        if isinstance(record := json.loads(line), dict):
            return record
    except (ValueError, RecursionError):
        pass
    raise ValueError(f"{where} is not a JSON object: each line must hold one, whole")


def frame_of_records(records: Iterator[tuple[Any, dict[str, Any]]], name: str) -> pd.DataFrame:
    """A field inside another gets a column, named by its path as in `user.age`. Lists stay."""
    rows: dict[Any, dict[str, Any]] = {}
    columns: set[str] = set()
    for number, record in records:
        fields = list(_fields(record, ""))
        rows[number] = dict(fields)
        if len(rows[number]) < len(fields):
            raise ValueError(
                f"row {number} of {name} has two fields with the same path: rename one"
            )
        columns.update(rows[number])
        require_small(len(rows), len(columns), name)
    return pd.DataFrame(list(rows.values()), list(rows), dtype=object)


def read_parquet(path: Path) -> pd.DataFrame:
    """A file, or a folder of them, where a subfolder such as `day=3` gives a column."""
    import pyarrow as pa
    from pyarrow import dataset

    try:
        found = dataset.dataset(path.absolute(), partitioning="hive")
        parts = list(found.get_fragments())
        schemas = [found.schema, *(part.physical_schema for part in parts)]
        found = found.replace_schema(pa.unify_schemas(schemas, promote_options="permissive"))
        require_small(found.count_rows(), len(found.schema), path.name)
        size = sum(group.total_byte_size for part in parts for group in part.row_groups)
        require_within(limits.MAX_TABLE_CHARACTERS, size, path.name, "bytes")
        table = found.to_table()
    except (pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path.name} is not a readable Parquet file: {cause}") from None
    nested = [field.name for field in table.schema if pa.types.is_nested(field.type)]
    frame = table.drop_columns(nested).to_pandas(ignore_metadata=True)
    frame = frame.reindex(range(len(table)))
    for name in nested:
        frame[name] = pd.Series(table[name].to_pylist(maps_as_pydicts="strict"), dtype=object)
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    return with_fields_as_columns(frame[names].set_axis(frame.index + 1), path.name)


def with_fields_as_columns(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Each column of dicts is replaced by one for each of their fields."""
    parts = []
    for label, column in frame.items():
        if column.dtype == object and any(isinstance(cell, dict) for cell in column):
            records = ((row, {str(label): cell}) for row, cell in column.items())
            parts.append(frame_of_records(records, name).dropna(axis=1, how="all"))
        else:
            parts.append(column.to_frame())
    return pd.concat(parts, axis=1) if parts else frame


def require_small(rows: int, columns: int, name: str) -> None:
    require_within(limits.MAX_ROWS, rows, name, "rows")
    require_within(limits.MAX_COLUMNS, columns, name, "columns")
    require_within(limits.MAX_CELLS, rows * columns, name, "cells")


def _splits_evenly(lines: list[str], separator: str) -> bool:
    """Into as many cells in each row, and more than one. The last row may have been cut."""
    widths = [len(row) for row in csv.reader(lines, delimiter=separator) if row]
    return len(widths) > 2 and len(set(widths[:-1])) == 1 and widths[0] > 1


def _quoting(file: TextFile, separator: str) -> int:
    """A stray quote would make one cell of the rows after it. Between tabs it is plain text."""
    with file.open() as text:
        padding = re.compile(f'(?<=") +(?=[{re.escape(separator)}\n])')
        lines = (
            padding.sub("", line) if '"' in line else "\n" for line in islice(text, file.count)
        )
        reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 0
        try:
            for _ in reader:
                line = reader.line_num
        except csv.Error:
            if separator == "\t":
                return csv.QUOTE_NONE
            raise ValueError(
                f"line {file.skip_rows + line + 1} of {file.name} opens a quote that does not end "
                "with its cell: remove it, or double it and put the cell between quotes"
            ) from None
    return csv.QUOTE_MINIMAL


def _title_rows(head: list[list[str]]) -> int:
    """How many rows lie above the header, which is the first to reach as far as most rows do."""
    reaches = list(map(_reach, head))
    usual = max(multimode(filter(None, reaches)), default=0)
    return next((at for at, reach in enumerate(reaches) if reach >= usual), 0)


def _reach(row: list[str]) -> int:
    return max((at for at, cell in enumerate(row, 1) if cell.strip()), default=0)


def _trimmed(cells: pd.DataFrame, first_row: int) -> pd.DataFrame:
    cells = cells.apply(lambda column: column.str.strip()).set_axis(cells.index + first_row)
    return cells[(cells != "").any(axis=1)]


def _ragged(file: TextFile, cause: str) -> ValueError:
    return ValueError(
        f"{file.name} is not a regular table ({cause}): check its quotes, or set `separator`"
    )


def _sheet(book: Any, wanted: str | None, name: str) -> Any:
    """The one that is `wanted`, or else the only one with a table. Notes fill a single column."""
    found = []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state them wrongly
        filled = sum(len(row) - row.count(None) > 1 for row in islice(sheet.values, HEAD_ROWS))
        is_table = sheet.sheet_state == "visible" and filled > 1
        found += [sheet] * (is_table if wanted is None else sheet.title == str(wanted))
    if len(found) != 1:
        raise ValueError(f"set `sheet` to the one with the table: {name} has {book.sheetnames}")
    return found[0]


def _spelled(cell: Any, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).replace(".", decimal)
    return "" if cell is None else str(cell)


def _fields(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < MOST_LEVELS:
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
