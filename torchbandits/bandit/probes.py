"""Telling whether the maps that a bandit is loaded with are those that it was saved with.

Modules are code, so they are known by what they do: a file holds their features of a few contexts.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.contexts import Context
from torchbandits.bandit.maps import Maps

TOLERANCE = 0.01  # of the features' length, which leaves room for another device's rounding


def take_probes(maps: Maps, contexts: Sequence[Context], arms: Arms) -> Tensor:
    """`[contexts, columns]`, with NaN where a map is random and does not repeat itself."""
    once, again = (_features(maps, contexts, arms) for _ in range(2))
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
    maps: Maps, contexts: Sequence[Context], arms: Arms, saved: Tensor, widths: Sequence[int]
) -> None:
    try:
        found = _features(maps, contexts, arms)
    except ValueError as error:
        raise ValueError(f"these are not the maps that were saved: {error}") from error
    start = 0
    for name, was, now in zip(maps.bank.names, widths, maps.bank.widths.tolist(), strict=True):
        if was != now:
            raise ValueError(f"the map {name!r} is not the one that was saved: its width differs")
    for name, width in zip(maps.bank.names, widths, strict=True):
        old, new = saved[:, start : start + width], found[:, start : start + width]
        if (old - new).nan_to_num(0).norm() > TOLERANCE * old.nan_to_num(0).norm():
            raise ValueError(
                f"the map {name!r} is not the one that was saved: it gives other features"
            )
        start += width


def _features(maps: Maps, contexts: Sequence[Context], arms: Arms) -> Tensor:
    return torch.stack([maps.columns([context], arms)[0, 0].cpu() for context in contexts])
