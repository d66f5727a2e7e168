"""ALEXP and ECOLog on a trained network's layers, on clicks and on text."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import real_data
import timing
import torch
from regret import MakePolicy, cell, regrets, simulation
from torch import Tensor, nn

from torchbandits.environments import Environment, Function, Labelled
from torchbandits.features import Layer, RandomReLU, TextEmbedding, random_maps
from torchbandits.policies import SingleAgent
from torchbandits.policies.logistic import ecolog, ofu_ecolog, ts_ecolog
from torchbandits.policies.selection import (
    ALEXP,
    ED2RB,
    Corral,
    EqualWeights,
    Evidence,
    Stacking,
)

RUNS, ROUNDS, TRAINING_ROWS = 8, 600, 600
CHECKPOINTS = 1, 4, 30  # epochs
BEST = "epoch30.second"

ONE_AGENT = {"`ucb`": SingleAgent, "`ofu_ecolog`": ofu_ecolog, "`ts_ecolog`": ts_ecolog}
SELECTORS: dict[str, MakePolicy] = {
    "`naive`": SingleAgent,
    "`alexp`": ALEXP,
    "`alexp` with ECOLog agents": partial(ALEXP, estimator=ecolog),
    "`evidence`": Evidence,
    "`stacking`": Stacking,
    "`ed2rb`": ED2RB,
    "`corral`": Corral,
    "`equal`": EqualWeights,
}


def network_after(epochs: int, images: Tensor, labels: Tensor, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    hidden = nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32), nn.ReLU()
    network = nn.Sequential(*hidden, nn.Linear(32, 10))
    adam = torch.optim.Adam(network.parameters(), lr=0.003)
    batches = (rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(100))
    for rows in batches:
        network.zero_grad()
        nn.CrossEntropyLoss()(network(images[rows]), labels[rows]).backward()
        adam.step()
    return network.eval()


def zoo(seed: int) -> tuple[dict[str, nn.Module], Callable[..., Labelled]]:
    """The maps, and the digits that their network has not seen, which take `features`."""
    images, labels = map(torch.tensor, real_data.digits())
    maps: dict[str, nn.Module] = {}
    for epochs in CHECKPOINTS:
        network = network_after(epochs, images[:TRAINING_ROWS], labels[:TRAINING_ROWS], seed)
        maps[f"epoch{epochs}.first"] = Layer(network, "1")
        maps[f"epoch{epochs}.second"] = Layer(network, "3")
    maps |= {"random": RandomReLU(32), "pixels": nn.Identity()}
    unseen = images[TRAINING_ROWS:], labels[TRAINING_ROWS:]
    return maps, partial(Labelled, *unseen, runs=RUNS, horizon=ROUNDS, seed=seed)


def one_agent_table(arguments: argparse.Namespace) -> str:
    seed = arguments.seed
    maps, digits = zoo(seed)
    relu = {"relu": random_maps(seed=seed)["relu_2"]}
    clicks = {"reward": "bernoulli", "runs": RUNS, "horizon": 1500, "seed": seed}
    problems: dict[str, Callable[[], Environment]] = {
        "the digits, on the best layer": partial(digits, features={"best": maps[BEST]}),
        "clicks of a network, on random features": partial(
            Function, "network", features=relu, **clicks
        ),
    }
    if arguments.data is not None:
        problems["six intents of BANKING77, on MiniLM"] = intents(arguments.data, seed)
    rows = [
        [name, *(cell(regrets(policy, make(), arguments.device)) for policy in ONE_AGENT.values())]
        for name, make in problems.items()
    ]
    return timing.markdown_table(["Regret", *ONE_AGENT], rows)


def intents(folder: Path, seed: int) -> Callable[[], Labelled]:
    table = pd.read_csv(folder / "banking77/train.csv")
    table = table[table.category.isin(table.category.unique()[:6])].sample(ROUNDS, random_state=0)
    with torch.no_grad():
        vectors = TextEmbedding()(table.text.tolist())
    labels = torch.tensor(table.category.factorize()[0])
    options = {"features": {"text": nn.Identity()}, "preparation": {"standardise_inputs": False}}
    return partial(Labelled, vectors, labels, runs=RUNS, seed=seed, **options)


def selector_table(arguments: argparse.Namespace) -> str:
    maps, digits = zoo(arguments.seed)
    alone = [regrets(SingleAgent, digits(features={n: maps[n]}), arguments.device) for n in maps]
    means = torch.stack(alone).mean(-1)
    good = (means <= 1.1 * means.min()).nonzero()[:, 0]
    rows = [["`ucb` on the best map in hindsight", cell(alone[means.argmin()]), ""]]
    for name, policy in SELECTORS.items():
        playing = simulation(policy, digits(features=maps), arguments.device)
        mistakes, q = playing.play(ROUNDS).cpu(), playing.policy.weights()
        share = "" if q is None else f"{q.cpu()[:, good].sum(-1).mean():.2f}"
        rows.append([name, cell(mistakes), share])
    header = ["Policy", "Mistakes", f"Final q on the {len(good)} maps within 10% of the best"]
    return timing.markdown_table(header, rows)


def main() -> None:
    options = timing.parser(__doc__)
    options.add_argument("--seed", type=int, default=0)
    real_data.add_data_option(options)
    timing.print_tables(options, {"agents": one_agent_table, "selectors": selector_table})


if __name__ == "__main__":
    main()
