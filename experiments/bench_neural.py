"""Regret and time of `stacking` with a learned map, beside the neural baselines at their best."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import real_data
import results
import timing
from regret import MakePolicy, cell, simulation

from torchbandits.environments import Environment, Function
from torchbandits.evaluation import Simulation
from torchbandits.features import LearnedMap, linear_maps
from torchbandits.features.maps.learned import split_learned
from torchbandits.policies import SingleAgent, Thompson
from torchbandits.policies.learned import WithLearnedMaps
from torchbandits.policies.neural import NeuralTS, NeuralUCB
from torchbandits.policies.selection import Stacking

FUNCTIONS, TABLES = ("quadratic", "cosine", "network"), ("shuttle",)
DEFAULT_MAPS = {"auto": "kernels"}

Setting = dict[str, Any]
Contender = Callable[..., tuple[dict[str, Any], MakePolicy]]  # a setting to features and a policy


def on_the_inputs(policy: MakePolicy) -> Contender:
    return lambda **setting: (linear_maps(), partial(policy, **setting))


def neural_linear(scale: float) -> tuple[dict[str, Any], MakePolicy]:
    policy = partial(SingleAgent, exploration=Thompson(scale), map="learned")
    return {"learned": LearnedMap()}, policy


def scales(*values: float) -> list[Setting]:
    return [{"scale": value} for value in values]


# Each contender, and the stages of its search: each stage changes the best setting so far.
CONTENDERS: dict[str, tuple[Contender, list[list[Setting]]]] = {
    "learned": (lambda: (DEFAULT_MAPS | {"learned": LearnedMap()}, Stacking), [[{}]]),
    "fixed": (lambda: (DEFAULT_MAPS, Stacking), [[{}]]),
    "neural_ucb": (on_the_inputs(NeuralUCB), [scales(0.03, 0.15, 0.75), [{"depth": 2}]]),
    "neural_ts": (on_the_inputs(NeuralTS), [scales(0.01, 0.03)]),
    "neural_linear": (neural_linear, [scales(0.05, 0.15)]),
}


def played(
    contender: Contender, make: Callable[..., Environment], arguments: argparse.Namespace
) -> dict[str, Any]:
    def build() -> Simulation:
        features, policy = contender()
        fixed, learned = split_learned(features)
        policy = partial(WithLearnedMaps, maps=learned, make=policy) if learned else policy
        size = {"runs": arguments.runs, "horizon": arguments.horizon, "seed": arguments.seed}
        return simulation(policy, make(features=fixed, **size), arguments.device)

    build().play(10)  # loads the kernels and the optimiser
    playing, start = build(), time.process_time()
    regrets = playing.play(arguments.horizon).tolist()
    return {"regrets": regrets, "seconds": time.process_time() - start}


def best_of(name: str, make: Callable[..., Environment], arguments: argparse.Namespace) -> dict:
    """The best setting is picked on the very runs that are reported."""
    (contender, stages), tried, best = CONTENDERS[name], [], {"setting": {}}
    for stage in stages:
        for setting in (best["setting"] | change for change in stage):
            result = played(partial(contender, **setting), make, arguments)
            tried.append(result | {"setting": setting})
        best = min(tried, key=lambda result: sum(result["regrets"]))
    return best


def describe(result: dict | None) -> str:
    if result is None:
        return ""
    setting = [f"{key} {value}" for key, value in result["setting"].items()]
    return ", ".join([cell(result["regrets"]), f"{result['seconds']:.1f} s", *setting])


def main() -> None:
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    results.add_options(options, CONTENDERS)
    options.add_argument("--horizon", type=int, default=1_000)
    options.add_argument("--runs", type=int, default=3)
    options.add_argument("--seed", type=int, default=0)
    arguments = timing.parse(options)
    problems = {name: partial(Function, name) for name in FUNCTIONS}
    problems |= {n: make for n, make in real_data.available(arguments.data).items() if n in TABLES}
    rows = results.measured(
        problems, lambda problem, name: best_of(name, problems[problem], arguments), arguments
    )
    lines = [[name, *(describe(row.get(name)) for row in rows.values())] for name in CONTENDERS]
    print(timing.markdown_table(["Policy", *rows], lines))


if __name__ == "__main__":
    main()
