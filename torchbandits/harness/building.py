"""From a resolved config to the feature maps, the environment and the policy that it names."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import partial
from typing import Any, Self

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
from torchbandits.features.maps.learned import LearnedMap, split_learned
from torchbandits.features.pipeline import Preparation
from torchbandits.harness.errors import describe, listing
from torchbandits.harness.records import OBJECT
from torchbandits.policies import Policy
from torchbandits.policies.learned import WithLearnedMaps
from torchbandits.policies.selection import Stacking
from torchbandits.randomness import seeded_generator
from torchbandits.recipe import Recipe

DTYPES = {"float32": torch.float32, "float64": torch.float64}
MAX_HORIZON = 10**12
MAX_RUNS = 10**7

SIMULATED_RUNS = 20
RUNS_ON_DATA = 3
DEFAULT_FEATURES = {"auto": "auto"}
SET_BY_THE_JOB = {"problem", "features", "runs", "seed", "horizon", "dtype", "recipe"}


@dataclass(frozen=True)
class Settings:
    """The top-level keys of a job's config, checked."""

    horizon: int | None
    runs: int | None
    seed: int
    device: str
    dtype: str
    compile: bool
    hindsight: bool | None
    tile_megabytes: float | None
    threads: int | None
    chart_points: int
    checkpoint_seconds: float
    chart_spacing: int = 1
    kernels: bool | None = None
    delay: int = 0
    batch: int = 1
    preparation: dict[str, bool | None] | None = None

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        required = [field.name for field in fields(cls) if field.default is MISSING]
        if missing := [name for name in required if name not in config]:
            raise ValueError(f"the config has no key {missing[0]}; start its defaults with config")
        given = [field.name for field in fields(cls) if config.get(field.name) is not None]
        return cls(**{name: config[name] for name in (*required, *given)})

    def __post_init__(self) -> None:
        for name, most in (("horizon", MAX_HORIZON), ("runs", MAX_RUNS), ("threads", 1024)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), most=most)
        for name in ("compile", "hindsight", "kernels"):
            may_be_null = name != "compile" and getattr(self, name) is None
            if not (may_be_null or isinstance(getattr(self, name), bool)):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if self.tile_megabytes is not None:
            require_positive("tile_megabytes", self.tile_megabytes)
        require_count("seed", self.seed, least=0, most=2**63 - 1)
        require_count("delay", self.delay, least=0, most=MAX_HORIZON)
        require_count("batch", self.batch, most=MAX_HORIZON)
        require_choice("dtype", self.dtype, DTYPES)
        require_count("chart_points", self.chart_points, most=100_000)
        require_count("chart_spacing", self.chart_spacing, most=MAX_HORIZON)
        require_between("checkpoint_seconds", self.checkpoint_seconds, 0)
        Preparation.of(self.preparation)
        pick_device(self.device)


def build_simulation(config: dict[str, Any]) -> Simulation:
    """On the CPU, before the first round, with today's defaults."""
    return simulation_on(config, *build_environment(config, Recipe()))


def simulation_on(
    config: dict[str, Any], environment: Environment, learned: Mapping[str, LearnedMap]
) -> Simulation:
    settings, make_policy = Settings.of(config), _factory("policy", config.get("policy"))
    if learned:
        make_policy = partial(WithLearnedMaps, maps=learned, train=_train, make=make_policy)
    policy = build_policy(make_policy, environment)
    if not isinstance(policy, Policy):
        raise ValueError(f"policy._target_ gives a {type(policy).__name__}, not a Policy")
    return Simulation(policy, environment, settings.delay, settings.batch)


def build_hindsight(config: dict[str, Any], environment: Environment) -> Hindsight | None:
    """What plays each map alone. By default only simulations with no true map do: it is slow."""
    settings = Settings.of(config)
    wanted = settings.hindsight
    if wanted is None:
        own_maps = not (
            environment.problem.per_arm or isinstance(environment, Function | Catalogue)
        )
        wanted = environment.true_model() is None and own_maps
    options = _factory("policy", config["policy"]).keywords
    agent = options.get("estimator"), options.get("exploration")
    hindsight = Hindsight(environment, *agent, settings.delay, settings.batch) if wanted else None
    return hindsight if hindsight and hindsight.names else None  # learned maps alone leave none


def build_environment(
    config: dict[str, Any], recipe: Recipe
) -> tuple[Environment, dict[str, LearnedMap]]:
    """The environment on the fixed maps, and the maps that the policy is to train."""
    settings, make = Settings.of(config), _factory("env", config.get("env"))
    on_data = "features" in inspect.signature(make).parameters
    if config.get("features") not in (None, DEFAULT_FEATURES) and not on_data:
        raise ValueError("this environment brings its own feature maps; leave `features` out")
    seed_modules(settings.seed)
    with encoders_on(settings.device):
        maps = build_features(config.get("features")) if on_data else None
    if on_data and _factory("policy", config.get("policy")).func is Stacking:
        maps = {n: AUTO_KERNELS if m == AUTO else m for n, m in (maps or DEFAULT_FEATURES).items()}
    fixed, learned = split_learned(maps)
    extra = {"features": fixed} if on_data else {}
    extra |= _pipeline_options(settings, make, on_data, recipe)
    with encoders_on(settings.device):
        environment = make(
            runs=settings.runs or (RUNS_ON_DATA if on_data else SIMULATED_RUNS),
            seed=settings.seed,
            horizon=settings.horizon,
            dtype=DTYPES[settings.dtype],
            **extra,
        )
    if not isinstance(environment, Environment):
        raise ValueError(f"env._target_ gives a {type(environment).__name__}, not an Environment")
    environment.problem = replace(environment.problem, recipe=recipe)
    return environment, learned


def _pipeline_options(
    settings: Settings, make: partial[Any], on_data: bool, recipe: Recipe
) -> dict[str, Any]:
    """A user's environment need not take these."""
    is_rows = isinstance(make.func, type) and issubclass(make.func, Rows)
    takes_recipe = "recipe" in inspect.signature(make).parameters or (
        is_rows and _takes(make, "recipe")
    )
    options: dict[str, Any] = {"recipe": recipe} if takes_recipe else {}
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
    from torchbandits.harness.trainer import train  # Lightning takes seconds to load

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
    if callable(node):  # it was passed to `run`
        return partial(node)
    _refuse_lost_object(key, node)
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
    _refuse_lost_object(key, value)
    if "_target_" in value:
        return _built(key, value)
    return {name: _option(f"{key}.{name}", item) for name, item in value.items()}


def _refuse_lost_object(key: str, node: object) -> None:
    if isinstance(node, Mapping) and OBJECT in node:
        raise ValueError(
            f"{key} was a Python object, so go on with torchbandits.run and pass it again"
        )


def _require_known(key: str, target: Callable[..., Any], options: Mapping[str, Any]) -> None:
    for name in options:
        if not _takes(target, name):
            known = listing(name, inspect.signature(target).parameters.keys() - SET_BY_THE_JOB)
            raise ValueError(f"{key}.{name} is not an option of {target.__name__}; {known}")


def _takes(target: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(target).bind_partial(**{name: None})
    except ValueError:  # a built-in has no signature
        return True
    except TypeError:
        return False
    return True
