"""Rows of a table to vectors: numbers, flags for gaps, and slots for categories and tags."""

import copy
import hashlib
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torchbandits.features import cells
from torchbandits.features.cells import WORDS, CellReader, Columns, as_numbers, values_of
from torchbandits.features.contexts import Contexts
from torchbandits.features.maps.steps import Standardise, use_recipe
from torchbandits.recipe import Recipe
from torchbandits.state import Tensors, prefixed, restore, stored, under

FEWEST_HASHED, MOST_HASHED = 16, 128
MARKS = 3  # hashed slots that stand for one value, so that two seldom share them all

ActionColumns = int | list[str]  # how many of a vector's last numbers, or which columns of a row


@dataclass(frozen=True)
class RowConstants:
    """The section "rows" of a recipe."""

    fitted_slots: int = 128  # for the commonest values of a column, in a data set
    open_slots: int = 32  # for the first values of a column, in a stream
    word_slots: int = 128  # the same for the words of a column of texts
    identifier_share: float = 0.9  # a column is an identifier if this share of it occurs once
    most_late: int = 512  # every agent grows by this many features at most
    most_late_numbers: int = 64
    late_step: int = 128  # the most by which their number grows at a time
    reserved: int = 64  # late places that only a column's first few values can take
    first_few: int = 8
    most_of_free: float = 4.0  # a column holds at most this many times the free late places
    crowded_from: int = 384  # different values of a column, from which one must come often:
    often: int = 8  # this many times, and not just twice
    most_counted: int = 16_384  # values that are counted until they have a place


@dataclass
class ColumnLayout:
    """Where each column and value lies. A value is known only by `value_key`.

    The vector holds `numeric`, then the flags of `flagged`, then each other column's `slots`.
    `places` has each column's values by their place among its slots.
    """

    numeric: list[str] = field(default_factory=list)
    flagged: list[str] = field(default_factory=list)
    slots: dict[str, int] = field(default_factory=dict)
    places: dict[str, dict[str, int]] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)  # the columns whose words count
    plain: list[str] = field(default_factory=list)  # those that are never read as times or ids
    left_out: list[str] = field(default_factory=list)


@dataclass
class LateColumns:
    """Room for what the vector has no place for. Places never move, so features only get longer.

    `width` is how many places the policy has room for; later ones are not shown.
    """

    numbers: dict[str, int] = field(default_factory=dict)
    places: dict[str, dict[str, int]] = field(default_factory=dict)
    used: int = 0
    width: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # of values with no place, oldest first
    variety: dict[str, int] = field(default_factory=dict)  # how many values each column has had


def value_key(column: str, value: str) -> str:
    """What stands for a category, a tag or a word in memory and in files."""
    text = f"{column}\0{value}".encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=8).hexdigest()


