"""Columns of classes, arms or rewards as tensors."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbandits.data.numbers import NumberFormat, require_no_lists
from torchbandits.limits import LARGEST_REWARD, MAX_ARMS, require_within


def encode_labels(column: pd.Series, key: str) -> tuple[Tensor, list[str]]:
    """Each row's class, `[rows]`, and the classes' names, sorted as numbers if they all are."""
    require_no_lists(column)
    words, where = column.astype(str), f"the column {column.name!r} (`{key}`)"
    if len(blank := column.index[column.isna() | (words == "")]):
        raise ValueError(f"row {blank[0]} has nothing in {where}")
    distinct = words.unique()
    require_within(MAX_ARMS, len(distinct), where, "different values")
    names = in_order(distinct)
    return torch.tensor(pd.Index(names).get_indexer(pd.Index(words)), device="cpu"), names


def in_order(names: Iterable[str]) -> list[str]:
    names = sorted(names)
    values = pd.to_numeric(pd.Series(map(ascii, names)).str.strip("'"), errors="coerce")
    if values.isna().any():
        return names
    return [names[position] for position in np.argsort(values.to_numpy(), kind="stable")]


def encode_rewards(cells: pd.DataFrame, decimal: str, thousands: str | None) -> Tensor:
    """`[rows, arms]` in float64, from a column for each arm."""
    numbers, allowed = NumberFormat(decimal, thousands), (-LARGEST_REWARD, LARGEST_REWARD)
    columns = [numbers.require(cells[name], "arms", *allowed, "a finite number") for name in cells]
    rewards = np.stack(columns, -1)
    above, last = rewards[:-1], rewards[-1]
    # With few rewards that are not 0, a row may equal their sums by chance.
    if (above != 0).sum(0).max() > 3 and np.allclose(above.sum(0), last, rtol=1e-3, atol=0):
        raise ValueError(f"row {cells.index[-1]} holds the totals of the rows above it: remove it")
    return torch.from_numpy(rewards)
