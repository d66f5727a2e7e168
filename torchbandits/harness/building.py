"""From a resolved config to the feature maps, the environment and the policy that it names."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from torchbandits.checks import require_between, require_choice, require_count, require_positive
from torchbandits.devices import pick_device
from torchbandits.environments import Catalogue, Environment, Function
from torchbandits.environments.rows import Rows
from torchbandits.evaluation import Hindsight, Simulation, build_policy
from torchbandits.features.encoders import encoders_on
from torchbandits.features.maps.families import AUTO, AUTO_KERNELS
from torchbandits.features.maps.learned import split_learned
from torchbandits.features.pipeline import Preparation
from torchbandits.harness.errors import describe, listing
from torchbandits.harness.records import OBJECT
from torchbandits.policies import Policy
from torchbandits.policies.learned import WithLearnedMaps
from torchbandits.policies.selection import Stacking
from torchbandits.randomness import seeded_generator
from torchbandits.recipe import Recipe

Config = dict[str, Any]

DTYPES = {"float32": torch.float32, "float64": torch.float64}
MAX_HORIZON = 10**12
SIMULATED_RUNS, RUNS_ON_DATA = 20, 3
DEFAULT_FEATURES = {"auto": "auto"}
SET_BY_THE_JOB = {"problem", "features", "runs", "seed", "horizon", "dtype", "recipe"}
HYDRAS_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")


def _require_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")


CHECKS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(
        ["horizon", "batch", "chart_spacing"], partial(require_count, most=MAX_HORIZON)
    ),
    **dict.fromkeys(["compile", "hindsight", "kernels"], _require_switch),
    "delay": partial(require_count, least=0, most=MAX_HORIZON),
    "runs": partial(require_count, most=10**7),
    "seed": partial(require_count, least=0, most=2**63 - 1),
    "threads": partial(require_count, most=1_024),
    "chart_points": partial(require_count, most=100_000),
    "checkpoint_seconds": partial(require_between, low=0),
    "tile_megabytes": require_positive,
    "dtype": partial(require_choice, choices=DTYPES),
    "device": lambda _, device: pick_device(device),
    "preparation": lambda _, steps: Preparation.of(steps),
}
MAY_BE_NULL = ("horizon", "runs", "threads", "hindsight", "kernels", "tile_megabytes")
MAY_BE_LEFT_OUT = {"delay": 0, "batch": 1, "chart_spacing": 1, "kernels": None, "preparation": None}


def checked(config: Config) -> Config:
    """With every top-level key, and each of them good."""
    config = config | {k: value for k, value in MAY_BE_LEFT_OUT.items() if config.get(k) is None}
    for key, check in CHECKS.items():
        if key not in config:
            raise ValueError(f"the config has no key {key}; start its defaults with config")
        if config[key] is not None or key not in MAY_BE_NULL:
            check(key, config[key])
    return config


def build_environment(config: Config, recipe: Recipe) -> tuple[Environment, partial[Policy]]:
    """The environment on the fixed maps, and what makes the policy, which trains the others."""
    _seed_modules(config["seed"], "parts")
    make, make_policy = (_factory(group, config.get(group)) for group in ("env", "policy"))
    parameters = inspect.signature(make).parameters
    on_data = "features" in parameters
    if config.get("features") not in (None, DEFAULT_FEATURES) and not on_data:
        raise ValueError("this environment brings its own feature maps; leave `features` out")
    options = {key: config[key] for key in ("seed", "horizon")} | {"dtype": DTYPES[config["dtype"]]}
    options["runs"] = config["runs"] or (RUNS_ON_DATA if on_data else SIMULATED_RUNS)
    # A user's environment need not take the next two.
    on_rows = isinstance(make.func, type) and issubclass(make.func, Rows)
    if "recipe" in parameters or (on_rows and _takes(make, "recipe")):
        options["recipe"] = recipe
    if any(step is not None for step in (config["preparation"] or {}).values()):
        if not (on_data and _takes(make, "preparation")):
            raise ValueError("this environment prepares its own features; leave `preparation` out")
        options["preparation"] = config["preparation"]
    with encoders_on(config["device"]):
        maps = build_features(config.get("features") if on_data else None, config["seed"])
        if make_policy.func is Stacking:
            given = maps or DEFAULT_FEATURES
            maps = {name: AUTO_KERNELS if each == AUTO else each for name, each in given.items()}
        fixed, learned = split_learned(maps)
        environment = _called("env", make, **options | ({"features": fixed} if on_data else {}))
    if not isinstance(environment, Environment):
        raise ValueError(f"env._target_ gives a {type(environment).__name__}, not an Environment")
    environment.problem = replace(environment.problem, recipe=recipe)
    if learned:
        make_policy = partial(WithLearnedMaps, maps=learned, make=make_policy)
    return environment, make_policy


def simulation_on(config: Config, environment: Environment, make: partial[Policy]) -> Simulation:
    if not isinstance(policy := build_policy(make, environment), Policy):
        raise ValueError(f"policy._target_ gives a {type(policy).__name__}, not a Policy")
    return Simulation(policy, environment, config["delay"], config["batch"])


def build_hindsight(config: Config, environment: Environment) -> Hindsight | None:
    """What plays each map alone. By default only simulations with no true map do: it is slow."""
    if (wanted := config["hindsight"]) is None:
        users_maps = environment.problem.per_arm or isinstance(environment, Function | Catalogue)
        wanted = environment.true_model() is None and not users_maps
    if not wanted:
        return None
    options = _factory("policy", config["policy"]).keywords
    agent = options.get("estimator"), options.get("exploration")
    hindsight = Hindsight(environment, *agent, config["delay"], config["batch"])
    return hindsight if hindsight.names else None  # learned maps alone leave none


def build_features(features: object, seed: int) -> dict[str, Any] | None:
    """The `features` group as modules by name, or None for the data's default maps."""
    _seed_modules(seed, "modules")
    if features is None:
        return None
    if not isinstance(features, Mapping) or "_target_" in features:
        raise ValueError("features must name each map, as in +features.mine._target_=my.Module")
    maps = {str(name): _without_unset_sizes(node) for name, node in features.items()}
    return _built("features", {name: node for name, node in maps.items() if node is not None})