class RowEncoder(nn.Module):
    """Turns a DataFrame, or a list of dicts or pandas rows, into `Contexts`.

    The column `text` goes to the texts. A missing number is the mean, and a missing or unknown
    value is all zeros. The width never changes. What comes later goes to `late`.
    """

    def __init__(
        self,
        text: str | None = None,
        scaled: bool = True,
        late: bool = False,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        recipe = recipe or Recipe()
        self.constants = recipe.resolve("rows", RowConstants())
        self.reader = recipe.resolve("cells", CellReader())
        self.text, self.scaled, self.takes_late = text, scaled, late
        self.layout, self.late = ColumnLayout(), LateColumns()
        self.scale, self.late_scale = Standardise().double(), Standardise().double()
        use_recipe(self, recipe)

    @property
    def width(self) -> int:
        layout = self.layout
        return len(layout.numeric) + len(layout.flagged) + sum(layout.slots.values())

    @property
    def sources(self) -> list[str]:
        """The column that each number of the vector comes from."""
        slots = [name for name, count in self.layout.slots.items() for _ in range(count)]
        return [*self.layout.numeric, *self.layout.flagged, *slots]

    @property
    def has_times(self) -> bool:
        return any(name.endswith(("::hour", "::month")) for name in self.layout.numeric)

    def fit(self, rows: Any) -> Self:
        """Take the columns and their statistics from a data set, with no slot to spare."""
        columns = self._first_columns(rows)
        layout, most = self.layout, self.constants.fitted_slots
        layout.numeric = [n for n, c in columns.items() if self.reader.holds_numbers(c)]
        numbers = as_numbers(columns, layout.numeric, len(rows))
        gaps = zip(layout.numeric, np.isnan(numbers).any(0), strict=True)
        layout.flagged = [name for name, gap in gaps if gap]
        others = (name for name in columns if name not in layout.numeric)
        layout.places = {name: self._commonest(name, columns[name], most) for name in others}
        layout.slots = {name: len(places) for name, places in layout.places.items()}
        self._leave_out([name for name, slots in layout.slots.items() if not slots])
        return self._settled(columns, numbers)

    def fit_open(self, rows: Any, like: "RowEncoder | None" = None) -> Self:
        """The same from a stream's first rows, with slots to spare; or with those of `like`."""
        columns = self._first_columns(rows)
        layout = self._open(columns)
        if like is not None:
            layout.numeric, layout.flagged = like.layout.numeric, like.layout.flagged
            layout.slots = like.layout.slots
        slots = layout.slots.items()
        layout.places = {n: self._commonest(n, columns.get(n, ()), most) for n, most in slots}
        return self._settled(columns, as_numbers(columns, layout.numeric, len(rows)))

    def forward(self, rows: Any, with_raw: bool = False, whole_cycles: bool = False) -> Contexts:
        """`whole_cycles` is for taking statistics: see `with_whole_cycles`."""
        numbers, texts, late, raw = self.arrays(rows, with_raw, whole_cycles)
        tensors = (x if x is None else torch.from_numpy(x) for x in (numbers, late, raw))
        names = rows.index if hasattr(rows, "columns") else None
        return Contexts(next(tensors), texts, None, names, *tensors)

    def arrays(
        self, rows: Any, with_raw: bool = False, whole_cycles: bool = False
    ) -> tuple[ndarray | None, list[str] | None, ndarray | None, ndarray | None]:
        """The parts of `Contexts`: `numbers`, `texts`, `late` and `raw`."""
        columns, texts = self._columns(rows)
        if self.text is not None and texts is None:
            raise ValueError(f"the rows have no text column {self.text!r}")
        if not (self.layout.numeric or self.layout.slots or self.scale.seen):
            self._open(columns)
        if whole_cycles:
            columns = cells.with_whole_cycles(columns)
        if not self.width and texts is None:
            raise ValueError("the rows have no column of numbers or of categories that repeat")
        given = as_numbers(columns, self.layout.numeric, len(rows))
        vectors, raw = self._vectors(columns, given) if self.width else None, None
        if with_raw and self.scaled and vectors is not None and given.size:
            raw = vectors.copy()
            raw[:, : given.shape[1]] = np.where(np.isnan(given), 0, given.clip(-1e30, 1e30))
        late = self._late_vectors(columns, len(rows)) if self.late.width else None
        return vectors, texts, late, raw

    def copied(self) -> Self:
        """A copy that may be reviewed while this one serves. It is far quicker than a deep one."""
        other = _shallow(self)
        other.scale, other.late_scale = _shallow(self.scale), _shallow(self.late_scale)
        other.layout = ColumnLayout(**_copied_fields(self.layout))
        other.late = LateColumns(**_copied_fields(self.late))
        return other

    def review(self, rows: Any) -> bool:
        """Take in new columns and values, and numbers that have moved. Says if there were any."""
        columns, _ = self._columns(rows)
        numbers = as_numbers(columns, self.layout.numeric, len(rows))
        changed = self.scale.review(torch.from_numpy(numbers))
        if self.takes_late:
            self._find_texts(columns)
            changed |= self._place(columns, len(rows))
        return changed

    def stored(self) -> Tensors:
        scales = prefixed("scale/", stored(self.scale))
        scales |= prefixed("late_scale/", stored(self.late_scale))
        return scales | {"layout": self.get_extra_state()}

    def restore(self, tensors: Tensors) -> None:
        self.set_extra_state(tensors["layout"])
        restore(self.scale, under("scale/", tensors))
        if late_scale := under("late_scale/", tensors):
            restore(self.late_scale, late_scale)

    def get_extra_state(self) -> Tensor:
        return json_tensor({"columns": vars(self.layout), "late": vars(self.late)})

    def set_extra_state(self, state: Tensor) -> None:
        found = tensor_json(state)
        self.layout, self.late = ColumnLayout(**found["columns"]), LateColumns(**found["late"])

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        return self  # rows are encoded on the CPU, whatever the bank's device and dtype

    # Laying out the columns

    def _columns(self, rows: Any) -> tuple[Columns, list[str] | None]:
        columns = self.reader.columns(rows, (self.text, *self.layout.plain))
        texts = columns.pop(self.text, None) if self.text is not None else None
        for name in self.layout.texts:
            self._add_words(columns, name)
        return columns, None if texts is None else list(map(cells.as_word, texts))

    def _first_columns(self, rows: Any) -> Columns:
        """Without nested fields that only one of many rows has, since their keys may be ids."""
        self.layout, self.late = ColumnLayout(), LateColumns()
        columns, _ = self._columns(rows)
        columns = {name: column for name, column in columns.items() if _recurs(name, column)}
        self._find_texts(columns)
        return cells.with_whole_cycles(columns)

    def _find_texts(self, columns: Columns) -> None:
        for name in [n for n in columns if n not in self.layout.texts and not n.endswith(WORDS)]:
            if self.reader.is_text(columns[name]):
                self.layout.texts.append(name)
                self._add_words(columns, name)

    def _add_words(self, columns: Columns, name: str) -> None:
        if name in columns:
            columns[name + WORDS] = list(map(self.reader.words, columns[name]))

    def _open(self, columns: Columns) -> ColumnLayout:
        """Lay out the columns with no data set to go by. One with only gaps may hold anything."""
        layout, constants = self.layout, self.constants
        filled = (name for name, column in columns.items() if not cells.is_blank(column))
        layout.numeric = [n for n in filled if self.reader.holds_numbers(columns[n])]
        layout.flagged, numeric = list(layout.numeric), set(layout.numeric)
        layout.slots = {
            name: constants.word_slots if name.endswith(WORDS) else constants.open_slots
            for name in columns
            if name not in numeric
        }
        layout.places = {name: {} for name in layout.slots}
        return layout

    def _commonest(self, name: str, column: Sequence[Any], most: int) -> dict[str, int]:
        """The places of the commonest values in sorted order, or none for an identifier."""
        counts = Counter(cells.values_in(column))
        if len(counts) > self.constants.open_slots:
            total, counts = counts.total(), Counter({v: n for v, n in counts.items() if n > 1})
            if total - counts.total() >= self.constants.identifier_share * total:
                return {}
        common = sorted(counts, key=lambda value: (-counts[value], value))[:most]
        return {value_key(name, value): place for place, value in enumerate(sorted(common))}

    def _leave_out(self, names: list[str], why: str = "nearly every row has its own value") -> None:
        """Name each column once. A text is not left out, since its words count."""
        layout = self.layout
        names = [name for name in names if name not in layout.left_out]
        layout.left_out += names
        if names := [name for name in names if name not in layout.texts]:
            warnings.warn(f"left out {', '.join(map(repr, names))}: {why}", stacklevel=2)

    def _settled(self, columns: Columns, numbers: ndarray) -> Self:
        self.scale.fit(torch.from_numpy(numbers))
        if self.takes_late:
            self._place(columns, len(numbers))
            self.late.counts.clear()  # or a row of the sample would count twice when it came
        return self

    # Places for what comes late

    def _place(self, columns: Columns, count: int) -> bool:
        """Give a free slot or a late place to what has none. Says if anything changed."""
        late, changed = self.late, False
        before, numeric = late.used, {*self.layout.numeric, *late.numbers}
        for name, column in columns.items():
            if name not in numeric and (cells.is_blank(column) or not _recurs(name, column)):
                continue
            if name not in numeric and self.reader.holds_numbers(column):
                numeric.add(name)
                self._place_number(name)
            changed |= self._place_values(name, cells.values_in(column, name in numeric))
        for counted in late.counts, late.variety:
            for oldest in list(counted)[: -self.constants.most_counted]:
                del counted[oldest]
        if late.numbers:
            changed |= self.late_scale.review(torch.from_numpy(self._late_numbers(columns, count)))
        if late.used > late.width:  # by leaps, so that agents seldom have to grow
            step, power = self.constants.late_step, 1 << (late.used - 1).bit_length()
            late.width = max(4, min(power, -(-late.used // step) * step))
        return changed or late.used > before

    def _place_number(self, name: str) -> None:
        late = self.late
        if not late.numbers:  # every place starts quiet
            self.late_scale.fit(torch.from_numpy(self._late_numbers({}, 1)))
        free = self.constants.most_late_numbers - len(late.numbers)
        held = sum(_source(other) == _source(name) for other in late.numbers)
        if held < self.constants.most_of_free * free and late.used < self.constants.most_late:
            late.numbers[name], late.used = late.used, late.used + 1
        else:
            self._leave_out([_source(name)], "some of its numbers came too late to find room")

    def _place_values(self, name: str, values: list[str]) -> bool:
        """A value gets a place when it has come twice, or often if its column has very many."""
        constants, late, changed = self.constants, self.late, False
        early, placed = self.layout.places.get(name, {}), late.places.get(name, {})
        counts = {value_key(name, value): n for value, n in Counter(values).most_common()}
        if not (counts := {k: n for k, n in counts.items() if k not in early and k not in placed}):
            return False
        variety = late.variety.pop(name, 0) + len(counts.keys() - late.counts.keys())
        late.variety[name], is_crowded = variety, variety > constants.crowded_from
        for key, count in counts.items():
            count += late.counts.pop(key, 0)
            has_slot = len(early) < self.layout.slots.get(name, 0)
            if count < (constants.often if is_crowded and not has_slot else 2):
                late.counts[key] = count
            elif has_slot:
                early[key], changed = len(early), True
            elif self._has_room(name):
                late.places.setdefault(name, placed)[key], late.used = late.used, late.used + 1
            elif not name.endswith(WORDS):
                self._leave_out([name], "some of its values, since it has used its share of room")
        if is_crowded and not early and not placed:
            self._leave_out([name])
        return changed

    def _has_room(self, name: str) -> bool:
        """No column can take all that is free, and so none crowds out another."""
        constants, places = self.constants, self.late.places.items()
        held = sum(len(each) for other, each in places if _source(other) == _source(name))
        free = constants.most_late - self.late.used
        if held < constants.first_few:
            return free > 0
        return held < constants.most_of_free * (free - constants.reserved)

    # Encoding

    def _vectors(self, columns: Columns, numbers: ndarray) -> ndarray:
        layout, gaps = self.layout, np.isnan(numbers)
        encoded, numeric = np.zeros((len(numbers), self.width), np.float32), len(layout.numeric)
        start = numeric + len(layout.flagged)
        scaled = self.scale.of_array(numbers) if self.scaled and numeric else numbers
        with np.errstate(over="ignore"):  # the caller refuses what is not finite
            np.copyto(encoded[:, :numeric], scaled, where=~gaps)
        if layout.flagged and gaps.any():
            flagged = set(layout.flagged)
            encoded[:, numeric:start] = gaps[:, [name in flagged for name in layout.numeric]]
        for name, slots in layout.slots.items():
            _mark(encoded, name, columns, layout.places[name], start)
            start += slots
        return encoded

    def _late_vectors(self, columns: Columns, count: int) -> ndarray:
        late = self.late
        encoded = np.zeros((count, max(late.used, late.width)), dtype=np.float32)
        if late.numbers:
            numbers = self._late_numbers(columns, count)
            scaled = self.late_scale.of_array(numbers) if self.scaled else numbers
            filled = np.where(np.isnan(numbers), 0, scaled)
            encoded[:, list(late.numbers.values())] = filled[:, : len(late.numbers)]
        for name, known in late.places.items():
            _mark(encoded, name, columns, known, 0)
        return encoded[:, : late.width]

    def _late_numbers(self, columns: Columns, count: int) -> ndarray:
        """`[count, most_late_numbers]`, with NaN in the places that are free."""
        numbers = np.full((count, self.constants.most_late_numbers), np.nan)
        numbers[:, : len(self.late.numbers)] = as_numbers(columns, list(self.late.numbers), count)
        return numbers


def _mark(slots: ndarray, name: str, columns: Columns, places: dict[str, int], start: int) -> None:
    """Set each row's places, from `start` on. A value that many rows hold is hashed once."""
    found: dict[str, int | None] = {}
    for row, cell in enumerate(columns.get(name, ()) if places else ()):
        for value in values_of(cell):
            if value not in found:
                found[value] = places.get(value_key(name, value))
            if (place := found[value]) is not None:
                slots[row, start + place] = 1


def _shallow(module: Any) -> Any:
    other = copy.copy(module)
    vars(other).update(_modules=dict(module._modules), _buffers=dict(module._buffers))
    return other


def _copied_fields(record: ColumnLayout | LateColumns) -> dict[str, Any]:
    fields = {name: copy.copy(value) for name, value in vars(record).items()}
    return fields | {"places": {name: dict(each) for name, each in record.places.items()}}


def _source(name: str) -> str:
    """The row's own column that a flat one comes from."""
    return re.split("[.:]", name, maxsplit=1)[0]


def _recurs(name: str, column: Sequence[Any]) -> bool:
    """Whether this is anything but a nested field that only one of many rows has."""
    present = (cell for cell in column if cell is not None)
    return "." not in name or len(column) < 8 or len(list(islice(present, 2))) > 1


class HashedRows(NamedTuple):
    """Rows to vectors that never change, for a catalogue, which keeps those of all its items.

    Each column of numbers has a place, and holds the distance from its entry in `centres`. Other
    values, gaps and columns that come later are hashed into the `slots` after them. Its fields
    are JSON values; `reading` holds those of its `CellReader`.
    """

    centres: dict[str, float]
    ignored: list[str]
    slots: int
    texts: Sequence[str] = ()
    reading: dict[str, Any] = {"time_parts": (), "id_names": ""}  # noqa: RUF012

    @classmethod
    def of(cls, rows: Sequence[dict[str, Any]], text: str | None) -> Self:
        encoder = RowEncoder(text)
        columns = encoder._first_columns(rows)
        layout, numbers = encoder._open(columns), encoder.layout.numeric
        medians = np.nanmedian(as_numbers(columns, numbers, len(rows)), 0) if numbers else ()
        filled = (name for name in layout.slots if not cells.is_blank(columns[name]))
        encoder._leave_out([n for n in filled if not encoder._commonest(n, columns[n], 1)])
        slots = sum(count for name, count in layout.slots.items() if name not in layout.left_out)
        return cls(
            dict(zip(numbers, map(float, medians), strict=True)),
            layout.left_out if text is None else [*layout.left_out, text],
            min(max(slots, FEWEST_HASHED), MOST_HASHED),
            layout.texts,
            asdict(encoder.reader),
        )

    @property
    def width(self) -> int:
        return len(self.centres) + self.slots

    def encode(self, rows: Sequence[dict[str, Any]], dtype: str) -> ndarray:
        """`[rows, width]`, from rows that `checked_row` has given."""
        encoded, reader = np.empty((len(rows), self.width), dtype), CellReader(**self.reading)
        with np.errstate(over="ignore"):  # the caller refuses what is not finite
            for target, row in zip(encoded, rows, strict=True):
                target[:] = self._vector(row, reader)
        return encoded

    def _vector(self, row: dict[str, Any], reader: CellReader) -> list[float]:
        flat = dict(part for entry in row.items() for part in reader.parts(*entry))
        flat |= {name + WORDS: reader.words(flat.get(name)) for name in self.texts}
        numbers, slots, marked = [], [0.0] * self.slots, []
        for name, centre in self.centres.items():
            number = cells.as_number(cell := flat.pop(name, None))
            numbers.append(0.0 if math.isnan(number) else number - centre)
            marked += [(name, cells.as_word(cell), 1.0)] if math.isnan(number) else []
        for name, cell in flat.items():
            if cell is None or name in self.ignored:
                continue
            if isinstance(cell, str | tuple):
                values = cell if isinstance(cell, tuple) else (cell.strip(),)
                marked += [(name, value, 1.0) for value in values]
            else:  # its unit is unknown, and it must not drown the categories
                marked.append((name, "", math.asinh(cell)))
        for name, value, size in marked:
            for slot, sign in _marks(name, value, self.slots):
                slots[slot] += sign * size
        return numbers + slots


@lru_cache(maxsize=2**16)
def _marks(column: str, value: str, slots: int) -> list[tuple[int, float]]:
    digest = hashlib.blake2b(ascii((column, value)).encode(), digest_size=2 * MARKS).digest()
    places, signs = digest[:MARKS], digest[MARKS:]
    share = slots // MARKS  # each mark has its own range, so they cannot cancel
    return [
        (mark * share + places[mark] % share, (1 - 2 * (signs[mark] % 2)) / MARKS**0.5)
        for mark in range(MARKS)
    ]


@dataclass(frozen=True)
class Split:
    """Joined numbers, `[batch, inputs]`, to the contexts and the actions among them."""

    actions: ActionColumns
    rows: RowEncoder

    def __call__(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """A side that has no numbers gets a single 1, so that a product keeps the other side."""
        numbers = numbers.flatten(1)
        if isinstance(self.actions, int):
            sides = numbers[:, : -self.actions], numbers[:, -self.actions :]
        else:
            own = tuple(name + mark for name in self.actions for mark in ".:")
            mask = np.array([f"{name}.".startswith(own) for name in self.rows.sources], bool)
            sides = numbers[:, ~mask], numbers[:, mask]
        context, action = (x if x.shape[1] else x.new_ones(len(x), 1) for x in sides)
        return context, action


def json_tensor(content: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)


def tensor_json(state: Tensor) -> Any:
    return json.loads(state.cpu().numpy().tobytes())
