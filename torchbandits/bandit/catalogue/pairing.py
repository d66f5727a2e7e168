"""Turning contexts and items into the vectors of which pairs are made."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from torchbandits.bandit.catalogue.encoding import Embedder, Encoder
from torchbandits.bandit.inputs.contexts import Context
from torchbandits.bandit.inputs.tables import Entries, Names
from torchbandits.bandit.settings import Settings


class Sides(NamedTuple):
    """Each side's encoder is made for the first entries that it is given.

    The methods return the sides with that encoder in them, so that bad input leaves no trace.
    """

    settings: Settings
    embedder: Embedder
    context: Encoder | None = None
    item: Encoder | None = None

    def contexts(self, contexts: Sequence[Context]) -> tuple[Self, np.ndarray]:
        settings, embedder = self.settings, self.embedder
        encoder = self.context or Encoder.of(contexts, settings.text, embedder)
        vectors = encoder.encode(contexts, embedder, settings.dtype, lambda at: "the context")
        return self._replace(context=encoder), vectors

    def items(self, names: Names, entries: Entries) -> tuple[Self, np.ndarray]:
        def subject(at: int) -> str:
            return f"the features of arm {names[at]!r}"

        settings, embedder = self.settings, self.embedder
        encoder = self.item or Encoder.of(entries, settings.text, embedder)
        return self._replace(item=encoder), encoder.encode(
            entries, embedder, settings.dtype, subject
        )

    def sources(self, entries: Entries) -> Entries | None:
        """What must be kept of items' features. A vector is its own encoding."""
        return None if self.item is None or self.item.shape is not None else entries

    def record(self) -> list[Any]:
        return [self.context, self.item]

    def restored(self, record: list[Any]) -> Self:
        context, item = (side and Encoder.restore(side) for side in record)
        return self._replace(context=context, item=item)


def joined(contexts: np.ndarray, items: np.ndarray) -> np.ndarray:
    """`[pairs or 1, width]` and `[pairs, width]` -> `[pairs, both widths]`"""
    return np.concatenate([np.broadcast_to(contexts, (len(items), contexts.shape[1])), items], 1)
