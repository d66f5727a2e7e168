"""From a resolved config to the feature maps, the environment and the policy that it names."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from torchbandits.environments import Catalogue, Environment, Function
from torchbandits.evaluation import Hindsight, Simulation, build_policy
from torchbandits.features.encoders import encoders_on
from torchbandits.features.maps.families import AUTO, AUTO_KERNELS
from torchbandits.features.maps.learned import LearnedMap, split_learned
from torchbandits.harness.errors import describe
from torchbandits.harness.jobs.settings import DTYPES, Settings
from torchbandits.policies import Policy
from torchbandits.policies.learned import WithLearnedMaps
from torchbandits.policies.selection import Stacking
from torchbandits.randomness import seeded_generator

SIMULATED_RUNS = 20
RUNS_ON_DATA = 3
DEFAULT_FEATURES = {"auto": "auto"}


def build_simulation(config: dict[str, Any]) -> Simulation:
    """On the CPU, before the first round."""
    make_policy = _factory("policy", config.get("policy"))
    with encoders_on(Settings.of(config).device):
        environment, learned = build_environment(config)
    if learned:
        make_policy = partial(WithLearnedMaps, maps=learned, train=_train, make=make_policy)
    policy = build_policy(make_policy, environment)
    if not isinstance(policy, Policy):
        raise ValueError(f"policy._target_ gives a {type(policy).__name__}, not a Policy")
    return Simulation(policy, environment)


def build_hindsight(config: dict[str, Any], environment: Environment) -> Hindsight | None:
    """What plays each map alone. By default only simulations with no true map do: it is slow."""
    wanted = Settings.of(config).hindsight
    if wanted is None:
        own_maps = not (
            environment.problem.per_arm or isinstance(environment, Function | Catalogue)
        )
        wanted = environment.true_model() is None and own_maps
    options = _factory("policy", config["policy"]).keywords
    agent = options.get("estimator"), options.get("exploration")
    hindsight = Hindsight(environment, *agent) if wanted else None
    return hindsight if hindsight and hindsight.names else None  # learned maps alone leave none


def build_environment(config: dict[str, Any]) -> tuple[Environment, dict[str, LearnedMap]]:
    """The environment on the fixed maps, and the maps that the policy is to train."""
    settings, make = Settings.of(config), _factory("env", config.get("env"))
    on_data = "features" in inspect.signature(make).parameters
    if config.get("features") not in (None, DEFAULT_FEATURES) and not on_data:
        raise ValueError("this environment brings its own feature maps; leave `features` out")
    seed_modules(settings.seed)
    maps = build_features(config.get("features")) if on_data else None
    if on_data and _factory("policy", config.get("policy")).func is Stacking:
        maps = {n: AUTO_KERNELS if m == AUTO else m for n, m in (maps or DEFAULT_FEATURES).items()}
    fixed, learned = split_learned(maps)
    extra = {"features": fixed} if on_data else {}
    extra |= _pipeline_options(settings, make, on_data)
    environment = make(
        runs=settings.runs or (RUNS_ON_DATA if on_data else SIMULATED_RUNS),
        seed=settings.seed,
        horizon=settings.horizon,
        dtype=DTYPES[settings.dtype],
        **extra,
    )
    if not isinstance(environment, Environment):
        raise ValueError(f"env._target_ gives a {type(environment).__name__}, not an Environment")
    return environment, learned


def _pipeline_options(settings: Settings, make: partial[Any], on_data: bool) -> dict[str, Any]:
    """Only those that differ from their defaults, since a user's environment may take neither."""
    options: dict[str, Any] = {}
    if any(value is not None for value in (settings.preparation or {}).values()):
        options["preparation"] = settings.preparation
        if not (on_data and _takes(make, "preparation")):
            raise ValueError("this environment prepares its own features; leave `preparation` out")
    return options


def build_features(features: object) -> dict[str, Any] | None:
    """The `features` group as modules by name, or None for the data's default maps."""
    if features is None:
        return None
    if not isinstance(features, Mapping) or "_target_" in features:
        raise ValueError("features must name each map, as in +features.mine._target_=my.Module")
    maps = {str(name): node for name, node in features.items() if node is not None}
    return _option("features", {name: _without_unset_sizes(node) for name, node in maps.items()})


def _without_unset_sizes(node: Any) -> Any:
    """The default network's options are null until they are set, so that another can replace it."""
    if not (isinstance(node, Mapping) and isinstance(node.get("network"), Mapping)):
        return node
    options = node["network"].items()
    network = {k: v for k, v in options if v is not None or k not in ("width", "depth")}
    return {**node, "network": network}


def seed_modules(seed: int) -> None:
    """Users' modules draw their first weights from torch's global generator."""
    torch.manual_seed(seeded_generator(seed, "modules").initial_seed())


def _train(*arguments: Any) -> None:
    from torchbandits.harness.training import train  # Lightning takes seconds to load

    train(*arguments)


def _built(key: str, node: object) -> Any:
    make = _factory(key, node)
    if isinstance(node, Mapping) and node.get("_partial_"):
        return make
    try:
        return make()
    except TypeError as error:
        raise ValueError(f"{key}: {error}") from error


def _factory(key: str, node: object) -> partial[Any]:
    """The `_target_` of `node` with its options bound.

    Hydra's `instantiate` is not given the options: it would read `${x}` in users' text as a key.
    """
    if not (isinstance(node, Mapping) and "_target_" in node):
        raise ValueError(f"{key} must be a config with a _target_, not {node!r}")
    try:
        target = instantiate({"_target_": node["_target_"], "_partial_": True}).func
    except InstantiationException as error:
        raise ValueError(f"{key}._target_={node['_target_']}: {describe(error)}") from error
    special = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
    options = {name: value for name, value in node.items() if name not in special}
    _require_known(key, target, options)
    if node.get("_recursive_", True):
        options = _option(key, options)
    return partial(target, *_option(key, node.get("_args_", [])), **options)


def _option(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_option(f"{key}.{position}", item) for position, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        return _built(key, value)
    return {name: _option(f"{key}.{name}", item) for name, item in value.items()}


def _require_known(key: str, target: Callable[..., Any], options: Mapping[str, Any]) -> None:
    for name in options:
        if not _takes(target, name):
            raise ValueError(f"{key}.{name} is not an option of {target.__name__}")


def _takes(target: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(target).bind_partial(**{name: None})
    except ValueError:  # a built-in has no signature
        return True
    except TypeError:
        return False
    return True
