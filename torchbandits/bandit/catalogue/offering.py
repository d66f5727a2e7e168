"""The items that one request is about: the catalogue, a part of it, or its own candidates."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from torchbandits.bandit.catalogue.items import Items
from torchbandits.bandit.inputs.contexts import Context
from torchbandits.bandit.inputs.tables import Arm, Entries, named_or_flagged
from torchbandits.limits import MAX_ARMS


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
            rows = np.unique(
                [items.position(n) for n in named_or_flagged(available, items.positions)]
            )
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
