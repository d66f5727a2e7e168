"""Delimited text to a frame of cells, all of them strings. pandas does the parsing."""

import csv
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import pandas as pd

from torchbandits import limits
from torchbandits.data.quotes import line_of_stray_quote
from torchbandits.data.text_files import TextFile
from torchbandits.limits import require_within

SPACES = r"\s+"
SEPARATORS = ("\t", ";", ",", "|")  # a tie goes to the one that is rarer inside cells
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": SPACES, " ": SPACES, SPACES: SPACES}
SEPARATOR_NAMES |= {"comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class DelimitedFile:
    """`head` and `lines` are from the file's survey."""

    file: TextFile
    head: list[str]
    lines: int
    separator: str | None

    @property
    def name(self) -> str:
        return self.file.path.name

    def cells(self) -> pd.DataFrame:
        """All rows that are not empty, the header too, indexed by their number from 1."""
        separator = self._separator(self.head)
        width = self._width(self.head, separator)
        require_within(limits.MAX_COLUMNS, width, self.name, "columns")
        require_within(limits.MAX_CELLS, width * self.lines, self.name, "cells")
        if separator == SPACES:
            return self._with_full_rows(self._parse(separator, width))
        try:
            return self._without_stray_quotes(self._parse(separator, width), separator)
        except ValueError:
            if separator != "\t" or not self._has_a_row_a_line(width):
                raise
        return self._parse(separator, width, csv.QUOTE_NONE)  # as most programs write tabs

    def _without_stray_quotes(self, cells: pd.DataFrame, separator: str) -> pd.DataFrame:
        if len(cells) < self.lines and (line := line_of_stray_quote(cells, separator)):
            raise ValueError(
                f"line {line} of {self.name} opens a quote that runs on over other rows: remove "
                "it, or double it and put its cell between quotes"
            )
        return cells

    def _has_a_row_a_line(self, width: int) -> bool:
        with self.file.open() as text:
            return all(line.count("\t") == width - 1 for line in text if line.strip())

    def _separator(self, head: list[str]) -> str:
        """The one given, or else the one that splits the most lines into equally many cells."""
        if self.separator is not None:
            given = SEPARATOR_NAMES.get(str(self.separator), str(self.separator))
            if len(given) != 1 and given != SPACES:
                raise ValueError("`separator` must be one character, tab or space")
            return given
        scores = {separator: _agreement(head, separator) for separator in SEPARATORS}
        best = max(scores, key=scores.__getitem__)
        return best if scores[best] >= min(0.5, _agreement(head, SPACES)) else SPACES

    def _width(self, head: list[str], separator: str) -> int:
        """The number of columns. A title, which fills fewer cells than a header, is refused."""
        rows = _split(head, separator)
        if not rows:
            raise ValueError(f"{self.name} is empty")
        usual = _commonest([len(cells) for cells in rows.values()])
        usually_filled = _commonest([_filled(cells) for cells in rows.values()])
        for position, (line, cells) in enumerate(rows.items()):
            lone = _filled(cells) == 1 < usually_filled and bool(cells[0].strip())
            if len(cells) >= usually_filled and not lone:
                if position:
                    raise ValueError(
                        f"{self.name} seems to have a title above its columns: "
                        f"set `skip_rows={self.file.skip_rows + line}`"
                    )
                return max(usual, len(cells))
        return usual

    def _parse(self, separator: str, width: int, quoting: Any = csv.QUOTE_MINIMAL) -> pd.DataFrame:
        with self.file.open() as text, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.ParserWarning)
            try:
                cells = pd.read_csv(
                    text,
                    sep=separator,
                    names=range(width + 1),  # the spare column takes a stray last separator
                    index_col=False,
                    quoting=quoting,
                    dtype=str,
                    na_filter=False,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                )
            except pd.errors.ParserError as error:
                cause = str(error).strip().rpartition("error: ")[2]
                raise ValueError(self._ragged(cause)) from None
        cells = cells.apply(lambda column: column.str.strip())
        cells.index += self.file.skip_rows + 1
        if len(spilled := cells.index[cells.pop(width) != ""]):
            raise ValueError(self._ragged(f"row {spilled[0]} has more than {width} cells"))
        return cells[(cells != "").any(axis=1)]

    def _with_full_rows(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Between spaces an empty cell leaves no trace, and the later ones shift."""
        if len(short := cells.index[cells.iloc[:, -1] == ""]):
            raise ValueError(self._ragged(f"row {short[0]} has fewer than {cells.shape[1]} cells"))
        return cells

    def _ragged(self, cause: str) -> str:
        return f"{self.name} is not a regular table ({cause}): check its quotes, or set `separator`"


def _split(head: list[str], separator: str) -> dict[int, list[str]]:
    """The cells of the rows that are not empty, by the number of lines above each."""
    if separator == SPACES:
        head, separator = [" ".join(line.split()) for line in head], " "
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_LINE_CHARACTERS))
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    rows, above = {}, 0
    for cells in reader:
        if _filled(cells):
            rows[above] = cells
        above = reader.line_num
    return rows


def _agreement(head: list[str], separator: str) -> float:
    widths = [len(cells) for cells in _split(head, separator).values()]
    usual = _commonest(widths) if widths else 1
    return widths.count(usual) / len(widths) if usual > 1 else 0


def _commonest(counts: list[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
