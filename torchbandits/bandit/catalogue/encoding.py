"""Contexts and items of any kind to vectors of a fixed width. The first of each fix its form."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from torchbandits.bandit.inputs import Entries, Names, form_of
from torchbandits.bandit.settings import Settings
from torchbandits.data.codec import Context
from torchbandits.features import ImageEmbedding, TextEmbedding
from torchbandits.features.cells import (
    as_word,
)
from torchbandits.features.maps.matching import Widths
from torchbandits.features.rows import HashedRows
from torchbandits.limits import MAX_TEXT_CHARACTERS, require_within

LAYOUT_ROWS = 10_000  # from which the columns of rows are typed
REMEMBERED = 16_384  # texts
CACHED_FROM = 256  # fewer new inputs than this are quicker to embed than to look up on disk
LARGEST = 1e15  # its square is still finite in float32

Subject = Callable[[int], str]  # what a message calls each entry


class Embedder:
    """The default encoders. A text that came lately is not embedded again."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.recent: OrderedDict[str, np.ndarray] = OrderedDict()

    @cached_property
    def text_model(self) -> TextEmbedding:
        return TextEmbedding(device=self.device)

    @cached_property
    def image_model(self) -> ImageEmbedding:
        return ImageEmbedding(device=self.device)

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        found = {text: self.recent[text] for text in texts if text in self.recent}
        if new := list(dict.fromkeys(text for text in texts if text not in found)):
            require_within(MAX_TEXT_CHARACTERS, max(map(len, new)), "a text", "characters")
            found |= zip(new, _embedded(self.text_model, new), strict=True)
        for text in texts[-REMEMBERED:]:
            self.remember(text, found[text])
        return np.array([found[text] for text in texts])

    def images(self, images: Sequence[Any]) -> np.ndarray:
        return _embedded(self.image_model, images)

    def remember(self, text: str, vector: np.ndarray) -> None:
        self.recent[text] = vector.copy()
        self.recent.move_to_end(text)
        if len(self.recent) > REMEMBERED:
            self.recent.popitem(last=False)


class Encoder(NamedTuple):
    """One side's form. A row's `text` column is embedded, and follows its other columns."""

    form: str
    shape: list[int] | None = None
    rows: HashedRows | None = None
    text: str | None = None
    embedding: int = 0  # its width

    @classmethod
    def of(cls, entries: Entries, text: str | None, embedder: Embedder) -> Self:
        first = entries[0]
        if isinstance(first, np.ndarray):
            return cls(form_of(first), list(first.shape))
        encoder = cls(form_of(first))
        if isinstance(first, dict):
            rows = [r for r in entries[:: len(entries) // LAYOUT_ROWS + 1] if isinstance(r, dict)]
            text = text if any(text in row for row in rows) else None
            encoder = encoder._replace(rows=HashedRows.of(rows, text), text=text)
        embedded = encoder._embed([first], embedder)
        return encoder if embedded is None else encoder._replace(embedding=embedded.shape[1])

    def record(self) -> dict[str, Any]:
        return self._asdict() | {"rows": self.rows and self.rows._asdict()}

    @classmethod
    def restore(cls, record: dict[str, Any]) -> Self:
        return cls(**record)._replace(rows=record["rows"] and HashedRows(**record["rows"]))

    @property
    def parts(self) -> tuple[int, ...]:
        if self.shape is not None:
            return (math.prod(self.shape),)
        return tuple(width for width in (self.rows and self.rows.width, self.embedding) if width)

    def encode(
        self, entries: Entries, embedder: Embedder, dtype: str, subject: Subject
    ) -> np.ndarray:
        """`[entries, sum(parts)]`, in new memory."""
        self._check_forms(entries[:1] if isinstance(entries, np.ndarray) else entries, subject)
        if self.shape is not None:
            with np.errstate(over="ignore"):
                vectors = np.array(entries, dtype).reshape(len(entries), -1)
        else:
            parts = [self.rows and self.rows.encode(entries, dtype), self._embed(entries, embedder)]  # type: ignore[arg-type]
            found = [part for part in parts if part is not None] or [np.empty((len(entries), 0))]
            vectors = np.concatenate(found, 1, dtype=dtype)
        if vectors.size and not max(vectors.max(), -vectors.min()) <= LARGEST:
            bad = int((np.abs(vectors) <= LARGEST).all(1).argmin())
            raise ValueError(
                f"there is NaN, infinity or a number above {LARGEST:g} in {subject(bad)}"
            )
        return vectors

    def text_of(self, entry: Context) -> str | None:
        if isinstance(entry, dict) and self.text is not None:
            return as_word(entry.get(self.text))
        return entry if isinstance(entry, str) else None

    def _embed(self, entries: Entries, embedder: Embedder) -> np.ndarray | None:
        if self.text_of(entries[0]) is not None:
            return embedder.texts([str(self.text_of(entry)) for entry in entries])
        return embedder.images(list(entries)) if hasattr(entries[0], "getbands") else None

    def _check_forms(self, entries: Entries, subject: Subject) -> None:
        shape = None if self.shape is None else tuple(self.shape)
        for at, entry in enumerate(entries):
            if shape is not None and getattr(entry, "shape", None) == shape:
                continue
            if form_of(entry) != self.form:
                raise ValueError(
                    f"{subject(at)} must be {self.form} like the first, not {form_of(entry)}"
                )
            if shape is not None:
                raise ValueError(
                    f"{subject(at)} must be of shape {self.shape} like the first, "
                    f"not of shape {list(entry.shape)}"
                )


def widths_of(context: Encoder, item: Encoder) -> Widths:
    """Embeddings and plain vectors of one width may lie in one space. Rows' columns do not."""
    last = [side.embedding or math.prod(side.shape or [0]) for side in (context, item)]
    return Widths(context.parts, item.parts, last[0] if last[0] == last[1] > 1 else 0)


def _embedded(model: TextEmbedding | ImageEmbedding, inputs: Sequence[Any]) -> np.ndarray:
    model.cache = len(inputs) >= CACHED_FROM
    return model(inputs).numpy()


class Encoders(NamedTuple):
    """Those of contexts and of items. Each is made for the first entries that it is given.

    The methods return a copy with that encoder in it, so that bad input leaves no trace.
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

    def record(self) -> dict[str, Any]:
        both = {"context": self.context, "item": self.item}
        return {side: encoder and encoder.record() for side, encoder in both.items()}

    def restored(self, record: dict[str, Any]) -> Self:
        context, item = (record[s] and Encoder.restore(record[s]) for s in ("context", "item"))
        return self._replace(context=context, item=item)


def joined(contexts: np.ndarray, items: np.ndarray) -> np.ndarray:
    """`[pairs or 1, width]` and `[pairs, width]` -> `[pairs, both widths]`"""
    return np.concatenate([np.broadcast_to(contexts, (len(items), contexts.shape[1])), items], 1)
