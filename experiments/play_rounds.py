"""Whole simulations, timed. It uses only names of version 0.1.0, so that it can time that too."""

import argparse
import json
import sys
from functools import partial

import timing
import torch

from torchbandits.environments import Legendre, Logistic
from torchbandits.evaluation import Simulation
from torchbandits.policies.logistic import ofu_ecolog
from torchbandits.policies.selection import ALEXP

CASES = {
    "S1": (ALEXP, partial(Legendre, degree=10, terms=2, runs=100)),
    "S4": (ALEXP, partial(Legendre, degree=40, terms=3, runs=10)),
    "L1": (ofu_ecolog, partial(Logistic, dim=2, arms=20, norm=5, runs=1000)),
    "L2": (ofu_ecolog, partial(Logistic, dim=10, arms=100, norm=5, runs=1000)),
}
TITLES = {
    "S1": "`alexp`, S1, 100 runs",
    "S4": "`alexp`, S4, 10 runs",
    "L1": "`ofu_ecolog`, L1, 1,000 runs",
    "L2": "`ofu_ecolog`, L2, 1,000 runs",
}


def fresh(case: str) -> Simulation:
    policy, make = CASES[case]
    environment = make()
    return Simulation(policy(environment.problem), environment)


def main() -> None:
    """Plays one of `turns` parts of the horizon for each line of input, and answers in JSON.

    Two versions can so take turns, and meet the same load on the machine.
    """
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("case", choices=CASES)
    options.add_argument("turns", type=int)
    options.add_argument("--threads", type=int, default=1)
    options.add_argument("--clock", choices=timing.CLOCKS, default="wall")
    arguments = options.parse_args()
    torch.set_num_threads(arguments.threads)
    fresh(arguments.case).play(3)
    playing = fresh(arguments.case)
    work = partial(playing.play, playing.environment.problem.horizon // arguments.turns)
    print("ready", flush=True)
    for _ in range(arguments.turns):
        input()
        turn = timing.measure(work, 1, warmups=0, clock=arguments.clock)
        print(json.dumps([turn.seconds, turn.result.mean().item()]), flush=True)
    sys.stdin.read()  # exiting now would take a core from another player's last turn


if __name__ == "__main__":
    main()
