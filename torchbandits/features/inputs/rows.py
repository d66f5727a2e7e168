"""Rows of a table to vectors: standardised numbers, one-hot categories and gaps."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbandits.editions import FIRST_EDITION
from torchbandits.features.inputs import cells
from torchbandits.features.inputs.cells import Columns, as_columns, as_numbers, as_word, words_in
from torchbandits.features.inputs.contexts import Contexts
from torchbandits.features.inputs.late import LateColumns, json_tensor, tensor_json
from torchbandits.features.maps.robust import RobustStandardise
from torchbandits.features.maps.steps import Standardise
from torchbandits.features.preparation import Preparation
from torchbandits.limits import MAX_COLUMNS, require_within

MAX_CATEGORIES = 128  # the commonest values of a fitted column that get a slot each
OPEN_SLOTS = 32  # slots of a column that was never fitted, for the first values to come
IDENTIFIER_SHARE = 0.9  # a column is an identifier if this share of its cells occur once

PLAIN = Preparation(edition=FIRST_EDITION)


class RowEncoder(nn.Module):
    """Turns a DataFrame, or a list of dicts or pandas rows, into `Contexts`.

    The column `text` goes to the texts. The vector holds the numbers, then their flags for gaps,
    then each other column's slots. A missing number is the mean, and a missing or unknown
    category is all zeros. Its width never changes: what comes later goes to `late`. In the first
    edition, a new column and a word among numbers are refused.
    """

    def __init__(self, text: str | None = None, preparation: Preparation = PLAIN) -> None:
        super().__init__()
        self.text, self.scaled = text, preparation.standardise_inputs
        self.strict = preparation.edition == FIRST_EDITION
        self.is_numeric = cells.only_numbers if self.strict else cells.mostly_numbers
        self.numeric: list[str] = []
        self.flagged: list[str] = []  # the numeric columns that have a flag for gaps
        self.slots: dict[str, int] = {}
        self.categories: dict[str, dict[str, int]] = {}
        self.standardise = (Standardise() if self.strict else RobustStandardise()).double()
        self.late = (
            LateColumns(self.scaled) if preparation.late_columns and not self.strict else None
        )

    @property
    def width(self) -> int:
        return len(self.numeric) + len(self.flagged) + sum(self.slots.values())

    @property
    def sources(self) -> list[str]:
        """The column that each number of the vector comes from."""
        slots = [name for name, count in self.slots.items() for _ in range(count)]
        return [*self.numeric, *self.flagged, *slots]

    def fit(self, rows: Any) -> "RowEncoder":
        """Take the columns and their statistics from a data set, with no slot to spare."""
        columns = self._inputs(as_columns(rows))
        self.numeric = [name for name, column in columns.items() if self.is_numeric(column)]
        numbers = self._numbers(columns, len(rows))
        gaps = numbers.isnan().any(0).tolist()
        self.flagged = [name for name, gap in zip(self.numeric, gaps, strict=True) if gap]
        others = (name for name in columns if name not in self.numeric)
        self.categories = {name: _vocabulary(columns[name], MAX_CATEGORIES) for name in others}
        self.slots = {name: len(known) for name, known in self.categories.items()}
        self.standardise.fit(numbers)
        self._place_the_rest(columns, len(rows))
        return self

    def fit_open(self, rows: Any, like: "RowEncoder | None" = None) -> "RowEncoder":
        """The same from a stream's first rows, with slots to spare; or with those of `like`."""
        columns = self._inputs(as_columns(rows))
        self._open(columns)
        if like is not None:
            self.numeric, self.flagged, self.slots = like.numeric, like.flagged, like.slots
        self.categories = {n: _vocabulary(columns.get(n, ()), OPEN_SLOTS) for n in self.slots}
        self.standardise.fit(self._numbers(columns, len(rows)))
        self._place_the_rest(columns, len(rows))
        return self

    def review(self, rows: Any) -> bool:
        """Take in new columns and categories, and quiet columns that vary. Says if any did."""
        columns = self._inputs(as_columns(rows))
        woke = self.standardise.review(self._numbers(columns, len(rows)))
        return self._place(columns, len(rows)) or woke

    def forward(self, rows: Any, adapt: bool = False) -> Contexts:
        """With `adapt`, an encoder that was never fitted learns from these rows."""
        columns = as_columns(rows)
        inputs = self._inputs(columns)
        if not (self.numeric or self.slots or self.standardise.seen):
            self._open(inputs)
        if self.strict:
            self._refuse_the_new(inputs)
        numbers = self._encode(inputs, len(rows), adapt) if self.width else None
        if self.text is None and numbers is None:
            raise ValueError("the rows have no column of numbers or of categories that repeat")
        texts = None if self.text is None else [as_word(cell) for cell in columns[self.text]]
        late = self.late(inputs, len(rows)) if self.late is not None and self.late.width else None
        return Contexts(
            numbers, texts, None, rows.index if hasattr(rows, "columns") else None, late
        )

    def _inputs(self, columns: Columns) -> Columns:
        require_within(MAX_COLUMNS, len(columns), "a row", "columns")
        if self.text is not None and self.text not in columns:
            raise ValueError(f"the rows have no text column {self.text!r}")
        return {name: column for name, column in columns.items() if name != self.text}

    def _open(self, columns: Columns) -> None:
        """Lay out the columns with no data set to go by. One with only gaps may hold anything."""
        typed = (name for name, column in columns.items() if not cells.is_blank(column))
        self.numeric = [name for name in typed if self.is_numeric(columns[name])]
        self.flagged = list(self.numeric)
        self.slots = {name: OPEN_SLOTS for name in columns if name not in self.numeric}
        self.categories = {name: {} for name in self.slots}

    def _place_the_rest(self, columns: Columns, count: int) -> None:
        if self.late is not None:
            self._place(columns, count)
            self.late.seen_once.clear()  # or a row of the sample would count twice when it came
            self.late.width = self.late.width_needed

    def _place(self, columns: Columns, count: int) -> bool:
        """Give a free slot or a late place to what has none. Says if anything changed."""
        if (late := self.late) is None:
            return False
        changed = False
        for name, column in columns.items():
            numeric = name in self.numeric or name in late.numbers
            if not numeric and not cells.is_blank(column) and self.is_numeric(column):
                numeric, changed = True, late.add_number(name) or changed
            known, placed = self.categories.get(name, {}), late.words.get(name, {})
            words = [w for w in words_in(column, numeric) if w not in known and w not in placed]
            for word in late.repeated(name, words):
                if len(known) < self.slots.get(name, 0):
                    known[word] = len(known)
                elif not late.add_word(name, word):
                    break
                changed = True
        return late.review(columns, count) or changed

    def _refuse_the_new(self, columns: Columns) -> None:
        if unknown := columns.keys() - {*self.numeric, *self.slots}:
            known = ", ".join([*self.numeric, *self.slots][:12])
            raise ValueError(f"the column {min(unknown)!r} is new; earlier rows had {known}")
        for name in self.numeric:
            if words := words_in(columns.get(name, ()), beside_numbers=True):
                raise ValueError(f"the column {name!r} held numbers, and now {words[0]!r:.60}")

    def _encode(self, columns: Columns, count: int, adapt: bool) -> Tensor:
        numbers = self._numbers(columns, count)
        if adapt:
            self.standardise.adapt(numbers)
        numeric, gaps = len(self.numeric), np.isnan(numbers.numpy())
        encoded = np.zeros((count, self.width), dtype=np.float32)
        scaled = self.standardise(numbers) if self.scaled else numbers
        encoded[:, :numeric] = np.where(gaps, 0, scaled.numpy())
        start, flagged = numeric + len(self.flagged), set(self.flagged)
        encoded[:, numeric:start] = gaps[:, [name in flagged for name in self.numeric]]
        for name, slots in self.slots.items():
            for row, cell in enumerate(columns.get(name, ()) if slots else ()):
                if (code := self._code(name, cell, adapt)) is not None:
                    encoded[row, start + code] = 1
            start += slots
        return torch.from_numpy(encoded)

    def _code(self, name: str, cell: Any, adapt: bool) -> int | None:
        known, word = self.categories[name], as_word(cell)
        if adapt and word and len(known) < self.slots[name]:
            known.setdefault(word, len(known))
        return known.get(word)

    def _numbers(self, columns: Columns, count: int) -> Tensor:
        return torch.from_numpy(as_numbers(columns, self.numeric, count))

    def _apply(self, fn: Any, recurse: bool = True) -> "RowEncoder":
        return self  # rows are encoded on the CPU, whatever the bank's device and dtype

    def get_extra_state(self) -> Tensor:
        return json_tensor([self.numeric, self.flagged, self.slots, self.categories])

    def set_extra_state(self, state: Tensor) -> None:
        self.numeric, self.flagged, self.slots, self.categories = tensor_json(state)


def _vocabulary(column: Sequence[Any], most: int) -> dict[str, int]:
    """The commonest values in sorted order, or none for an identifier."""
    counts = Counter(words_in(column, beside_numbers=False))
    if len(counts) > OPEN_SLOTS:
        total, counts = counts.total(), Counter({w: n for w, n in counts.items() if n > 1})
        if total - counts.total() >= IDENTIFIER_SHARE * total:
            return {}
    common = sorted(counts, key=lambda word: (-counts[word], word))[:most]
    return {word: slot for slot, word in enumerate(sorted(common))}
