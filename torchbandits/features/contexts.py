"""A batch of contexts as users give it, sorted into the kinds of input that maps read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchbandits.limits import MAX_TEXT_CHARACTERS, require_within

Kind = Literal["numbers", "texts", "images"]

REMEDIES = {
    "numbers": "use `features=text_maps()`",
    "texts": "name the text column (`text=…`), or use `features=random_maps()` for numbers",
    "images": "use `Images`, or `features=random_maps()` for numbers "
    "and `features=text_maps()` for text",
}


class WrongKindError(ValueError):
    """A map reads a kind of input that the contexts do not have."""


@dataclass(frozen=True, eq=False)
class Contexts:
    """A batch of contexts, in the forms that maps read.

    A row of a table may have both `numbers`, `[batch, ...]`, and `texts`.

    `images` holds PIL images or paths. `names` is what messages call each context. `late`,
    `[batch, late columns]`, encodes the columns and categories that `numbers` has no place for.
    `raw` is `numbers` with a row's numeric columns as they were before they were standardised.
    """

    numbers: Tensor | None = None
    texts: Sequence[str] | None = None
    images: Sequence[Any] | None = None
    names: Sequence[Any] | None = None
    late: Tensor | None = None
    raw: Tensor | None = None

    @property
    def kind(self) -> Kind:
        """What a module is given unless it says, in an attribute `reads`, what it wants."""
        if self.images is not None:
            return "images"
        return "numbers" if self.texts is None else "texts"

    def __len__(self) -> int:
        return len(getattr(self, self.kind))

    def read(self, kind: Kind | None = None) -> Any:
        part = getattr(self, kind or self.kind)
        if kind and part is None:
            raise WrongKindError(
                f"it reads {kind}, but the contexts are {self.kind}: {REMEDIES[kind]}"
            )
        return part

    def take(self, rows: Tensor) -> "Contexts":
        """The contexts at `rows`, `[count]`, under the names that they have here."""
        positions = rows.tolist()

        def pick(items: Sequence[Any] | None) -> list[Any] | None:
            return None if items is None else [items[position] for position in positions]

        parts = self.numbers, self.late, self.raw
        numbers, *rest = (x if x is None else x.index_select(0, rows.to(x.device)) for x in parts)
        names = pick(self.names) or positions
        return Contexts(numbers, pick(self.texts), pick(self.images), names, *rest)

    def name(self, position: int) -> str:
        name = position if self.names is None else self.names[position]
        return f"row {name}" if self.images is None else f"image {name}"


def is_row(context: Any) -> bool:
    """A dict, or a pandas row; told without importing pandas."""
    return isinstance(context, Mapping) or hasattr(context, "iloc")


def kind_of(context: Any, text: str | None = None) -> Kind:
    """The kind of one context. `text` names the text column of a row."""
    if isinstance(context, str) or (text is not None and is_row(context)):
        return "texts"
    return "images" if isinstance(context, PurePath) or hasattr(context, "getbands") else "numbers"


def holds_rows(batch: Any) -> bool:
    """A DataFrame, or a list of dicts or pandas rows, that is not empty."""
    is_list = isinstance(batch, list | tuple)
    return (all(map(is_row, batch)) if is_list else hasattr(batch, "columns")) and len(batch) > 0


def as_contexts(batch: Any) -> Contexts:
    """From a tensor or an array `[batch, ...]`, or a sequence of texts, images or vectors."""
    if isinstance(batch, Contexts):
        return batch
    if isinstance(batch, str | Mapping) or not hasattr(batch, "__len__") or len(batch) == 0:
        raise ValueError("a batch of contexts must be a list, an array or a tensor, and not empty")
    if isinstance(batch, Tensor):
        return Contexts(batch)
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        return Contexts(_as_tensor(batch))
    items = list(batch)
    kinds = {kind_of(item) for item in items}
    if kinds == {"texts"}:
        return Contexts(texts=items)
    return Contexts(images=items) if kinds == {"images"} else Contexts(_as_tensor(items))


def mixed_batch(contexts: Contexts) -> Contexts:
    """A few of `contexts`, with a short text first. Beside a single one, another is made up."""
    lengths = torch.tensor(list(map(len, contexts.texts or [""] * len(contexts))), device="cpu")
    picked = torch.linspace(0, len(contexts) - 1, min(len(contexts) + 1, 4), device="cpu").long()
    batch = contexts.take(lengths.argsort(stable=True)[picked])
    if batch.texts is not None:
        short, *others = batch.texts
        batch = replace(batch, texts=[short, *(f"{text} and a few more words" for text in others)])
    if len(contexts) == 1 and (x := batch.numbers) is not None and x.is_floating_point():
        batch = replace(batch, numbers=torch.cat([x[:1], x[1:] / 2]))
    return batch


def require_sound(contexts: Contexts) -> None:
    """Refuse numbers that are not finite and texts past the limit, naming the row."""
    if contexts.numbers is not None and (row := first_bad_row(contexts.numbers)) is not None:
        raise ValueError(f"the context of {contexts.name(row)} holds NaN or infinity")
    for row, text in enumerate(contexts.texts or ()):
        if len(text) > MAX_TEXT_CHARACTERS:
            subject = f"the text of {contexts.name(row)}"
            require_within(MAX_TEXT_CHARACTERS, len(text), subject, "characters")


def first_bad_row(values: Tensor) -> int | None:
    """The first row of `[batch, ...]` that holds NaN or infinity."""
    total = values.sum().item()
    if total - total == 0:  # one sum clears nearly every batch
        return None
    bad = (~values.isfinite()).reshape(len(values), -1).any(-1).nonzero()
    return int(bad[0]) if len(bad) else None


def _as_tensor(items: Any) -> Tensor:
    try:
        if isinstance(items[0], Tensor):
            return torch.stack(items)
        array = np.array(items)
        return torch.from_numpy(array if array.dtype.kind in "biuf" else array.astype(object))
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            "contexts must be all texts, all images, all dicts or all vectors of numbers of one "
            f"length; the first is {items[0]!r:.60}"
        ) from None
