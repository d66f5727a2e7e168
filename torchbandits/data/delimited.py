"""Delimited text to a frame of cells, all of them strings. pandas does the parsing."""

import csv
import gzip
import warnings
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pandas as pd

from torchbandits import limits
from torchbandits.limits import require_within

SPACES = r"\s+"
SEPARATORS = ("\t", ";", ",", "|")  # a tie goes to the one that is rarer inside cells
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": SPACES, " ": SPACES, SPACES: SPACES}
SEPARATOR_NAMES |= {"comma": ",", "semicolon": ";"}
HEAD_LINES = 200


@dataclass(frozen=True)
class DelimitedFile:
    path: Path
    separator: str | None
    encoding: str
    skip_rows: int

    def cells(self) -> pd.DataFrame:
        """All rows that are not empty, the header too, indexed by their number from 1."""
        try:
            head, lines = self._survey()
            separator = self._separator(head)
            width = self._width(head, separator)
            require_within(limits.MAX_COLUMNS, width, self.path.name, "columns")
            require_within(limits.MAX_CELLS, width * lines, self.path.name, "cells")
            cells = self._parse(separator, width)
        except UnicodeError:
            raise ValueError(
                f"{self.path.name} is not {self.encoding} text: set `encoding`, "
                "to cp1252 or utf-16 for example"
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.path.name} is a damaged gzip file: {error}") from None
        if separator == SPACES:
            self._require_full_rows(cells)
        return cells

    def _open(self) -> IO[str]:
        with self.path.open("rb") as file:
            opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
        encoding = "utf-8-sig" if self.encoding.lower() in ("utf-8", "utf8") else self.encoding
        try:
            text = opener(self.path, "rt", encoding=encoding)
        except LookupError:
            raise ValueError(f"`encoding={self.encoding}` is not known") from None
        for _ in range(self.skip_rows):
            if not text.readline(limits.MAX_LINE_CHARACTERS):
                break
        return text

    def _survey(self) -> tuple[list[str], int]:
        """The first lines and the count of all, from a pass that holds the file to the limits."""
        head: list[str] = []
        lines = characters = 0
        name, longest = self.path.name, limits.MAX_LINE_CHARACTERS
        with self._open() as text:
            while line := text.readline(longest + 1):
                lines, characters = lines + 1, characters + len(line)
                if "\0" in line:  # UTF-16 without its mark, or no text at all
                    raise UnicodeError
                if lines <= HEAD_LINES and characters <= 2 * longest:
                    head.append(line)
                require_within(longest, len(line), name, "characters in one line")
                require_within(limits.MAX_ROWS, lines - 1, name, "rows")
                require_within(limits.MAX_TABLE_CHARACTERS, characters, name, "characters")
        if not "".join(head).strip():
            raise ValueError(f"{name} is empty")
        return head, lines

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
            raise ValueError(f"{self.path.name} is empty")
        usual = _commonest([len(cells) for cells in rows.values()])
        usually_filled = _commonest([_filled(cells) for cells in rows.values()])
        for position, (line, cells) in enumerate(rows.items()):
            lone = _filled(cells) == 1 < usually_filled and bool(cells[0].strip())
            if len(cells) >= usually_filled and not lone:
                if position:
                    raise ValueError(
                        f"{self.path.name} seems to have a title above its columns: "
                        f"set `skip_rows={self.skip_rows + line}`"
                    )
                return max(usual, len(cells))
        return usual

    def _parse(self, separator: str, width: int) -> pd.DataFrame:
        with self._open() as text, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.ParserWarning)
            try:
                cells = pd.read_csv(
                    text,
                    sep=separator,
                    names=range(width + 1),  # the spare column takes a stray last separator
                    index_col=False,
                    dtype=str,
                    na_filter=False,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                )
            except pd.errors.ParserError as error:
                cause = str(error).strip().rpartition("error: ")[2]
                raise ValueError(self._ragged(cause)) from None
        cells = cells.apply(lambda column: column.str.strip())
        cells.index += self.skip_rows + 1
        if len(spilled := cells.index[cells.pop(width) != ""]):
            raise ValueError(self._ragged(f"row {spilled[0]} has more than {width} cells"))
        return cells[(cells != "").any(axis=1)]

    def _require_full_rows(self, cells: pd.DataFrame) -> None:
        """Between spaces an empty cell leaves no trace, and the later ones shift."""
        if len(short := cells.index[cells.iloc[:, -1] == ""]):
            raise ValueError(self._ragged(f"row {short[0]} has fewer than {cells.shape[1]} cells"))

    def _ragged(self, cause: str) -> str:
        return (
            f"{self.path.name} is not a regular table ({cause}): check its quotes, "
            f"or set `separator`"
        )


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
