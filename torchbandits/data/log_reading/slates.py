"""The slates and slots of a log's rows, and which kind of propensity they have."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from torchbandits.data.numbers import as_words

KINDS = ("conditional", "marginal")


def slate_fields(
    slot: np.ndarray | None, slates: pd.Series | None, kind: str | None
) -> dict[str, Any]:
    """`slot` counts from 0. A row with no slate's name is a slate of its own."""
    if kind not in (None, *KINDS):
        raise ValueError(f"`propensity_kind` must be conditional or marginal, not {kind!r:.40}")
    if slot is None:
        if slates is not None or kind is not None:
            raise ValueError("a log of slates needs the column of each row's position: set `slot`")
        return {}
    fields = {"slot": torch.tensor(slot, device="cpu").long(), "propensity_kind": kind}
    if slates is None:
        if kind == "conditional":
            raise ValueError("conditional propensities need the column that names the `slate`")
        return fields | {"propensity_kind": "marginal"}
    if kind is None:
        raise ValueError(
            "set `propensity_kind=conditional` if a propensity is the arm's chance given the "
            "slots above it, or `propensity_kind=marginal` if it is its chance in that position"
        )
    return fields | {"slate": torch.from_numpy(_numbered(slates, slot))}


def _numbered(slates: pd.Series, slot: np.ndarray) -> np.ndarray:
    names = as_words(slates)
    codes = pd.factorize(names.mask(names == ""))[0].astype(np.int64)
    codes[codes < 0] = codes.max() + 1 + np.arange((codes < 0).sum())
    if (again := pd.DataFrame({"slate": codes, "slot": slot}).duplicated().to_numpy()).any():
        raise ValueError(
            f"row {slates.index[again][0]} repeats a slot of the slate "
            f"{names[again].iloc[0]!r:.60}: remove it, or check `slate` and `slot`"
        )
    return codes
