"""A catalogue's items, as rows of tables that can grow, and those that one request is about."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress, count
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from torchbandits.bandit.inputs import (
    Arm,
    Entries,
    Names,
    as_name,
    named_or_flagged,
    pack_entries,
    unknown,
    unpack_entries,
)
from torchbandits.data.codec import Context, ContextCodec
from torchbandits.features.pipeline import FIT_ROWS
from torchbandits.limits import MAX_ARMS, MAX_ITEMS, require_within

SPARE = 1.25  # times the rows in use, when the tables grow
MOST_REMOVED = 0.25  # of the rows, before the others move up


class Items:
    """Among many, a removed item keeps its row for a while, so that a small change is quick.

    Each of `tables` has an entry for each row, and room for more: "present" says which rows hold
    an item, and "vectors" holds their encodings. `sources` are the features as they were given,
    unless those were vectors.
    """

    def __init__(self) -> None:
        self.by_row: list[Arm] = []
        self.positions: dict[Arm, int] = {}
        self.sources: list[Context] = []
        self.tables = {"present": np.zeros(0, bool)}
        self.keyed_by: object = None  # the statistics by which the table "keys" was computed

    @cached_property
    def names(self) -> Names:
        return tuple(self.positions)

    def __getitem__(self, table: str) -> np.ndarray:
        return self.tables[table][: len(self.by_row)]

    def add_table(self, name: str, width: int, dtype: Any) -> None:
        self.tables[name] = np.zeros((len(self.tables["present"]), width), dtype)

    def position(self, name: Any) -> int:
        if (position := self.positions.get(as_name(name))) is None:
            raise unknown("arm", name, self.positions)
        return position

    @property
    def has_had_items(self) -> bool:
        return "vectors" in self.tables

    def vector_of(self, name: Arm, features: Context) -> np.ndarray | None:
        """Its encoding, if the item is there, and `features` are None or still its own."""
        row = self.positions.get(name)
        if row is None or not (features is None or self.has(name, features)):
            return None
        return self["vectors"][row]

    def has(self, name: Arm, features: Context) -> bool:
        """Whether these are the present features of an item that is there."""
        row = self.positions[name]
        if not isinstance(features, np.ndarray):
            return bool(self.sources) and self.sources[row] == features
        vector = self["vectors"][row]
        return not self.sources and np.array_equal(vector, features.ravel().astype(vector.dtype))

    def sample(self) -> torch.Tensor | None:
        """Vectors from all over the catalogue."""
        rows = np.flatnonzero(self["present"])
        picked = rows[:: len(rows) // FIT_ROWS + 1]
        return torch.from_numpy(self["vectors"][picked]) if len(rows) else None

    def check(self, added: Names, removed: Names) -> None:
        for name in removed:
            self.position(name)
        new = [name for name in added if name not in self.positions]
        total = len(self.positions) + len(new) - len(removed)
        require_within(MAX_ITEMS, total, "the bandit", "arms")
        require_distinct(added)
        for name in new if self.positions else ():  # a log holds names as text
            if _twin(name) in self.positions and _twin(name) not in removed:
                raise ValueError(f"two arms are named {str(name)!r}")

    def put(self, names: Names, vectors: np.ndarray, sources: Entries | None) -> np.ndarray:
        """Add or overwrite items that have passed `check`, and return their rows."""
        if not self.has_had_items:
            self.add_table("vectors", vectors.shape[1], vectors.dtype)
        new = [name for name in names if name not in self.positions]
        self._make_room(len(self.by_row) + len(new))
        self.positions.update(zip(new, count(len(self.by_row))))
        self.by_row += new
        rows = np.array([self.positions[name] for name in names])
        self.tables["present"][rows], self.tables["vectors"][rows] = True, vectors
        if sources is not None:
            self.sources += [None] * len(new)
            for row, source in zip(rows.tolist(), sources, strict=True):
                self.sources[row] = source
        if new:
            vars(self).pop("names", None)
        return rows

    def remove(self, names: Names) -> None:
        self.tables["present"][[self.positions.pop(name) for name in names]] = False
        vars(self).pop("names", None)
        kept, rows = len(self.positions), len(self.by_row)
        if kept < rows and (kept <= MAX_ARMS or kept < (1 - MOST_REMOVED) * rows):
            present = self["present"]
            self.sources = list(compress(self.sources, present.tolist()))
            self.tables = {name: self[name][present] for name in self.tables}
            self._name_rows(list(self.positions))

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        """Without the keys, which follow from the vectors, and the records, which have a book."""
        names = [name for name in ("present", "vectors", "costs") if name in self.tables]
        kept = {name: codec.pack(self[name]) for name in names}
        return {"names": self.by_row, "sources": pack_entries(self.sources, codec), "tables": kept}

    def restore(self, record: dict[str, Any], codec: ContextCodec) -> None:
        self.tables = {name: codec.unpack(table) for name, table in record["tables"].items()}
        self.sources = list(unpack_entries(record["sources"], codec) or ())
        self._name_rows(record["names"])

    def _name_rows(self, names: list[Arm]) -> None:
        self.by_row = names
        self.positions = {names[row]: row for row in np.flatnonzero(self["present"]).tolist()}
        vars(self).pop("names", None)

    def _make_room(self, rows: int) -> None:
        if rows > len(self.tables["present"]):
            for name, table in self.tables.items():
                grown = np.zeros((int(SPARE * rows), *table.shape[1:]), table.dtype)
                grown[: len(table)] = table
                self.tables[name] = grown


def require_distinct(names: Names) -> None:
    """As text, since that is how a log holds them."""
    if len(set(names) if len(set(map(type, names))) == 1 else set(map(str, names))) < len(names):
        ((twice, _),) = Counter(map(str, names)).most_common(1)
        raise ValueError(f"two arms are named {twice!r}")


def _twin(name: Arm) -> Arm | None:
    """The name of the other type that is written alike."""
    if isinstance(name, int):
        return str(name)
    is_number = len(name) < 100 and name.removeprefix("-").isdecimal()
    return int(name) if is_number and str(int(name)) == name else None


class OfferedItems(NamedTuple):
    """`rows` is where they lie in the catalogue's tables, or None for a request's candidates."""

    names: Sequence[Arm]
    available: np.ndarray
    vectors: np.ndarray
    sources: Entries | None = None  # unless they were vectors
    rows: np.ndarray | slice | None = None

    @classmethod
    def among(cls, items: Items, available: Iterable[Any] | None) -> Self:
        """A decision lists every arm of a small catalogue, and so none is left out here."""
        if not items.positions:
            raise ValueError("the bandit has no arms: add some, or pass candidates=…")
        mask, sources = items["present"], items.sources or None
        if available is not None:
            rows = np.unique([*map(items.position, named_or_flagged(available, items.positions))])
            if len(mask) > MAX_ARMS:
                names = [items.by_row[row] for row in rows.tolist()]
                sources = sources and [sources[row] for row in rows.tolist()]
                return cls(names, np.ones(len(rows), bool), items["vectors"][rows], sources, rows)
            mask = np.zeros(len(mask), bool)
            mask[rows] = True
        return cls(items.by_row, mask, items["vectors"], sources, slice(None))

    def features_of(self, place: int, shape: list[int] | None) -> Context:
        """As they were given, which for arrays was in this `shape`."""
        if self.sources is not None:
            return self.sources[place]
        return self.vectors[place].reshape(shape).copy()
