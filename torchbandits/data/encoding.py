"""A table's columns as tensors."""

import warnings

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbandits.features.contexts import Contexts
from torchbandits.features.rows import RowEncoder
from torchbandits.limits import MAX_ARMS, MAX_CELLS, require_within


def encode_frame(frame: pd.DataFrame, text: str | None = None) -> Contexts:
    """Standardised numbers and one-hot categories, `[rows, inputs]`, and the column `text`."""
    encoder = RowEncoder(text).fit(frame)
    unused = ", ".join(repr(name) for name, slots in encoder.slots.items() if not slots)
    if not encoder.width and text is None:
        advice = f"; if {unused} is text, name it as the text column (env.text)" if unused else ""
        raise ValueError(f"the table has no column of numbers or categories to learn from{advice}")
    if unused:
        warnings.warn(f"left out {unused}: nearly every row has a value of its own", stacklevel=2)
    require_within(5 * MAX_CELLS, len(frame) * encoder.width, "the one-hot table", "cells")
    return encoder(frame)


def encode_labels(column: pd.Series, key: str) -> tuple[Tensor, list[str]]:
    """Each row's class, `[rows]`, and the classes' names, sorted as numbers if they all are."""
    words = column.astype(str)
    if len(blank := column.index[column.isna() | (words == "")]):
        raise ValueError(f"row {blank[0]} has nothing in the column {column.name!r} ({key})")
    names = sorted(words.unique())
    require_within(MAX_ARMS, len(names), f"the column {column.name!r} ({key})", "different values")
    values = pd.to_numeric(pd.Series(names), errors="coerce")
    if values.notna().all():
        names = [names[position] for position in np.argsort(values.to_numpy(), kind="stable")]
    return torch.tensor(pd.Index(names).get_indexer(pd.Index(words)), device="cpu"), names
