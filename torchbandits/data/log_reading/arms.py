"""Which arms a log has, which were on offer in each row, and what describes them."""

import json
import warnings
from collections.abc import Mapping
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbandits import limits
from torchbandits.data.encoding import encode_labels, in_order
from torchbandits.data.names import by_name, without_point
from torchbandits.data.numbers import as_words
from torchbandits.data.tables import find_column, read_table
from torchbandits.limits import require_within


def played_arms(cells: pd.Series, exact: bool) -> tuple[Tensor, list[str]]:
    """Each row's arm, `[rows]`, and the names. Unless they are `exact`, 1.0 and 2.0 are 1 and 2."""
    if exact and cells.notna().all():
        names = in_order(set(cells))
        position = {name: index for index, name in enumerate(names)}
        return torch.tensor([position[name] for name in cells], device="cpu"), names
    words = as_words(cells)
    if pd.Series(words.unique()).str.fullmatch(r"-?\d+(\.0)?").all():
        words = words.str.removesuffix(".0")
    arm, names = encode_labels(words, "arm")
    _warn_of_twins(names)
    return arm, names


def _warn_of_twins(names: list[str]) -> None:
    """They may be one arm that was typed twice, or two codes, so neither is assumed silently."""
    first: dict[str, str] = {}
    for name in names:
        if (twin := first.setdefault(normalize("NFKC", name).casefold(), name)) != name:
            warnings.warn(
                f"{twin!a:.40} and {name!a:.40} are taken to be two arms: if they are one, "
                "spell it alike in all rows",
                stacklevel=2,
            )
            return


def offers(
    cells: pd.Series, arm: Tensor, arms: list[str], exact: bool
) -> tuple[list[str], Tensor | None]:
    """The arms with those that were offered and never played, and each row's mask."""
    distinct: dict[Any, int] = {}
    keys = [tuple(cell) if isinstance(cell, list | np.ndarray) else cell for cell in cells]
    keys = [key if isinstance(key, str | tuple) or pd.notna(key) else "" for key in keys]
    codes = np.array([distinct.setdefault(key, len(distinct)) for key in keys])
    first_rows = cells.index[np.unique(codes, return_index=True)[1]]
    listed = [_offer(key, row, exact) for key, row in zip(distinct, first_rows, strict=True)]
    if not any(listed):
        return arms, None
    known = {name: index for index, name in enumerate(arms)} if exact else by_name(arms)
    arms = arms + sorted({name for offer in listed for name in offer} - known.keys())
    position = known | {name: index for index, name in enumerate(arms)}
    require_within(10 * limits.MAX_CELLS, len(arms) * len(arm), "the log", "rows times arms")
    masks = np.zeros((len(listed), len(arms)), bool)
    for mask, offer in zip(masks, listed, strict=True):
        mask[[position[name] for name in offer] or slice(None)] = True
    if (absent := ~masks[codes, arm.numpy()]).any():
        raise ValueError(
            f"row {cells.index[absent][0]} plays an arm that is not in its column "
            f"{cells.name!r} (`available`)"
        )
    return arms, None if masks.all() else torch.from_numpy(masks[codes])


def _offer(cell: Any, row: object, exact: bool) -> list[str]:
    """Empty where any arm may have been on offer. A bandit logs a large offer as its size."""
    if exact:
        return [str(name) for name in cell] if isinstance(cell, tuple) else []
    try:
        names = json.loads(cell.strip() or "[]") if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list | tuple):
        raise ValueError(
            f"row {row} has {cell!r:.40} in the column of `available`, which "
            'must be empty or a JSON list of arms, as in ["a", "b"]'
        )
    return [name.strip() if isinstance(name, str) else without_point(name) for name in names]


def described_arms(
    source: Any, key: str, arms: list[str], options: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Each arm's row of a table that names it in the column `key`, as the log does."""
    table = source if hasattr(source, "columns") else read_table(source, **options, as_text=[key])
    key = find_column(table, key, "arm")
    names, position = as_words(table[key]).tolist(), by_name(as_words(table[key]))
    if len(set(names)) < len(names):
        twice = table[key][table[key].duplicated()].iloc[0]
        raise ValueError(f"the table of `arm_features` has two rows for the arm {twice!r:.40}")
    if missing := [name for name in arms if name not in position]:
        raise ValueError(f"the table of `arm_features` has no row for the arm {missing[0]!r:.40}")
    rows: list[Any] = table.drop(columns=key).to_dict("records")
    return {name: rows[position[name]] for name in arms}
