"""The recipe of a feature map that is trained while the bandit plays, and what it reads."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from torchbandits.checks import require_between, require_count, require_positive
from torchbandits.editions import CURRENT_EDITION, FIRST_EDITION
from torchbandits.features.inputs.actions import ActionPart, ContextPart, takes_pairs
from torchbandits.features.maps.compose import Chain
from torchbandits.features.maps.steps import Intercept, Numbers, Rescale

INPUTS = "'s inputs"  # follows a learned map's name in that of the map that feeds it
ACTIONS = INPUTS + ": actions"  # the same for the second argument of a network of two


def perceptron(
    inputs: int, width: int = 128, depth: int = 2, activation: Callable[[], nn.Module] = nn.ReLU
) -> nn.Module:
    """`[batch, inputs]` -> `[batch, width]`"""
    require_count("width", width)
    require_count("depth", depth)
    layers: list[nn.Module] = []
    for size in (inputs, *[width] * (depth - 1)):
        layers += [nn.Linear(size, width), activation()]
    return nn.Sequential(*layers)


class Schedule(NamedTuple):
    """The options of a `LearnedMap` whose defaults depend on the edition."""

    first_refresh: int
    growth: float
    min_steps: int
    learning_rate: float


FIRST_SCHEDULE = Schedule(first_refresh=256, growth=1.3, min_steps=0, learning_rate=0.005)
SCHEDULE = Schedule(first_refresh=32, growth=1.5, min_steps=100, learning_rate=0.02)
TUNING_RATE = 0.005  # for a module that brings its own weights
SMOOTH = {"width": 64, "activation": nn.SiLU}


@dataclass(frozen=True)
class LearnedMap:
    """A map whose network is trained on the rewards, while the bandit plays.

    It is a recipe and not a module, since each run trains a network of its own.

    `network` is a function from the number of inputs to a module, whose inputs are then centred
    and scaled. Or it is a module, whose weights each run starts from a copy of, and which gets
    its inputs as they are. They are the numbers of the context, or else the features of `inputs`:
    a module such as a pretrained encoder, or the name of a fixed map.

    The network is trained after `first_refresh` rewards, and again whenever their number has
    grown by `growth`. Each time it makes `epochs` passes over the last `memory` rewards, in
    `min_steps` to `max_steps` batches. In a `Bandit` the new weights take effect `delay` rewards
    later. None takes the edition's default, as do the options of a `perceptron` that are not set.
    """

    inputs: str | nn.Module | None = None
    network: Callable[..., nn.Module] | nn.Module = perceptron
    first_refresh: int | None = None
    growth: float | None = None
    epochs: int = 30
    max_steps: int = 1_500
    batch_size: int = 128
    learning_rate: float | None = None
    memory: int = 20_000
    delay: int = 64
    min_steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "max_steps", "batch_size", "memory"):
            require_count(name, getattr(self, name))
        require_count("delay", self.delay, least=0)
        schedule = self.schedule(CURRENT_EDITION)
        require_count("first_refresh", schedule.first_refresh)
        require_between("growth", schedule.growth, 1.01, 10)
        require_count("min_steps", schedule.min_steps, least=0)
        require_positive("learning_rate", schedule.learning_rate)
        if not callable(self.network):
            raise ValueError(
                "a learned map's network must be a torch module, or a function from the number "
                f"of inputs to one, not {self.network!r:.60}"
            )
        if not isinstance(self.inputs, str | int | nn.Module | None):
            raise ValueError(
                "a learned map's inputs must be a torch module or the name of a fixed map, "
                f"not {self.inputs!r:.60}"
            )

    def schedule(self, edition: int) -> Schedule:
        defaults = FIRST_SCHEDULE if edition == FIRST_EDITION else SCHEDULE
        if isinstance(self.network, nn.Module):
            defaults = defaults._replace(learning_rate=TUNING_RATE)
        given = {name: getattr(self, name) for name in Schedule._fields}
        return defaults._replace(**{k: value for k, value in given.items() if value is not None})

    def build(self, inputs: int, edition: int) -> nn.Module:
        """One run's network."""
        if isinstance(self.network, nn.Module):
            return copy.deepcopy(self.network)
        make = partial(self.network)
        if self.is_perceptron and edition != FIRST_EDITION:
            make = partial(make, **SMOOTH | make.keywords)
        network = make(inputs) if self.adapts_to_inputs else make()
        if not isinstance(network, nn.Module):
            raise ValueError(f"its network must be a torch module, not {network!r:.60}")
        return network

    @property
    def is_perceptron(self) -> bool:
        return partial(self.network).func is perceptron

    @property
    def adapts_to_inputs(self) -> bool:
        """Whether the network is made for its inputs, and so expects no particular ones."""
        if isinstance(self.network, nn.Module):
            return False
        parameters = inspect.signature(self.network).parameters.values()
        return any(p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters)

    @property
    def takes_pairs(self) -> bool:
        """Whether the network is a module of two arguments, a context and an action."""
        return isinstance(self.network, nn.Module) and takes_pairs(self.network)


class NetworkInputs(Chain):
    """A map that only feeds a learned one. The policy does not see it, and nothing centres it.

    It ends in a constant 1. Dividing by that undoes a bank's scaling to unit length.
    """

    def __init__(self, *parts: nn.Module) -> None:
        super().__init__(*parts, Intercept())


class DefaultInputs(NetworkInputs):
    """The rescaled numbers. For other kinds of context, `with_defaults` replaces it."""

    def __init__(self) -> None:
        super().__init__(Rescale())


def feeds_a_network(name: str) -> bool:
    """Whether the map of this name is a learned map's inputs, or a twin of such a map."""
    return INPUTS in name


def input_maps(
    learned: Mapping[str, LearnedMap], edition: int = CURRENT_EDITION
) -> dict[str, nn.Module]:
    """The maps that must be evaluated beside the fixed ones, to feed these."""
    maps: dict[str, nn.Module] = {}
    for name, recipe in learned.items():
        if isinstance(recipe.inputs, nn.Module):
            scaling = [Rescale()] if recipe.adapts_to_inputs else []
            maps[name + INPUTS] = NetworkInputs(recipe.inputs, *scaling)
        elif recipe.inputs is None and recipe.takes_pairs:
            maps[name + INPUTS] = NetworkInputs(ContextPart())
            maps[name + ACTIONS] = NetworkInputs(ActionPart())
        elif recipe.inputs is None and not recipe.adapts_to_inputs:
            maps[name + INPUTS] = NetworkInputs(Numbers())
        elif recipe.inputs is None and edition != FIRST_EDITION:
            maps[name + INPUTS] = DefaultInputs()
    return maps


def split_learned(
    features: Mapping[str, Any] | None, edition: int = CURRENT_EDITION
) -> tuple[dict[str, Any] | None, dict[str, LearnedMap]]:
    """The maps that an environment evaluates, and those that the policy trains."""
    if features is None:
        return None, {}
    learned = {name: entry for name, entry in features.items() if isinstance(entry, LearnedMap)}
    fixed = {name: entry for name, entry in features.items() if name not in learned}
    return fixed | input_maps(learned, edition if fixed else CURRENT_EDITION), learned
