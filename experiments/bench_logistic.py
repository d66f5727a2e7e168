"""Regret and coverage of ECOLog, its baselines, and forgetting under drift."""

import argparse
from functools import partial

import timing
import torch
from regret import MakePolicy, best_cell, cell, regrets, simulation

from torchbandits.environments import Drifting, Environment, Logistic, RareClicks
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
BASELINES: dict[str, MakePolicy] = {
    "glm_ucb": GLMUCB,
    "log_ucb": LogUCB,
    "ofulog_r": OFULogR,
    "ofulog_r form=ofuglb": partial(OFULogR, form="ofuglb"),
    "gloc": GLOC,
    "ol2m": OL2M,
}
SCALES = (0.3, 0.1, 0.01, 0.001)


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
    ours = {
        "ofu_ecolog": ofu_ecolog,
        "ofu_ecolog radius=paper": partial(ofu_ecolog, radius="paper"),
    }
    rows = []
    for name, policy in (ours | BASELINES).items():
        shrunk = {f"× {scale}": partial(policy, scale=scale) for scale in SCALES}
        tuned = best_cell(shrunk, make, arguments.device) if name in BASELINES else ""
        rows.append([f"`{name}`", cell(regrets(policy, make(), arguments.device)), tuned])
    rows.append(["`ts_ecolog`", "", cell(regrets(ts_ecolog, make(), arguments.device))])
    return timing.markdown_table(["Policy on L1", "Own radius", "Without a guarantee"], rows)


def drift_table(arguments: argparse.Namespace) -> str:
    make = partial(Drifting, dim=2, arms=20, runs=50, seed=arguments.seed)
    discounts = (1.0, 0.999, 0.99)
    rows = [
        [
            f"`{policy.__name__}`",
            *(
                cell(regrets(partial(policy, discount=d), make(), arguments.device))
                for d in discounts
            ),
        ]
        for policy in (ofu_ecolog, ts_ecolog)
    ]
    return timing.markdown_table(["Under drift", *(f"`discount={d:g}`" for d in discounts)], rows)


def main() -> None:
    tables = {"main": main_table, "baselines": baseline_table, "drift": drift_table}
    options = timing.parser(__doc__)
    options.add_argument("--seed", type=int, default=0)
    timing.print_tables(options, tables)


if __name__ == "__main__":
    main()
