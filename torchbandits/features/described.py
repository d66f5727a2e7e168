"""Arms whose names or descriptions say what they are good for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchbandits.features.bank import FeatureBank
from torchbandits.features.maps.steps import unit_length
from torchbandits.problem import Layout

SUFFIX = "+described"

Descriptions = bool | Mapping[str, str]


class Described(NamedTuple):
    """The bank's maps and then their twins, which share their columns.

    `prior_mean` is θ₀, `[models, arms, width]`: zeros for the bank's own maps.
    """

    layout: Layout
    prior_mean: Tensor


def describe(
    bank: FeatureBank, arms: Sequence[str], descriptions: Descriptions = True
) -> Described:
    """Give each map that reads only text a twin, whose θ₀ for an arm is its description's features.

    An arm with no entry in `descriptions` is described by its name. The undescribed maps stay
    among the candidates, so that useless descriptions do no lasting harm.
    """
    layout, features = bank.layout, bank.of_texts(_texts(arms, descriptions))
    if not features:
        raise ValueError("described arms need a map that reads text: use `features=text_maps()`")
    twins = [layout.position(name) for name in features]
    priors = [bank.like.new_zeros(len(arms), layout.width)] * layout.models
    for described in features.values():
        # What all descriptions share is the style of a label, and no context is written in it.
        distinctive = unit_length(described - described.mean(0))
        priors.append(functional.pad(distinctive, (0, layout.width - described.shape[1])))
    names = (*layout.names, *(name + SUFFIX for name in features))
    index = torch.cat([layout.index, layout.index[twins]])
    kernels = {name + SUFFIX: kernel for name, kernel in layout.kernels.items()}
    layout = replace(layout, names=names, index=index, kernels={**layout.kernels, **kernels})
    return Described(layout, torch.stack(priors))


def as_words(name: str) -> str:
    """`card_arrival`, `card-arrival` and `CardArrival` are all "card arrival"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name)
    return " ".join(re.split(r"[\s_/.-]+", spaced)).strip().lower()


def _texts(arms: Sequence[str], descriptions: Descriptions) -> list[str]:
    if descriptions is True:
        descriptions = {}
    if not isinstance(descriptions, Mapping):
        raise ValueError("describe_arms must be true, false or a mapping from arms to descriptions")
    given = {str(arm): str(text) for arm, text in descriptions.items()}
    if unknown := given.keys() - set(map(str, arms)):
        shown = ", ".join(map(str, arms[:8]))
        raise ValueError(f"describe_arms names {min(unknown)!r}, but the arms are {shown}, …")
    return [given.get(str(arm), as_words(str(arm))) for arm in arms]
