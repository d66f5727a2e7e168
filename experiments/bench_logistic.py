"""Regret and coverage of ECOLog, and the regret and time of its baselines."""

import argparse
from functools import partial

import timing
import torch
from regret import MakePolicy, best_cell, cell, regrets, simulation

from torchbandits.environments import Environment, Logistic, RareClicks
from torchbandits.evaluation.coverage import coverage_probe
from torchbandits.policies.logistic import (
    GLMUCB,
    GLOC,
    OL2M,
    LogUCB,
    OFULogR,
    ofu_ecolog,
    ts_ecolog,
)

PROBLEMS = {
    "L1": partial(Logistic, dim=2, arms=20, norm=5),
    "L2": partial(Logistic, dim=10, arms=100, norm=5),
    "L3": partial(Logistic, dim=2, arms=20, norm=20),
    "L4": RareClicks,
}
RUNS = 200
BASELINE_RUNS, BASELINE_HORIZON = 20, 1000  # a round of theirs takes longer the later it is
# Each baseline, and the factors by which its radius may shrink. Those that grow with κ need more.
BASELINES: dict[str, tuple[MakePolicy, tuple[float, ...]]] = {
    "ofulog_r form=ofuglb": (partial(OFULogR, form="ofuglb"), (0.3, 0.1)),
    "log_ucb": (LogUCB, (0.3, 0.1)),
    "glm_ucb": (GLMUCB, (0.01, 0.001)),
    "ol2m": (OL2M, (0.01, 0.001)),
    "gloc": (GLOC, (0.01, 0.001)),
}
OURS = {"ofu_ecolog": ofu_ecolog, "ofu_ecolog radius=paper": partial(ofu_ecolog, radius="paper")}


@torch.no_grad()
def regret_and_coverage(environment: Environment, device: torch.device) -> tuple[str, str]:
    playing = simulation(ofu_ecolog, environment, device)
    probe = coverage_probe(playing)
    for _ in range(environment.problem.horizon):
        playing.round()
        probe.observe()
    return cell(playing.regret.cpu()), f"{probe.covered:.1%}"


def main_table(arguments: argparse.Namespace) -> str:
    rows = []
    for name, problem in PROBLEMS.items():
        make, device = partial(problem, runs=RUNS, seed=arguments.seed), arguments.device
        thompson = cell(regrets(ts_ecolog, make(), device))
        rows.append([name, *regret_and_coverage(make(), device), thompson])
    return timing.markdown_table(["Problem", "`ofu_ecolog`", "Covered", "`ts_ecolog`"], rows)


def baseline_table(arguments: argparse.Namespace) -> str:
    make = partial(
        PROBLEMS["L1"], runs=BASELINE_RUNS, horizon=BASELINE_HORIZON, seed=arguments.seed
    )
    rows, device = [], arguments.device
    for name, (policy, scales) in ({n: (p, ()) for n, p in OURS.items()} | BASELINES).items():
        simulation(policy, make(), device).play(3)  # loads the kernels
        work = partial(regrets, policy, make(), device)
        own = timing.measure(work, 1, warmups=0, clock=arguments.clock)
        shrunk = {f"× {scale}": partial(policy, scale=scale) for scale in scales}
        tuned = best_cell(shrunk, make, device) if shrunk else ""
        rows.append([f"`{name}`", cell(own.result), timing.duration(own.seconds), tuned])
    rows.append(["`ts_ecolog`", "", "", cell(regrets(ts_ecolog, make(), device))])
    header = ["Policy on L1", "Own radius", "Time", "Without a guarantee"]
    return timing.markdown_table(header, rows)


def main() -> None:
    tables = {"main": main_table, "baselines": baseline_table}
    options = timing.parser(__doc__)
    options.add_argument("--seed", type=int, default=0)
    timing.print_tables(options, tables)


if __name__ == "__main__":
    main()
