"""Ready-made sets of candidate maps."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from torchbandits.checks import require_count
from torchbandits.features.compose import Chain
from torchbandits.features.contexts import Kind
from torchbandits.features.random import Noise, Project, RandomFourier, RandomReLU
from torchbandits.features.steps import Intercept, Rescale

Family = dict[str, nn.Module]

AUTO = "auto"
LINEAR_WIDTH = 512  # every agent pays for the widest map, so wider inputs are projected


def random_maps(
    width: int = 256,
    scales: Sequence[float] = (0.25, 0.5, 1, 2, 4, 8),
    depths: Sequence[int] = (1, 2, 4),
    seed: int = 0,
) -> Family:
    """Fourier features, ReLU networks and the inputs with an intercept, all on rescaled inputs."""
    rescale = Rescale()
    maps: Family = {}
    for scale in scales:
        fourier = RandomFourier(width, scale, seed)
        maps[f"fourier_{scale:g}"] = Chain(rescale, fourier)
    for depth in depths:
        maps[f"relu_{depth}"] = Chain(rescale, RandomReLU(width, depth, seed))
    maps["linear"] = Chain(rescale, Project(max(width, LINEAR_WIDTH) - 1, seed), Intercept())
    return maps


def linear_maps() -> Family:
    """The rescaled inputs with an intercept."""
    return {"linear": Chain(Rescale(), Intercept())}


def noise_maps(count: int = 10, width: int = 256, seed: int = 0) -> Family:
    """Maps that carry no signal, to check that a selector leaves them."""
    require_count("count", count)
    return {str(index): Noise(width, seed, f"noise/{index}") for index in range(count)}


def with_defaults(features: Mapping[str, Any] | None, kind: Kind, seed: int = 0) -> dict[str, Any]:
    """`features`, with the default maps for this kind of context in place of None or "auto"."""
    features = {AUTO: AUTO} if features is None else features
    if not isinstance(features, Mapping | nn.ModuleDict):
        raise ValueError("features must map names to torch modules, as in {'mine': module}")
    own = {name: entry for name, entry in features.items() if entry != AUTO}
    return own if len(own) == len(features) else _default_maps(kind, seed) | own


def _default_maps(kind: Kind, seed: int) -> dict[str, Any]:
    return {"random": random_maps(seed=seed)}
