"""One decision of `Bandit` beside the peers, and its memory over a million decisions."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil
import real_data
import timing
import torch
from bandit_peers import VOWPAL_SETTINGS, BayesianBandits, MABWiser, Peer
from torch import nn

from torchbandits import Bandit
from torchbandits.environments import Digits

DECISIONS = 100  # for each timed call
PEERS = {
    "Vowpal Wabbit": VOWPAL_SETTINGS["ε 0.02"],
    "MABWiser": partial(MABWiser, alpha=0.3, penalty=1.0),
    "bayesianbandits": BayesianBandits,
}
Rows = Iterator[tuple[np.ndarray, int]]


def our_decisions(bandit: Bandit, rows: Rows, count: int = DECISIONS) -> None:
    for x, label in itertools.islice(rows, count):
        decision = bandit.choose(x)
        bandit.learn(decision.id, float(decision.arm == label))


def peer_decisions(peer: Peer, rows: Rows) -> None:
    for x, label in itertools.islice(rows, DECISIONS):
        arm = peer.choose(x)
        peer.learn(x, arm, float(arm == label))


def one_map(arms: int, device: torch.device) -> Bandit:
    return Bandit(list(range(arms)), {"plain": nn.Identity()}, "binary", device=device)


def speed_row(
    name: str, x: torch.Tensor, labels: torch.Tensor, arguments: argparse.Namespace
) -> list[str]:
    arms, pairs = int(labels.max()) + 1, list(zip(x.numpy(), labels.tolist(), strict=True))
    works = [partial(our_decisions, one_map(arms, arguments.device), itertools.cycle(pairs))]
    for make in PEERS.values():
        works.append(partial(peer_decisions, make(arms, x.shape[1], 0), itertools.cycle(pairs)))
    measure = partial(timing.measure, repeats=arguments.repeats, warmups=3, clock=arguments.clock)
    ours, *peers = (measure(work).seconds / DECISIONS for work in works)
    return [name, *map(timing.duration, (ours, *peers)), f"{min(peers) / ours:.2f}×"]


def speed(arguments: argparse.Namespace) -> str:
    digits = Digits()
    rows = [speed_row("digits", digits.inputs, digits.labels, arguments)]
    if arguments.data is not None:
        banking = real_data.available(arguments.data)["BANKING77"]()
        embedded, labels = banking.columns[banking.slots[0]], banking.labels[banking.order[0]]
        rows.append(speed_row("BANKING77, embedded", embedded, labels, arguments))
    return timing.markdown_table(["Context", "`Bandit`", *PEERS, "Against the fastest"], rows)


def memory(arguments: argparse.Namespace) -> str:
    digits, bandit = Digits(), one_map(10, arguments.device)
    rows = itertools.cycle(zip(digits.inputs.numpy(), digits.labels.tolist(), strict=True))
    marks, sizes = (10_000, 100_000, 1_000_000), []
    for done, mark in itertools.pairwise((0, *marks)):
        our_decisions(bandit, rows, mark - done)
        sizes.append(f"{psutil.Process().memory_info().rss / timing.MEGABYTE:.0f} MB")
    return timing.markdown_table(["Decisions", *(f"{n:,}" for n in marks)], [["Resident", *sizes]])


def main() -> None:
    tables = {"speed": speed, "memory": memory}
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    options.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    arguments = timing.parse(options)
    for name in arguments.only:
        print(tables[name](arguments) + "\n", flush=True)


if __name__ == "__main__":
    main()