def _seed_modules(seed: int, stream: str) -> None:
    """Users' modules draw their first weights from torch's global generator."""
    torch.manual_seed(seeded_generator(seed, stream).initial_seed())


def _without_unset_sizes(node: Any) -> Any:
    """The default network's options are null until they are set, so that another can replace it."""
    if not (isinstance(node, Mapping) and isinstance(node.get("network"), Mapping)):
        return node
    options = node["network"].items()
    network = {k: v for k, v in options if v is not None or k not in ("width", "depth")}
    return {**node, "network": network}


def _built(key: str, node: Any) -> Any:
    """As Hydra's `instantiate`, which would read `${x}` in users' text as a key."""
    if isinstance(node, list):
        return [_built(f"{key}.{position}", item) for position, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    if "_target_" not in node and OBJECT not in node:
        return {name: _built(f"{key}.{name}", item) for name, item in node.items()}
    make = _factory(key, node)
    return make if node.get("_partial_") else _called(key, make)


def _called(key: str, make: Callable[..., Any], /, **options: Any) -> Any:
    """A target that takes `**options` can refuse one only now."""
    try:
        return make(**options)
    except TypeError as error:
        raise ValueError(f"{key}: {error}") from error


def _factory(key: str, node: object) -> partial[Any]:
    """The `_target_` of `node` with its options bound."""
    if callable(node):  # it was passed to `run`
        return partial(node)
    if isinstance(node, Mapping) and OBJECT in node:
        raise ValueError(
            f"{key} was a Python object, so go on with torchbandits.run and pass it again"
        )
    if not (isinstance(node, Mapping) and "_target_" in node):
        raise ValueError(f"{key} must be a config with a _target_, not {node!r}")
    try:
        target = instantiate({"_target_": node["_target_"], "_partial_": True}).func
    except InstantiationException as error:
        raise ValueError(f"{key}._target_={node['_target_']}: {describe(error)}") from error
    options = {name: value for name, value in node.items() if name not in HYDRAS_KEYS}
    for name in options:
        if not _takes(target, name):
            known = listing(name, inspect.signature(target).parameters.keys() - SET_BY_THE_JOB)
            raise ValueError(f"{key}.{name} is not an option of {target.__name__}; {known}")
    if node.get("_recursive_", True):
        options = _built(key, options)
    return partial(target, *_built(key, node.get("_args_", [])), **options)


def _takes(target: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(target).bind_partial(**{name: None})
    except ValueError:  # a built-in has no signature
        return True
    except TypeError:
        return False
    return True
