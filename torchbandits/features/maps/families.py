"""Ready-made sets of candidate maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from torchbandits.checks import require_count
from torchbandits.editions import CURRENT_EDITION
from torchbandits.features.encoders.image import DINOV2, ImageEmbedding
from torchbandits.features.encoders.text import MINILM, TextEmbedding
from torchbandits.features.inputs.contexts import Kind
from torchbandits.features.maps.compose import Chain, Concatenate, IfNumbers
from torchbandits.features.maps.distances import FoldUnused, KernelMap, Ranks
from torchbandits.features.maps.learned import DefaultInputs, NetworkInputs, feeds_a_network
from torchbandits.features.maps.random import Noise, Project, RandomFourier, RandomReLU
from torchbandits.features.maps.steps import Centre, Intercept, Rescale, UnitLength
from torchbandits.recipe import Recipe

Family = dict[str, nn.Module]

AUTO = "auto"
AUTO_KERNELS = "kernels"  # stands for "auto" where the policy has kernel agents
LINEAR_WIDTH = 512  # an agent costs width² for each arm, so wider inputs are projected
JOINED_WIDTH = 128  # the most that a row's other columns add to its text's embedding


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


def kernel_maps(seed: int = 0) -> Family:
    """The inputs for linear and Gaussian kernels, and their ranks for a forest-like one."""
    return {
        "smooth": KernelMap(Rescale(), FoldUnused(), Project(LINEAR_WIDTH, seed), kernel="smooth"),
        "forest": KernelMap(Ranks(), FoldUnused(), Project(LINEAR_WIDTH, seed), kernel="forest"),
    }


def linear_maps() -> Family:
    """The rescaled inputs with an intercept."""
    return {"linear": Chain(Rescale(), Intercept())}


def noise_maps(count: int = 10, width: int = 256, seed: int = 0) -> Family:
    """Maps that carry no signal, to check that a selector leaves them."""
    require_count("count", count)
    return {str(index): Noise(width, seed, f"noise/{index}") for index in range(count)}


def text_maps(models: str | Sequence[str] = MINILM, seed: int = 0, **options: Any) -> Family:
    """Each model's centred embedding. `options` are `TextEmbedding`'s.

    If rows have other columns too, these join each embedding, and compete by themselves.
    """
    columns = Chain(Rescale(), Project(JOINED_WIDTH - 1, seed), Intercept(), UnitLength())
    maps: Family = {}
    for name, model in _by_name(models).items():
        maps[name] = text = KernelMap(TextEmbedding(model, **options), Centre(), kernel="embedding")
        maps[f"{name}+columns"] = IfNumbers(Concatenate(Chain(text, UnitLength()), columns))
    alone = random_maps(scales=(1, 2), depths=(2,), seed=seed)
    return maps | {f"columns.{name}": IfNumbers(module) for name, module in alone.items()}


def image_maps(models: str | Sequence[str] = DINOV2, **options: Any) -> Family:
    """Each model's centred embedding. `options` are `ImageEmbedding`'s."""
    return {
        name: KernelMap(ImageEmbedding(model, **options), Centre(), kernel="embedding")
        for name, model in _by_name(models).items()
    }


def with_defaults(
    features: Mapping[str, Any] | None,
    kind: Kind,
    seed: int = 0,
    edition: int = CURRENT_EDITION,
    recipe: Recipe | None = None,
) -> dict[str, Any]:
    """`features`, with the default maps for this kind of context in place of None or "auto"."""
    features = {AUTO: AUTO} if features is None else features
    if not isinstance(features, Mapping | nn.ModuleDict):
        raise ValueError("features must map names to torch modules, as in {'mine': module}")
    own = {name: entry for name, entry in features.items() if entry not in (AUTO, AUTO_KERNELS)}
    kernels = AUTO_KERNELS in features.values()
    maps = own if len(own) == len(features) else _default_maps(kind, seed, kernels) | own
    return with_inputs_for(kind, maps)


def with_inputs_for(kind: Kind, maps: dict[str, Any]) -> dict[str, Any]:
    """On texts and images, a learned map reads a fixed one, or if it is alone an encoder."""
    unset = [name for name, entry in maps.items() if isinstance(entry, DefaultInputs)]
    if kind == "numbers" or not unset:
        return maps
    if not all(map(feeds_a_network, maps)):
        return {name: entry for name, entry in maps.items() if name not in unset}
    encoder = TextEmbedding() if kind == "texts" else ImageEmbedding()
    return maps | dict.fromkeys(unset, NetworkInputs(encoder, Rescale()))


def _default_maps(kind: Kind, seed: int, kernels: bool) -> dict[str, Any]:
    if kind == "numbers":
        return {"kernel": kernel_maps(seed)} if kernels else {"random": random_maps(seed=seed)}
    if kind == "images":
        return {"image": image_maps()}
    maps = text_maps(seed=seed)
    if kernels:
        maps = {name: module for name, module in maps.items() if not name.startswith("columns.")}
        maps |= {f"columns.{name}": IfNumbers(m) for name, m in kernel_maps(seed).items()}
    return {"text": maps}


def _by_name(models: str | Sequence[str]) -> dict[str, str]:
    """Each model under the last part of its name, or under all of it if those clash."""
    models = [models] if isinstance(models, str) else [str(model) for model in models]
    if not models:
        raise ValueError("models must name at least one pretrained model")
    short = {Path(model).name: model for model in models}
    return short if len(short) == len(models) else {model: model for model in models}
