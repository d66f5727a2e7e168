"""Rows of a table to vectors: standardised numbers, one-hot categories and gaps."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbandits.features.contexts import Contexts
from torchbandits.features.steps import Standardise
from torchbandits.limits import MAX_COLUMNS, require_within

MAX_CATEGORIES = 128  # the commonest values of a fitted column that get a slot each
OPEN_SLOTS = 32  # slots of a column that was never fitted, for the first values to come
IDENTIFIER_SHARE = 0.9  # a column is an identifier if this share of its cells occur once

Columns = Mapping[str, Sequence[Any]]


class RowEncoder(nn.Module):
    """Turns a DataFrame, or a list of dicts or pandas rows, into `Contexts`.

    The column `text` goes to the texts. Of the others, a missing number is the mean and sets a
    flag, and a missing or unknown category is all zeros. The first rows fix the columns.
    """

    def __init__(self, text: str | None = None) -> None:
        super().__init__()
        self.text = text
        self.numeric: list[str] = []
        self.flagged: list[str] = []  # the numeric columns that have a flag for gaps
        self.slots: dict[str, int] = {}
        self.categories: dict[str, dict[str, int]] = {}
        self.standardise = Standardise().double()

    @property
    def width(self) -> int:
        return len(self.numeric) + len(self.flagged) + sum(self.slots.values())

    def fit(self, rows: Any) -> "RowEncoder":
        columns = self._inputs(_as_columns(rows))
        self.numeric = [name for name, cells in columns.items() if _is_numeric(cells)]
        numbers = self._numbers(columns, len(rows))
        gaps = numbers.isnan().any(0).tolist()
        self.flagged = [name for name, gap in zip(self.numeric, gaps, strict=True) if gap]
        self.categories = {
            name: _vocabulary(cells) for name, cells in columns.items() if name not in self.numeric
        }
        self.slots = {name: len(known) for name, known in self.categories.items()}
        self.standardise.fit(numbers)
        return self

    def forward(self, rows: Any, adapt: bool = False) -> Contexts:
        """With `adapt`, an encoder that was never fitted learns from these rows."""
        columns = _as_columns(rows)
        inputs = self._inputs(columns)
        if not (self.numeric or self.slots):
            self._open(inputs)
        if unknown := inputs.keys() - {*self.numeric, *self.slots}:
            known = ", ".join([*self.numeric, *self.slots][:12])
            raise ValueError(f"the column {min(unknown)!r} is new; earlier rows had {known}")
        numbers = self._encode(inputs, len(rows), adapt) if self.width else None
        if self.text is None and numbers is None:
            raise ValueError("the rows have no column of numbers or of categories that repeat")
        texts = None if self.text is None else [_word(cell) for cell in columns[self.text]]
        return Contexts(numbers, texts, names=rows.index if hasattr(rows, "columns") else None)

    def _inputs(self, columns: Columns) -> Columns:
        require_within(MAX_COLUMNS, len(columns), "a row", "columns")
        if self.text is not None and self.text not in columns:
            raise ValueError(f"the rows have no text column {self.text!r}")
        return {name: cells for name, cells in columns.items() if name != self.text}

    def _open(self, columns: Columns) -> None:
        """Lay out the columns with no data set to go by. One with only gaps may hold anything."""
        blank = {name for name, cells in columns.items() if not any(map(_word, cells))}
        self.numeric = [
            name for name, cells in columns.items() if name not in blank and _is_numeric(cells)
        ]
        self.flagged = list(self.numeric)
        self.slots = {name: OPEN_SLOTS for name in columns if name not in self.numeric}
        self.categories = {name: {} for name in self.slots}

    def _encode(self, columns: Columns, count: int, adapt: bool) -> Tensor:
        numbers = self._numbers(columns, count)
        if adapt:
            self.standardise.adapt(numbers)
        numeric = len(self.numeric)
        encoded = np.zeros((count, self.width), dtype=np.float32)
        encoded[:, :numeric] = self.standardise(numbers).nan_to_num_(0).cpu().numpy()
        flagged = np.isin(self.numeric, self.flagged)
        start = numeric + len(self.flagged)
        encoded[:, numeric:start] = numbers.isnan().cpu().numpy()[:, flagged]
        for name, slots in self.slots.items():
            if slots and name in columns:
                codes = np.array([self._code(name, cell, adapt) for cell in columns[name]])
                encoded[codes >= 0, start + codes[codes >= 0]] = 1
            start += slots
        return torch.from_numpy(encoded)

    def _code(self, name: str, cell: Any, adapt: bool) -> int:
        known, word = self.categories[name], _word(cell)
        if adapt and word and len(known) < self.slots[name]:
            known.setdefault(word, len(known))
        return known.get(word, -1)

    def _numbers(self, columns: Columns, count: int) -> Tensor:
        """`[count, numeric columns]` in float64, which timestamps need, with NaN for gaps."""
        numbers = np.full((count, len(self.numeric)), math.nan)
        for position, name in enumerate(self.numeric):
            if name in columns:
                numbers[:, position] = _floats(name, columns[name])
        if np.isinf(numbers).any():
            name = self.numeric[np.isinf(numbers).any(0).argmax()]
            raise ValueError(f"the column {name!r} holds infinity")
        return torch.from_numpy(numbers).to(self.standardise.moments.device)

    def _apply(self, fn: Any, recurse: bool = True) -> "RowEncoder":
        return self  # rows are encoded on the CPU, whatever the bank's device and dtype

    def get_extra_state(self) -> Tensor:
        schema = json.dumps([self.numeric, self.flagged, self.slots, self.categories])
        return torch.frombuffer(bytearray(schema.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        schema = json.loads(state.cpu().numpy().tobytes())
        self.numeric, self.flagged, self.slots, self.categories = schema


def _as_columns(rows: Any) -> Columns:
    if hasattr(rows, "columns"):
        return {str(name): column.to_numpy() for name, column in rows.items()}
    rows = [dict(row.items()) for row in rows]
    names = dict.fromkeys(name for row in rows for name in row)
    return {str(name): [row.get(name) for row in rows] for name in names}


def _word(cell: Any) -> str:
    """A cell as text, which is empty for None, NaN and pandas' NA."""
    if isinstance(cell, str):
        return cell.strip()
    word = str(cell)
    return "" if word in ("None", "nan", "<NA>", "NaT") else word


def _is_numeric(cells: Sequence[Any]) -> bool:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        return True
    return all(isinstance(cell, Real | np.bool_) or not _word(cell) for cell in cells)


def _floats(name: str, cells: Sequence[Any]) -> Any:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        return cells
    try:
        return [float(cell) if _word(cell) else math.nan for cell in cells]
    except (TypeError, ValueError) as error:
        raise ValueError(f"the column {name!r} held numbers in earlier rows: {error}") from None


def _vocabulary(cells: Sequence[Any]) -> dict[str, int]:
    """The commonest values in sorted order, or none for an identifier."""
    counts = Counter(filter(None, map(_word, cells)))
    if len(counts) > OPEN_SLOTS:
        total, counts = counts.total(), Counter({w: n for w, n in counts.items() if n > 1})
        if total - counts.total() >= IDENTIFIER_SHARE * total:
            return {}
    common = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_CATEGORIES]
    return {word: slot for slot, word in enumerate(sorted(common))}
