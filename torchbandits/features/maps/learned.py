"""The recipe of a feature map that is trained while the bandit plays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from torchbandits.checks import require_between, require_count, require_positive


def perceptron(inputs: int, width: int = 128, depth: int = 2) -> nn.Module:
    """`[batch, inputs]` -> `[batch, width]`"""
    require_count("width", width)
    require_count("depth", depth)
    layers: list[nn.Module] = []
    for size in (inputs, *[width] * (depth - 1)):
        layers += [nn.Linear(size, width), nn.ReLU()]
    return nn.Sequential(*layers)


@dataclass(frozen=True)
class LearnedMap:
    """It is a recipe and not a module, since each run trains a network of its own.

    The network reads the features of the fixed map named `inputs`: by default the linear map,
    or else the first. `network` makes a module from the number of those features. It is trained
    after `first_refresh` rewards, and again whenever their number has grown by `growth`, each
    time for `epochs` passes over them but at most `max_steps` batches.
    """

    inputs: str | None = None
    network: Callable[[int], nn.Module] = perceptron
    first_refresh: int = 256
    growth: float = 1.3
    epochs: int = 30
    max_steps: int = 1_500
    batch_size: int = 128
    learning_rate: float = 0.005

    def __post_init__(self) -> None:
        for name in ("first_refresh", "epochs", "max_steps", "batch_size"):
            require_count(name, getattr(self, name))
        require_between("growth", self.growth, 1.01, 10)
        require_positive("learning_rate", self.learning_rate)
        if isinstance(self.network, nn.Module) or not callable(self.network):
            raise ValueError(
                "a learned map's network must be a function from the number of inputs to a "
                "module: in a config, add `_partial_: true` to it"
            )


def split_learned(
    features: Mapping[str, Any] | None,
) -> tuple[dict[str, Any] | None, dict[str, LearnedMap]]:
    """The maps that an environment evaluates, and those that the policy trains."""
    if features is None:
        return None, {}
    learned = {name: entry for name, entry in features.items() if isinstance(entry, LearnedMap)}
    return {name: entry for name, entry in features.items() if name not in learned}, learned
