"""Regret and time of selectors with a learned map, beside the neural baselines at their best."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import neural_problems
import timing
import torch
from bench_default import Results
from regret import MakePolicy, cell

from torchbandits.environments import Environment
from torchbandits.features import LearnedMap, linear_maps
from torchbandits.features.maps.families import AUTO, AUTO_KERNELS
from torchbandits.policies import SingleAgent, Thompson
from torchbandits.policies.neural import EpsilonGreedy, NeuralTS, NeuralUCB, SquareCB
from torchbandits.policies.selection import ALEXP, ED2RB, Stacking

Setting = dict[str, Any]
Contender = Callable[..., tuple[dict[str, Any], MakePolicy]]  # a setting to features and a policy


def on_the_inputs(policy: MakePolicy) -> Contender:
    return lambda **setting: (linear_maps(), partial(policy, **setting))


def with_a_learned_map(policy: MakePolicy, maps: str = AUTO) -> Contender:
    return lambda **setting: ({AUTO: maps, "learned": LearnedMap()}, partial(policy, **setting))


def neural_linear(scale: float) -> tuple[dict[str, Any], MakePolicy]:
    policy = partial(SingleAgent, exploration=Thompson(scale), map="learned")
    return {"learned": LearnedMap()}, policy


def values(key: str, *options: Any) -> list[Setting]:
    return [{key: option} for option in options]


NETWORKS = [{"depth": 2}]
# Each contender, and the stages of its search: each stage changes the best setting so far.
BASELINES: dict[str, tuple[Contender, list[list[Setting]]]] = {
    "neural_ucb": (on_the_inputs(NeuralUCB), [values("scale", 0.03, 0.15, 0.75), NETWORKS]),
    "neural_ts": (on_the_inputs(NeuralTS), [values("scale", 0.01, 0.03, 0.15)]),
    "neural_linear": (neural_linear, [values("scale", 0.05, 0.15, 0.5)]),
    "squarecb": (on_the_inputs(SquareCB), [values("rate", 10, 100)]),
    "epsilon_greedy": (on_the_inputs(EpsilonGreedy), [values("epsilon", 0.003, 0.03)]),
}
CONTENDERS = {
    "stacking": (with_a_learned_map(Stacking, AUTO_KERNELS), [[{}]]),
    "stacking, fixed maps": (lambda: ({AUTO: AUTO_KERNELS}, Stacking), [[{}]]),
    "alexp": (with_a_learned_map(ALEXP), [[{}]]),
    "ed2rb": (with_a_learned_map(ED2RB), [[{"share": True, "confidence": 0.1}]]),
} | BASELINES


def label(setting: Setting) -> str:
    return ", ".join(f"{key} {value}" for key, value in setting.items())


def measure(
    name: str, setting: Setting, make: Callable[..., Environment], device: torch.device
) -> dict[str, Any]:
    """The time leaves out what a process does once: imports, and loading the CPU kernels."""
    contender = partial(CONTENDERS[name][0], **setting)
    torch.optim.AdamW([torch.zeros(1)], fused=True)
    neural_problems.simulation(make, *contender()).to(device).play(10)
    simulation = neural_problems.simulation(make, *contender()).to(device)
    start = time.process_time()
    regrets = simulation.play(simulation.environment.problem.horizon).tolist()
    return {"regrets": regrets, "seconds": time.process_time() - start, "setting": setting}


def best_of(
    name: str,
    problem: str,
    make: partial[Environment],
    results: Results,
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    """The best setting is picked on the very runs that are reported."""
    size = f"{problem}, {make.keywords['runs']} × {make.keywords['horizon']}"
    tried: list[dict[str, Any]] = []
    best: dict[str, Any] = {"setting": {}}
    for stage in CONTENDERS[name][1]:
        for setting in (best["setting"] | change for change in stage):
            key = f"{name}: {label(setting)}"
            if key not in results.row(size) or name in arguments.again:
                results.add(size, key, measure(name, setting, make, arguments.device))
            tried.append(results.row(size)[key])
        best = min(tried, key=lambda result: sum(result["regrets"]))
    return best


def table(rows: dict[str, dict[str, dict]], describe: Callable[[dict], str]) -> str:
    problems = list(next(iter(rows.values())))
    lines = [[name, *map(describe, row.values())] for name, row in rows.items()]
    return timing.markdown_table(["Policy", *problems], lines)


def main() -> None:
    options = timing.parser(__doc__)
    neural_problems.add_options(options, [*neural_problems.FUNCTIONS, *neural_problems.TABLES])
    options.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options.add_argument("--results", type=Path, help="a JSON file that keeps each measured cell")
    options.add_argument("--again", nargs="+", choices=CONTENDERS, default=[], help="though kept")
    arguments = timing.parse(options)
    results, problems = (
        Results(arguments.results, arguments.seed),
        neural_problems.problems(arguments),
    )
    rows = {
        name: {p: best_of(name, p, make, results, arguments) for p, make in problems.items()}
        for name in arguments.contenders
    }
    print(table(rows, lambda result: cell(torch.tensor(result["regrets"]))), end="\n\n")
    print(table(rows, lambda result: f"{result['seconds']:.1f} s"), end="\n\n")
    print(table(rows, lambda result: label(result["setting"])))


if __name__ == "__main__":
    main()
