"""Rows to vectors of a fixed width, with no vocabulary that would have to grow."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from torchbandits.features.cells import (
    as_columns,
    as_number,
    as_numbers,
    as_word,
    is_blank,
    mostly_numbers,
)
from torchbandits.features.rows import IDENTIFIER_SHARE, OPEN_SLOTS
from torchbandits.limits import MAX_COLUMNS, require_within

FEWEST_SLOTS, MOST_SLOTS = 16, 128
MARKS = 3  # slots that stand for one category, so that two seldom share them all

Row = dict[str, Any]


class RowLayout(NamedTuple):
    """Each column of numbers has a place, and holds the distance from its entry in `centres`.

    Categories, gaps and columns that come later are hashed into the `slots` after them.
    """

    centres: dict[str, float]
    ignored: list[str]
    slots: int

    @classmethod
    def of(cls, rows: Sequence[Row], text: str | None) -> Self:
        columns = {name: cells for name, cells in as_columns(rows).items() if name != text}
        require_within(MAX_COLUMNS, len(columns), "a row", "columns")
        numeric = [
            n for n, cells in columns.items() if mostly_numbers(cells) and not is_blank(cells)
        ]
        medians = (
            np.nanmedian(as_numbers(columns, numeric, len(rows)), 0).tolist() if numeric else []
        )
        ignored = [n for n, cells in columns.items() if n not in numeric and _is_identifier(cells)]
        if ignored:
            warnings.warn(
                f"left out {', '.join(map(repr, ignored))}: nearly every row has a value of its "
                "own; for free text, pass text=…",
                stacklevel=2,
            )
        slots = OPEN_SLOTS * (len(columns) - len(numeric) - len(ignored))
        return cls(
            dict(zip(numeric, medians, strict=True)),
            ignored if text is None else [*ignored, text],
            min(max(slots, FEWEST_SLOTS), MOST_SLOTS),
        )

    @property
    def width(self) -> int:
        return len(self.centres) + self.slots

    def encode(self, rows: Sequence[Row], dtype: str) -> np.ndarray:
        """`[rows, width]`"""
        encoded = np.empty((len(rows), self.width), dtype)
        with np.errstate(over="ignore"):  # the caller refuses what is not finite
            for target, row in zip(encoded, rows, strict=True):
                target[:] = self._vector(row)
        return encoded

    def _vector(self, row: Row) -> list[float]:
        numbers, slots, marked = [], [0.0] * self.slots, []
        for name, centre in self.centres.items():
            number = as_number(row.get(name))
            numbers.append(0.0 if math.isnan(number) else number - centre)
            marked += [(name, as_word(row.get(name)), 1.0)] if math.isnan(number) else []
        for name, cell in row.items():
            if cell is None or name in self.centres or name in self.ignored:
                continue
            if isinstance(cell, str):
                marked.append((name, as_word(cell), 1.0))
            else:  # its unit is unknown, and it must not drown the categories
                marked.append((name, "", math.asinh(cell)))
        for name, word, size in marked:
            for slot, sign in _marks(name, word, self.slots):
                slots[slot] += sign * size
        return numbers + slots


@lru_cache(maxsize=2**16)
def _marks(column: str, word: str, slots: int) -> list[tuple[int, float]]:
    digest = hashlib.blake2b(ascii((column, word)).encode(), digest_size=2 * MARKS).digest()
    places, signs = digest[:MARKS], digest[MARKS:]
    share = slots // MARKS  # each mark has its own range, so they cannot cancel
    return [
        (mark * share + places[mark] % share, (1 - 2 * (signs[mark] % 2)) / MARKS**0.5)
        for mark in range(MARKS)
    ]


def _is_identifier(cells: Sequence[Any]) -> bool:
    return len(cells) > OPEN_SLOTS and len(set(cells)) >= IDENTIFIER_SHARE * len(cells)
