"""Contexts and items of any kind to vectors of a fixed width. The first of each fix its form."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from torchbandits.bandit.inputs import Arm, Entries, form_of
from torchbandits.bandit.settings import Settings
from torchbandits.features import ImageEmbedding, TextEmbedding
from torchbandits.features.cells import as_word
from torchbandits.features.maps.matching import Widths
from torchbandits.features.rows import HashedRows
from torchbandits.limits import MAX_TEXT_CHARACTERS, require_within

LAYOUT_ROWS = 10_000  # from which the columns of rows are typed
REMEMBERED = 16_384  # texts
CACHED_FROM = 256  # fewer new inputs than this are quicker to embed than to look up on disk
LARGEST = 1e15  # its square is still finite in float32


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
            self.recent[text] = found[text].copy()  # a view would keep the whole batch
            self.recent.move_to_end(text)
        while len(self.recent) > REMEMBERED:
            self.recent.popitem(last=False)
        return np.array([found[text] for text in texts])


class Encoder(NamedTuple):
    """Of contexts or of items. A row's `text` column is embedded, and follows its other columns."""

    settings: Settings
    embedder: Embedder
    form: str | None = None  # until the first entries have shown it
    shape: list[int] | None = None
    rows: HashedRows | None = None
    text: str | None = None
    embedding: int = 0  # its width

    def blank(self) -> Self:
        return type(self)(self.settings, self.embedder)

    def formed(self, entries: Entries) -> Self:
        """Itself if it has a form, and else a copy with that of the first entry."""
        if self.form is not None:
            return self
        encoder = self._replace(form=form_of(first := entries[0]))
        if isinstance(first, np.ndarray):
            return encoder._replace(shape=list(first.shape))
        if isinstance(first, dict):
            rows = [r for r in entries[:: len(entries) // LAYOUT_ROWS + 1] if isinstance(r, dict)]
            text = self.settings.text if any(self.settings.text in row for row in rows) else None
            encoder = encoder._replace(rows=HashedRows.of(rows, text), text=text)
        return encoder._replace(embedding=encoder._embed([first]).shape[1])

    def record(self) -> dict[str, Any] | None:
        fields = {name: getattr(self, name) for name in ("form", "shape", "text", "embedding")}
        return fields | {"rows": self.rows and self.rows._asdict()} if self.form else None

    def restored(self, record: dict[str, Any] | None) -> Self:
        if record is None:
            return self
        return self._replace(**record)._replace(
            rows=record["rows"] and HashedRows(**record["rows"])
        )

    @property
    def parts(self) -> tuple[int, ...]:
        if self.shape is not None:
            return (math.prod(self.shape),)
        return tuple(width for width in (self.rows and self.rows.width, self.embedding) if width)

    def encode(self, entries: Any, names: Sequence[Arm] = ()) -> np.ndarray:
        """`[entries, sum(parts)]`, in new memory. Items have `names`, and contexts have none."""
        self._check_forms(entries[:1] if isinstance(entries, np.ndarray) else entries, names)
        dtype = self.settings.dtype
        if self.shape is not None:
            with np.errstate(over="ignore"):
                vectors = np.array(entries, dtype).reshape(len(entries), -1)
        else:
            columns = [self.rows.encode(entries, dtype)] if self.rows else []
            vectors = np.concatenate([*columns, self._embed(entries)], 1, dtype=dtype)
        if vectors.size and not max(vectors.max(), -vectors.min()) <= LARGEST:
            subject = _subject(names, int((np.abs(vectors) <= LARGEST).all(1).argmin()))
            raise ValueError(f"there is NaN, infinity or a number above {LARGEST:g} in {subject}")
        return vectors

    def _embed(self, entries: Any) -> np.ndarray:
        if self.text is not None:
            return self.embedder.texts([as_word(row.get(self.text)) for row in entries])
        if isinstance(entries[0], str):
            return self.embedder.texts(entries)
        if hasattr(entries[0], "getbands"):
            return _embedded(self.embedder.image_model, list(entries))
        return np.empty((len(entries), 0))

    def _check_forms(self, entries: Entries, names: Sequence[Arm]) -> None:
        shape = None if self.shape is None else tuple(self.shape)
        for at, entry in enumerate(entries):
            if shape is not None and getattr(entry, "shape", None) == shape:
                continue
            wanted, given = self.form, form_of(entry)
            if wanted == given and shape is not None:
                wanted, given = f"of shape {self.shape}", f"of shape {list(entry.shape)}"
            if wanted != given:
                subject = _subject(names, at)
                raise ValueError(f"{subject} must be {wanted} like the first, not {given}")


def _subject(names: Sequence[Arm], at: int) -> str:
    return f"the features of arm {names[at]!r}" if names else "the context"


def widths_of(context: Encoder, item: Encoder) -> Widths:
    """Embeddings and plain vectors of one width may lie in one space. Rows' columns do not."""
    last = [side.embedding or math.prod(side.shape or [0]) for side in (context, item)]
    return Widths(context.parts, item.parts, last[0] if last[0] == last[1] > 1 else 0)


def _embedded(model: TextEmbedding | ImageEmbedding, inputs: Sequence[Any]) -> np.ndarray:
    model.cache = len(inputs) >= CACHED_FROM
    return model(inputs).numpy()


def joined(contexts: np.ndarray, items: np.ndarray) -> np.ndarray:
    """`[pairs or 1, width]` and `[pairs, width]` -> `[pairs, both widths]`"""
    return np.concatenate([np.broadcast_to(contexts, (len(items), contexts.shape[1])), items], 1)
