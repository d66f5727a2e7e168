"""Legendre polynomials, and the maps that are subsets of them."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchbandits.checks import require_count
from torchbandits.limits import MAX_COLUMNS, MAX_MAPS
from torchbandits.problem import Layout


class LegendreMap(nn.Module):
    """The polynomials of the given degrees at each input: `[batch, d]` -> `[batch, d·degrees]`."""

    def __init__(self, degrees: Sequence[int]) -> None:
        super().__init__()
        for degree in degrees:
            require_count("each degree", degree, least=0)
        self.degrees = tuple(degrees)

    def forward(self, x: Tensor) -> Tensor:
        values = torch.special.legendre_polynomial_p(x.unsqueeze(-1), x.new_tensor(self.degrees))
        return values.flatten(1)


def legendre_subsets(degree: int, terms: int) -> Layout:
    """Every set of `terms` polynomials, over the shared columns of degrees 0 to `degree`."""
    require_count("degree", degree, least=0, most=MAX_COLUMNS - 1)
    require_count("terms", terms, most=degree + 1)
    if math.comb(degree + 1, terms) > MAX_MAPS:
        raise ValueError(f"degree={degree} and terms={terms} give more than {MAX_MAPS:,} maps")
    subsets = list(itertools.combinations(range(degree + 1), terms))
    names = tuple("P" + "+P".join(map(str, subset)) for subset in subsets)
    return Layout(names, torch.tensor(subsets, device="cpu"), degree + 1)
