"""Maps of a context and an action. A module of two arguments gets them as two batches."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from torch import Tensor, nn

from torchbandits.editions import CURRENT_EDITION, FIRST_EDITION
from torchbandits.features.inputs.actions import ActionPart, ContextPart
from torchbandits.features.maps.compose import Chain, Concatenate
from torchbandits.features.maps.families import AUTO, AUTO_KERNELS, Family, with_defaults
from torchbandits.features.maps.random import Project
from torchbandits.features.maps.steps import Intercept, Rescale
from torchbandits.recipe import Recipe


class Outer(Concatenate):
    """All modules read the same input, and each feature of one multiplies each of the others."""

    def join(self, features: Sequence[Tensor]) -> Tensor:
        return reduce(lambda a, b: (a.unsqueeze(2) * b.unsqueeze(1)).flatten(1), features)


def pair_maps(side: int = 31, joined: int = 15, seed: int = 0) -> Family:
    """Polynomials of degree two, each with its linear terms and an intercept.

    `products` multiplies the context's numbers by the action's, after projecting either that is
    wider than `side`. `quadratic` multiplies any two numbers of the pair, projected to `joined`,
    so its best action can lie between the extremes.
    """

    def factor(width: int, seed: int, *part: nn.Module) -> nn.Module:
        return Chain(*part, Rescale(), Project(width, seed), Intercept())

    both = factor(joined, seed)
    products = Outer(factor(side, seed, ContextPart()), factor(side, seed + 1, ActionPart()))
    return {"products": products, "quadratic": Outer(both, both)}


def with_pair_defaults(
    features: Mapping[str, Any] | None,
    seed: int = 0,
    edition: int = CURRENT_EDITION,
    recipe: Recipe | None = None,
) -> dict[str, Any]:
    """As `with_defaults` for numbers. After the first edition, the defaults have `pair_maps`."""
    maps = with_defaults(features, "numbers", seed, edition)
    if edition != FIRST_EDITION and (
        features is None or any(entry in (AUTO, AUTO_KERNELS) for entry in features.values())
    ):
        maps.setdefault("pairs", pair_maps(seed=seed))
    return maps
