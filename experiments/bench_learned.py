"""What a learned map gains and costs under each selector, and continuous actions against finite."""

import argparse
from functools import partial
from typing import Any

import neural_problems
import timing
from regret import cell

from torchbandits.environments import Function
from torchbandits.evaluation import Simulation
from torchbandits.features import LearnedMap, linear_maps, pair_maps
from torchbandits.policies.selection import ALEXP, Stacking

SELECTORS = {"stacking": Stacking, "alexp": ALEXP}
POLYNOMIALS = linear_maps() | {"pairs": pair_maps()}
BOX_HORIZON = 400


def played(
    function: str, features: dict[str, Any], name: str, arguments: argparse.Namespace, **keys: Any
) -> Simulation:
    size = {"runs": arguments.runs, "seed": arguments.seed, "horizon": arguments.horizon} | keys
    make = partial(Function, function, **size)
    simulation = neural_problems.simulation(make, features, SELECTORS[name])
    simulation.to(arguments.device).play(size["horizon"])
    return simulation


def with_and_without(function: str, arguments: argparse.Namespace) -> str:
    """Beside polynomials of degree two, which fit `linear` exactly and cannot fit `network`."""
    rows = []
    for name in SELECTORS:
        without = played(function, POLYNOMIALS, name, arguments)
        learning = played(function, POLYNOMIALS | {"learned": LearnedMap()}, name, arguments)
        ratio = learning.regret.mean() / without.regret.mean()
        weight = learning.policy.diagnostics()["learned/weight"].mean()
        regrets = cell(without.regret), cell(learning.regret)
        rows.append([f"`{function}`", f"`{name}`", *regrets, f"{ratio:.2f}×", f"{weight:.2f}"])
    header = ["Function", "Policy", "Fixed maps", "With a learned one", "Ratio", "Its final q"]
    return timing.markdown_table(header, rows)


def box(arguments: argparse.Namespace) -> str:
    """Both are measured against the function's maximum over the box."""
    offers = {"actions": 500, "redraw": False, "optimum": "box"}, {"actions": "box"}
    rows = []
    for function in "quadratic", "cosine":
        play = partial(played, function, {"pairs": pair_maps()}, "stacking", arguments)
        games = [play(horizon=BOX_HORIZON, **offer) for offer in offers]
        rows.append([f"`{function}`", *(cell(game.regret) for game in games)])
    return timing.markdown_table(["Function", "500 fixed actions", "`box`"], rows)


def main() -> None:
    options = timing.parser(__doc__)
    options.add_argument("--horizon", type=int, default=1_000)
    options.add_argument("--runs", type=int, default=4)
    options.add_argument("--seed", type=int, default=0)
    tables = {name: partial(with_and_without, name) for name in ("network", "linear")}
    timing.print_tables(options, tables | {"box": box})


if __name__ == "__main__":
    main()
