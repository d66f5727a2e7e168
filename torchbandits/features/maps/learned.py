"""A feature map that is trained while the bandit plays, and what it reads."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from torchbandits.checks import require_between, require_choice, require_count, require_positive
from torchbandits.features.maps.compose import ActionPart, Chain, ContextPart, takes_pairs
from torchbandits.features.maps.steps import Intercept, Numbers, Rescale
from torchbandits.recipe import Recipe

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


@dataclass(frozen=True)
class TrainingOptions:
    """The defaults of the options of a `LearnedMap`, and the constants of its training."""

    inputs: str | None = None  # the name of a fixed map; None is the context
    width: int = 64  # of a `perceptron`, as are the next two
    depth: int = 2
    activation: str = "SiLU"  # a class of `torch.nn`
    first_refresh: int = 32
    growth: float = 1.5
    epochs: int = 30
    min_steps: int = 100
    max_steps: int = 1_500
    batch_size: int = 128
    learning_rate: float = 0.02
    tuning_rate: float = 0.005  # the learning rate of a module that brings its own weights
    weight_decay: float = 0.05
    allowed_rise: float = 0.2  # of the loss in a training, as a share of that of predicting nothing
    memory: int = 20_000
    delay: int = 64


@dataclass(frozen=True)
class LearnedMap:
    """A map whose network is trained on the rewards, while the bandit plays.

    It is a description and not a module, since each run trains a network of its own.

    `network` is a function from the number of inputs to a module, whose inputs are then centred
    and scaled. Or it is a module, whose weights each run starts from a copy of, and which gets
    its inputs as they are. They are the numbers of the context, or else the features of `inputs`:
    a module such as a pretrained encoder, or the name of a fixed map.

    The network is trained after `first_refresh` rewards, and again whenever their number has
    grown by `growth`. Each time it makes `epochs` passes over the last `memory` rewards, in
    `min_steps` to `max_steps` batches. In a `Bandit` the new weights take effect `delay` rewards
    later. None takes the default in `TrainingOptions`, as do the unset options of a `perceptron`.
    """

    inputs: str | nn.Module | None = None
    network: Callable[..., nn.Module] | nn.Module = perceptron
    first_refresh: int | None = None
    growth: float | None = None
    epochs: int | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    memory: int | None = None
    delay: int | None = None
    min_steps: int | None = None

    def __post_init__(self) -> None:
        options = self.options("", Recipe())
        for name in ("first_refresh", "epochs", "max_steps", "batch_size", "memory"):
            require_count(name, getattr(options, name))
        for name in ("delay", "min_steps"):
            require_count(name, getattr(options, name), least=0)
        require_between("growth", options.growth, 1.01, 10)
        require_positive("learning_rate", options.learning_rate)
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

    def options(self, name: str, recipe: Recipe) -> TrainingOptions:
        """Those that are set here, and for the rest the defaults of the map `name` in `recipe`."""
        options = recipe.resolve(f"learned map {name}", TrainingOptions())
        if isinstance(self.network, nn.Module):
            options = replace(options, learning_rate=options.tuning_rate)
        own = {key: value for key, value in vars(self).items() if value is not None}
        return replace(options, **{key: own[key] for key in own.keys() - {"inputs", "network"}})

    def build(self, inputs: int, options: TrainingOptions) -> nn.Module:
        """One run's network."""
        if isinstance(self.network, nn.Module):
            return copy.deepcopy(self.network)
        make = partial(self.network)
        if self.is_perceptron:
            require_choice("activation", options.activation, nn.modules.activation.__all__)
            shape: dict[str, Any] = {"width": options.width, "depth": options.depth}
            shape["activation"] = getattr(nn, options.activation)
            make = partial(make, **shape | make.keywords)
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


def require_own_name(name: object) -> None:
    if isinstance(name, str) and feeds_a_network(name):
        raise ValueError(f"the map {name!r} needs another name: {INPUTS!r} marks a learned map's")


def feeds_a_network(name: str) -> bool:
    """Whether the map of this name is a learned map's inputs, or a twin of such a map."""
    return INPUTS in name


def linear_or_first(names: Sequence[str]) -> str:
    """Of these maps, the one that a network reads unless it is told another."""
    return next((name for name in names if name.rpartition(".")[2] == "linear"), names[0])


def input_maps(learned: Mapping[str, LearnedMap]) -> dict[str, nn.Module]:
    """The maps that must be evaluated beside the fixed ones, to feed these."""
    maps: dict[str, nn.Module] = {}
    for name, each in learned.items():
        if isinstance(each.inputs, nn.Module):
            scaling = [Rescale()] if each.adapts_to_inputs else []
            maps[name + INPUTS] = NetworkInputs(each.inputs, *scaling)
        elif each.inputs is None and each.takes_pairs:
            maps[name + INPUTS] = NetworkInputs(ContextPart())
            maps[name + ACTIONS] = NetworkInputs(ActionPart())
        elif each.inputs is None and not each.adapts_to_inputs:
            maps[name + INPUTS] = NetworkInputs(Numbers())
        elif each.inputs is None:
            maps[name + INPUTS] = DefaultInputs()
    return maps


def split_learned(
    features: Mapping[str, Any] | None,
) -> tuple[dict[str, Any] | None, dict[str, LearnedMap]]:
    """The maps that an environment evaluates, and those that the policy trains."""
    if features is None:
        return None, {}
    for name in features:
        require_own_name(name)
    learned = {name: entry for name, entry in features.items() if isinstance(entry, LearnedMap)}
    fixed = {name: entry for name, entry in features.items() if name not in learned}
    return fixed | input_maps(learned), learned
