"""Telling whether the maps that a bandit is loaded with are those that it was saved with.

Modules are code, so they are known by what they do: a file holds their features of a few contexts.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from torchbandits.bandit.inputs.contexts import Context
from torchbandits.bandit.learning.features import Features

TOLERANCE = 0.01  # of the features' length, which leaves room for another device's rounding


def take_probes(features: Features, contexts: Sequence[Context]) -> Tensor:
    """`[contexts, columns]`, with NaN where a map is random and does not repeat itself."""
    once, again = (_columns(features, contexts) for _ in range(2))
    return once.where(torch.isclose(once, again, atol=1e-5), torch.nan)


def check_names(saved: Collection[str], given: Collection[str]) -> None:
    for name in saved:
        if name not in given:
            raise ValueError(f"the bandit was saved with the map {name!r}: pass it in features=…")
    for name in given:
        if name not in saved:
            raise ValueError(
                f"the bandit was saved without the map {name!r}: load it first, then use add_map"
            )


def check_probes(
    features: Features, contexts: Sequence[Context], saved: Tensor, widths: Sequence[int]
) -> None:
    try:
        found = _columns(features, contexts)
    except ValueError as error:
        raise ValueError(f"these are not the maps that were saved: {error}") from error
    start, bank = 0, features.pipeline.bank
    for name, was, now in zip(bank.names, widths, bank.widths.tolist(), strict=True):
        if was != now:
            raise ValueError(f"the map {name!r} is not the one that was saved: its width differs")
    for name, width in zip(bank.names, widths, strict=True):
        old, new = saved[:, start : start + width], found[:, start : start + width]
        if (old - new).nan_to_num(0).norm() > TOLERANCE * old.nan_to_num(0).norm():
            raise ValueError(
                f"the map {name!r} is not the one that was saved: it gives other features"
            )
        start += width


def _columns(features: Features, contexts: Sequence[Context]) -> Tensor:
    return torch.stack([torch.from_numpy(features.columns([each])[0, 0]) for each in contexts])
