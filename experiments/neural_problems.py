"""The problems of the neural benchmarks: three nonlinear functions and three tables."""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import real_data
from regret import MakePolicy

from torchbandits.environments import Environment, Function, Table
from torchbandits.evaluation import Simulation, build_policy
from torchbandits.features.maps.learned import split_learned
from torchbandits.policies.learned import WithLearnedMaps

FUNCTIONS = ("quadratic", "cosine", "network")
TABLES = {name: real_data.FILES[name] for name in ("letter", "shuttle")}
TABLES["magic"] = ("tables/magic.csv.gz", {"label": "label"})
HORIZON = 2_000


def add_options(options: argparse.ArgumentParser, names: list[str], horizon: int = HORIZON) -> None:
    files = ", ".join(file for file, _ in TABLES.values())
    options.add_argument("--data", type=Path, help=f"a folder with {files}; else no tables")
    options.add_argument("--problems", nargs="+", choices=[*FUNCTIONS, *TABLES], default=names)
    options.add_argument("--horizon", type=int, default=horizon)
    options.add_argument("--runs", type=int, default=3)
    options.add_argument("--seed", type=int, default=0)


def problems(arguments: argparse.Namespace) -> dict[str, partial[Environment]]:
    """For each problem, a function from `features` to its environment."""
    size = {"runs": arguments.runs, "horizon": arguments.horizon, "seed": arguments.seed}
    known = {name: partial(Function, name, **size) for name in FUNCTIONS}
    for name, (file, keys) in TABLES.items() if arguments.data else ():
        known[name] = partial(Table, arguments.data / file, **keys, **size)
    return {name: known[name] for name in arguments.problems if name in known}


def simulation(
    make: Callable[..., Environment], features: Mapping[str, Any], policy: MakePolicy
) -> Simulation:
    """`features` may hold learned maps, which the policy then trains."""
    fixed, learned = split_learned(features)
    policy = partial(WithLearnedMaps, maps=learned, make=policy) if learned else policy
    environment = make(features=fixed)
    return Simulation(build_policy(policy, environment), environment)
