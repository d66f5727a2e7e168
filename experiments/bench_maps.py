"""What selecting among maps is worth on real data: noise, encoders, descriptions."""

import argparse
from functools import partial

import real_data
import timing
from regret import cell, regrets, simulation

from torchbandits.environments import Digits
from torchbandits.evaluation import Hindsight
from torchbandits.features import noise_maps, random_maps, text_maps
from torchbandits.policies import SingleAgent
from torchbandits.policies.selection import ALEXP, EqualWeights, Evidence

ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
EXCLUSIVE = ("digits", "mushroom", "shuttle")  # it updates every arm, which is slow with many
ENCODER_HORIZON = 2_000


def with_noise(arguments: argparse.Namespace, **options: int) -> str:
    policies = {"alexp": ALEXP, "evidence": Evidence, "equal": EqualWeights, "naive": SingleAgent}
    families = {
        "digits": lambda: {"random": random_maps()},
        "with 10 maps of noise": lambda: {"random": random_maps(), "noise": noise_maps()},
    }
    rows = []
    for name, features in families.items():
        make = partial(Digits, **options)
        played = (
            regrets(p, make(features=features()), arguments.device) for p in policies.values()
        )
        rows.append([name, *map(cell, played)])
    return timing.markdown_table(["Data", *(f"`{name}`" for name in policies)], rows)


def encoders(arguments: argparse.Namespace, **options: int) -> str:
    """Two encoders, their twins with described arms, and two maps of noise."""
    features = {"text": text_maps(ENCODERS), "noise": noise_maps(2)}
    environment = real_data.available(arguments.data)["BANKING77"](
        features=features, describe_arms=True, horizon=ENCODER_HORIZON, **options
    )
    hindsight, names = Hindsight(environment), environment.problem.layout.names
    playing = simulation(Evidence, environment, arguments.device)
    rows = [["`evidence`", cell(playing.play(ENCODER_HORIZON).cpu()), ""]]
    alone, weights = hindsight.regrets(ENCODER_HORIZON, arguments.device), playing.policy.weights()
    for model, name in enumerate(names):
        rows.append([f"`{name}`", cell(alone[:, model].cpu()), f"{weights[:, model].mean():.2f}"])
    return timing.markdown_table(["Map", "Mistakes", "Final weight"], rows)


def knowledge(arguments: argparse.Namespace, **options: int) -> str:
    """What the user can tell the policy: that one arm is right, and what the arms mean."""
    sets = real_data.available(arguments.data)
    rows = [
        [
            name,
            "`exclusive`",
            cell(regrets(Evidence, make(exclusive=True, **options), arguments.device)),
        ]
        for name, make in sets.items()
        if name in EXCLUSIVE
    ]
    described = sets["BANKING77"](describe_arms=True, **options)
    nearest = described.facts()["nearest_description_mistakes"]
    rows.append(
        ["BANKING77", "`describe_arms`", cell(regrets(Evidence, described, arguments.device))]
    )
    rows.append(["BANKING77", "nearest description, no learning", f"{nearest:,.0f}"])
    return timing.markdown_table(["Data", "Told", "Mistakes"], rows)


def main() -> None:
    tables = {table.__name__: table for table in (with_noise, encoders, knowledge)}
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--runs", type=int, default=3)
    options.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    arguments = timing.parse(options)
    for name in arguments.only:
        if arguments.data is None and name != "with_noise":
            print(f"{name}: skipped, since it needs --data\n")
        else:
            print(
                tables[name](arguments, runs=arguments.runs, seed=arguments.seed), "\n", flush=True
            )


if __name__ == "__main__":
    main()
