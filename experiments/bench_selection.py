"""Regret of the selectors and their baselines among Legendre maps."""

import argparse
from functools import partial

import timing
from regret import MakePolicy, best_cell, cell, regrets

from torchbandits.environments import Legendre
from torchbandits.policies import UCB, Oracle, SingleAgent
from torchbandits.policies.selection import (
    ALEXP,
    Corral,
    Decay,
    Evidence,
    ExploreThenCommit,
    ExploreThenSelect,
    TheoremPenalty,
)

PROBLEMS = {
    "S1": {"degree": 10, "terms": 2, "runs": 200},
    "S2": {"degree": 10, "terms": 3, "runs": 200},
    "S3": {"degree": 10, "terms": 8, "runs": 200},
    "S4": {"degree": 40, "terms": 3, "runs": 30},
}
CLICKS = {"degree": 10, "terms": 2, "runs": 50, "reward": "bernoulli", "horizon": 1000, "grid": 100}
SIGNALS = {"‖θ*‖ = 1": CLICKS, "‖θ*‖ = 8": CLICKS | {"scale": 8.0}}

AS_PRINTED = partial(
    ALEXP,
    uniform_rate=Decay(0.01, 0.25),
    learning_rate=Decay(10, 0.5),
    penalty=TheoremPenalty(0.036),
    refit_growth=1,
    optimism=0,
    rule="draw",
    credit="next",
)
DEFAULTS: dict[str, MakePolicy] = {
    "oracle": Oracle,
    "evidence": Evidence,
    "evidence rule=mixture": partial(Evidence, rule="mixture"),
    "evidence rule=information": partial(Evidence, rule="information"),
    "alexp": ALEXP,
    "alexp_paper": AS_PRINTED,
}
BASELINES: dict[str, dict[str, MakePolicy]] = {
    "naive": {f"β {b}": partial(SingleAgent, exploration=UCB(b)) for b in (1, 2, 3, 4, 6)},
    "etc": {f"{n} rounds": partial(ExploreThenCommit, explore=n) for n in (5, 8, 12, 20)},
    "ets": {f"{n} rounds": partial(ExploreThenSelect, explore=n) for n in (5, 8, 12, 20)},
    "corral": {f"rate {rate}": partial(Corral, rate=rate) for rate in (0.1, 10)},
}


def table(problems: dict[str, dict], policies: list[str], arguments: argparse.Namespace) -> str:
    def figure(policy: str, options: dict) -> str:
        environment = partial(Legendre, seed=arguments.seed, **options)
        if policy == "corral" and options is PROBLEMS["S4"]:
            return ""  # it would take longer than the rest of the table
        if policy in BASELINES:
            return best_cell(BASELINES[policy], environment, arguments.device)
        values = regrets(DEFAULTS[policy], environment(), arguments.device)
        median = f", median {values.median():,.1f}" if policy == "alexp_paper" else ""
        return cell(values) + median

    rows = [[f"`{name}`", *(figure(name, each) for each in problems.values())] for name in policies]
    return timing.markdown_table(["Policy", *problems], rows)


def main() -> None:
    tables = {
        "main": (PROBLEMS, [*DEFAULTS, *BASELINES]),
        "clicks": (SIGNALS, ["oracle", "evidence", "alexp", "naive"]),
    }
    options = timing.parser(__doc__)
    options.add_argument("--seed", type=int, default=0)
    timing.print_tables(options, {name: partial(table, *each) for name, each in tables.items()})


if __name__ == "__main__":
    main()
