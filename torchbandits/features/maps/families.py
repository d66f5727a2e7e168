"""Ready-made sets of candidate maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from torchbandits.checks import require_count
from torchbandits.features.contexts import Kind
from torchbandits.features.encoders import DINOV2, MINILM, ImageEmbedding, TextEmbedding
from torchbandits.features.maps.bases import Noise, Project, RandomFourier, RandomReLU
from torchbandits.features.maps.compose import (
    ActionPart,
    Chain,
    Concatenate,
    ContextPart,
    IfNumbers,
    KernelMap,
    Outer,
)
from torchbandits.features.maps.learned import DefaultInputs, NetworkInputs, feeds_a_network
from torchbandits.features.maps.steps import (
    Centre,
    FoldUnused,
    Intercept,
    Ranks,
    Rescale,
    UnitLength,
)
from torchbandits.recipe import Recipe

Family = dict[str, nn.Module]
Models = str | Path | Sequence[str | Path]  # names on the Hugging Face hub, or folders

AUTO = "auto"
AUTO_KERNELS = "kernels"  # stands for "auto" where the policy has kernel agents


@dataclass(frozen=True)
class DefaultMaps:
    """The section "maps" of a recipe: what "auto" stands for."""

    width: int = 256
    scales: tuple[float, ...] = (0.25, 0.5, 1, 2, 4, 8)
    depths: tuple[int, ...] = (1, 2, 4)
    linear_width: int = 512  # an agent costs width² for each arm, so wider inputs are projected
    text_model: str = MINILM
    image_model: str = DINOV2
    joined_width: int = 128  # the most that a row's other columns add to its text's embedding
    scales_beside_text: tuple[float, ...] = (1, 2)
    depths_beside_text: tuple[int, ...] = (2,)
    pairs: bool = True  # whether pairs of a context and an action get `pair_maps`
    pair_side: int = 31
    pair_joined: int = 15

    def random(self, seed: int, scales: Sequence[float], depths: Sequence[int]) -> Family:
        rescale = Rescale()
        maps: Family = {}
        for scale in scales:
            fourier = RandomFourier(self.width, scale, seed)
            maps[f"fourier_{scale:g}"] = Chain(rescale, fourier)
        for depth in depths:
            maps[f"relu_{depth}"] = Chain(rescale, RandomReLU(self.width, depth, seed))
        project = Project(max(self.width, self.linear_width) - 1, seed)
        return maps | {"linear": Chain(rescale, project, Intercept())}

    def kernel(self, seed: int) -> Family:
        return {
            kernel: KernelMap(first, FoldUnused(), Project(self.linear_width, seed), kernel=kernel)
            for kernel, first in (("smooth", Rescale()), ("forest", Ranks()))
        }

    def text(self, models: Models, seed: int, kernels: bool, **options: Any) -> Family:
        columns = Chain(Rescale(), Project(self.joined_width - 1, seed), Intercept(), UnitLength())
        maps: Family = {}
        for name, model in _by_name(models).items():
            maps[name] = text = _centred(TextEmbedding(model, **options))
            maps[f"{name}+columns"] = IfNumbers(Concatenate(Chain(text, UnitLength()), columns))
        beside = self.scales_beside_text, self.depths_beside_text
        alone = self.kernel(seed) if kernels else self.random(seed, *beside)
        return maps | {f"columns.{name}": IfNumbers(module) for name, module in alone.items()}

    def for_kind(self, kind: Kind, seed: int, kernels: bool) -> dict[str, Family]:
        if kind == "images":
            return {"image": image_maps(self.image_model)}
        if kind == "texts":
            return {"text": self.text(self.text_model, seed, kernels)}
        if kernels:
            return {"kernel": self.kernel(seed)}
        return {"random": self.random(seed, self.scales, self.depths)}


def random_maps(
    width: int = DefaultMaps.width,
    scales: Sequence[float] = DefaultMaps.scales,
    depths: Sequence[int] = DefaultMaps.depths,
    seed: int = 0,
) -> Family:
    """Fourier features, ReLU networks and the inputs with an intercept, all on rescaled inputs."""
    return DefaultMaps(width).random(seed, scales, depths)


def kernel_maps(seed: int = 0) -> Family:
    """The inputs for linear and Gaussian kernels, and their ranks for a forest-like one."""
    return DefaultMaps().kernel(seed)


def linear_maps() -> Family:
    """The rescaled inputs with an intercept."""
    return {"linear": Chain(Rescale(), Intercept())}


def noise_maps(count: int = 10, width: int = 256, seed: int = 0) -> Family:
    """Maps that carry no signal, to check that a selector leaves them."""
    require_count("count", count)
    return {str(index): Noise(width, seed, f"noise/{index}") for index in range(count)}


def text_maps(models: Models = MINILM, seed: int = 0, **options: Any) -> Family:
    """Each model's centred embedding. `options` are `TextEmbedding`'s.

    If rows have other columns too, these join each embedding, and compete by themselves.
    """
    return DefaultMaps().text(models, seed, False, **options)


def image_maps(models: Models = DINOV2, **options: Any) -> Family:
    """Each model's centred embedding. `options` are `ImageEmbedding`'s."""
    return {name: _centred(ImageEmbedding(m, **options)) for name, m in _by_name(models).items()}


def pair_maps(
    side: int = DefaultMaps.pair_side, joined: int = DefaultMaps.pair_joined, seed: int = 0
) -> Family:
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


def with_defaults(
    features: Mapping[str, Any] | None, kind: Kind, seed: int = 0, recipe: Recipe | None = None
) -> dict[str, Any]:
    """`features`, with the default maps for this kind of context in place of None or "auto"."""
    features = {AUTO: AUTO} if features is None else features
    if not isinstance(features, Mapping | nn.ModuleDict):
        raise ValueError("features must map names to torch modules, as in {'mine': module}")
    maps = {name: entry for name, entry in features.items() if entry not in (AUTO, AUTO_KERNELS)}
    if len(maps) < len(features):
        maps = _defaults(recipe).for_kind(kind, seed, AUTO_KERNELS in features.values()) | maps
    return with_inputs_for(kind, maps, recipe)


def with_pair_defaults(
    features: Mapping[str, Any] | None, seed: int = 0, recipe: Recipe | None = None
) -> dict[str, Any]:
    """As `with_defaults` for numbers, where the defaults include `pair_maps`."""
    maps, defaults = with_defaults(features, "numbers", seed, recipe), _defaults(recipe)
    is_wanted = features is None or any(e in (AUTO, AUTO_KERNELS) for e in features.values())
    if is_wanted and defaults.pairs:
        maps.setdefault("pairs", pair_maps(defaults.pair_side, defaults.pair_joined, seed))
    return maps


def with_inputs_for(
    kind: Kind, maps: dict[str, Any], recipe: Recipe | None = None
) -> dict[str, Any]:
    """On texts and images, a learned map reads a fixed one, or if it is alone an encoder."""
    unset = [name for name, entry in maps.items() if isinstance(entry, DefaultInputs)]
    if kind == "numbers" or not unset:
        return maps
    if not all(map(feeds_a_network, maps)):
        return {name: entry for name, entry in maps.items() if name not in unset}
    models, is_text = _defaults(recipe), kind == "texts"
    encoder = TextEmbedding(models.text_model) if is_text else ImageEmbedding(models.image_model)
    return maps | dict.fromkeys(unset, NetworkInputs(encoder, Rescale()))


def _defaults(recipe: Recipe | None) -> DefaultMaps:
    return (recipe or Recipe()).resolve("maps", DefaultMaps())


def _centred(encoder: nn.Module) -> nn.Module:
    return KernelMap(encoder, Centre(), kernel="embedding")


def _by_name(models: Models) -> dict[str, str]:
    """Each model under the last part of its name, or under all of it if those clash."""
    models = [models] if isinstance(models, str | Path) else models
    if not models:
        raise ValueError("models must name at least one pretrained model")
    short = {Path(model).name: str(model) for model in models}
    return short if len(short) == len(models) else {str(model): str(model) for model in models}
