"""Whatever a user passes as contexts, to `Contexts`."""

from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbandits.features.inputs.contexts import Contexts, Kind, is_row
from torchbandits.limits import MAX_TEXT_CHARACTERS, require_within


def kind_of(context: Any, text: str | None = None) -> Kind:
    """The kind of one context. `text` names the text column of a row."""
    if isinstance(context, str) or (text is not None and is_row(context)):
        return "texts"
    return "images" if isinstance(context, PurePath) or hasattr(context, "getbands") else "numbers"


def holds_rows(batch: Any) -> bool:
    """A DataFrame, or a list of dicts or pandas rows."""
    if isinstance(batch, list | tuple):
        return bool(batch) and all(map(is_row, batch))
    return hasattr(batch, "columns")


def as_contexts(batch: Any) -> Contexts:
    """From a tensor or an array `[batch, ...]`, or a sequence of texts, images or vectors."""
    if isinstance(batch, Contexts):
        return batch
    if isinstance(batch, str) or not hasattr(batch, "__len__") or len(batch) == 0:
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
