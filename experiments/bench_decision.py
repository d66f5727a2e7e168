"""One decision of `Bandit` beside the peers, and its memory over a million decisions."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import psutil
import real_data
import timing
import torch
from bandit_peers import VOWPAL_SETTINGS, BayesianBandits, LinUCB, MABWiser, Peer
from torch import nn

from torchbandits import Bandit
from torchbandits.environments import Digits

DECISIONS = 100  # for each timed call
BATCH = 1000
PEERS = {
    "Vowpal Wabbit, ε-greedy": VOWPAL_SETTINGS["ε 0.02"],
    "Vowpal Wabbit, SquareCB": VOWPAL_SETTINGS["squarecb 1000"],
    "NumPy LinUCB": partial(LinUCB, alpha=0.3, penalty=1.0),
    "MABWiser": partial(MABWiser, alpha=0.3, penalty=1.0),
    "bayesianbandits": BayesianBandits,
}
Rows = Iterator[tuple[np.ndarray, int]]


def our_decisions(bandit: Bandit, rows: Rows) -> None:
    for x, label in itertools.islice(rows, DECISIONS):
        decision = bandit.choose(x)
        bandit.learn(decision.id, float(decision.arm == label))


def peer_decisions(peer: Peer, rows: Rows) -> None:
    for x, label in itertools.islice(rows, DECISIONS):
        arm = peer.choose(x)
        peer.learn(x, arm, float(arm == label))


def one_map(arms: int, device: torch.device, policy: str = "evidence") -> Bandit:
    return Bandit(
        list(range(arms)), {"plain": nn.Identity()}, "binary", policy=policy, device=device
    )


def speed_column(x: torch.Tensor, labels: torch.Tensor, arguments: argparse.Namespace) -> list[str]:
    arms, pairs = int(labels.max()) + 1, list(zip(x.numpy(), labels.tolist(), strict=True))

    def seconds(work: Callable[[], None], warmups: int) -> float:
        timed = timing.measure(work, arguments.repeats, warmups=warmups, clock=arguments.clock)
        return timed.seconds / DECISIONS

    # A decision gets dearer until the busiest arm has as many rewards as there are features.
    work = partial(our_decisions, one_map(arms, arguments.device), itertools.cycle(pairs))
    early, late = seconds(work, warmups=3), seconds(work, warmups=47 - arguments.repeats)
    cells = [timing.duration(early), timing.duration(late)]
    for make in PEERS.values():
        peer = make(arms, x.shape[1], 0)
        taken = seconds(partial(peer_decisions, peer, itertools.cycle(pairs)), warmups=1)
        cells.append(f"{timing.duration(taken)} ({taken / early:.2f}×)")
    return cells


def speed(arguments: argparse.Namespace) -> str:
    digits = Digits()
    columns = {"digits": speed_column(digits.inputs, digits.labels, arguments)}
    if arguments.data is not None:
        banking = real_data.available(arguments.data)["BANKING77"]()
        embedded, labels = banking.columns[banking.slots[0]], banking.labels[banking.order[0]]
        columns["BANKING77, embedded"] = speed_column(embedded, labels, arguments)
    names = ["`Bandit`, from decision 300", "`Bandit`, from decision 5,000", *PEERS]
    return timing.markdown_table(["", *columns], zip(names, *columns.values(), strict=True))


def memory(arguments: argparse.Namespace) -> str:
    """`uniform` has all of a decision's bookkeeping, and little else, so it gets far sooner."""
    digits = Digits()
    contexts, labels = digits.inputs[:BATCH].numpy(), digits.labels[:BATCH].tolist()
    rows = []
    for policy, most in ("evidence", 100_000), ("uniform", 1_000_000):
        bandit, sizes = one_map(10, arguments.device, policy), []
        for done in range(BATCH, most + 1, BATCH):
            decisions = bandit.choose_batch(contexts)
            rewards = [each.arm == label for each, label in zip(decisions, labels, strict=True)]
            bandit.learn_batch([each.id for each in decisions], rewards)
            if done in (most // 10, most):
                resident = psutil.Process().memory_info().rss / timing.MEGABYTE
                sizes.append(f"{resident:.0f} MB after {done:,}")
        rows.append([f"`{policy}`", *sizes])
    return timing.markdown_table(["Policy", "Resident memory", "Ten times later"], rows)


def main() -> None:
    tables = {"speed": speed, "memory": memory}
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    timing.print_tables(options, tables)


if __name__ == "__main__":
    main()
