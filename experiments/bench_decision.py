"""One decision of `Bandit` beside the peers, and its other calls beside their limits."""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import digit_rows
import numpy as np
import real_data
import timing
import torch
from bandit_peers import VOWPAL_SETTINGS, LinUCB, Peer
from digit_rows import Rows, decide
from torch import nn

from torchbandits import Bandit
from torchbandits.estimators.trackers import COUNT, Trackers

DECISIONS, LEAD_IN = 64, 8  # timed in each turn, and untimed before them
EARLY, LATE = 300, 5_000
PREDICTED, LOG_ROWS = 10_000, 20_000
PEERS = {
    "Vowpal Wabbit, ε-greedy": ("vowpalwabbit", VOWPAL_SETTINGS["ε 0.02"]),
    "Vowpal Wabbit, SquareCB": ("vowpalwabbit", VOWPAL_SETTINGS["squarecb 1000"]),
    "NumPy LinUCB": ("numpy", partial(LinUCB, alpha=0.3, penalty=1.0)),
}


def peer_decides(peer: Peer, rows: Rows, count: int) -> None:
    for x, label in itertools.islice(rows, count):
        arm = peer.choose(x)
        peer.learn(x, arm, float(arm == label))


def one_map(arms: int, device: torch.device) -> Bandit:
    return Bandit(range(arms), {"plain": nn.Identity()}, device=device)


def in_turns(players: list[Callable[[int], None]], arguments: argparse.Namespace) -> list[float]:
    """The median seconds of each one's decision. Taking turns, they meet the same load.

    Without the lead-in, a player that follows one with the same code would find warmer caches.
    """

    def turn(play: Callable[[int], None]) -> float:
        play(LEAD_IN)
        work = partial(play, DECISIONS)
        return timing.measure(work, 1, warmups=0, clock=arguments.clock).seconds / DECISIONS

    turns = [list(map(turn, players)) for _ in range(arguments.repeats)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def state_in_use(bandit: Bandit) -> tuple[float, float, float]:
    """How many numbers of the agents' state go into the scores, into a choice, and into a reward.

    Agents of no weight score nothing, and only the leading ones give a spread.
    """
    policy, scores, spreads, taught = bandit.policy, 0.0, 0.0, 0.0
    for block, part in policy.agents.each_block():
        scoring, leading = policy.mixture.shares[0, part] > 0, policy.mixture.leads[0, part] > 0
        models, width = block.columns.shape
        if isinstance(block, Trackers):
            numbers = 3 * COUNT * (width + 1) * block.intercepts.shape[2]
            scores += numbers * scoring.view(models, COUNT).any(1).sum().item()
            taught += numbers * models
            continue
        for model, agents in enumerate(block.parts):
            sizes, has_rows = block.sizes[0, :, model], block.budget > 0
            sizes = sizes if has_rows else sizes + width + 1
            rows = sizes.sum().item() * width * has_rows
            triangles, leaders = (
                (sizes * (sizes + 1) / 2).sum().item(),
                leading[agents].sum().item(),
            )
            scores += (rows + sizes.sum().item()) * scoring[agents].any().item()
            spreads += triangles * (leaders + has_rows) * (leaders > 0)
            taught += rows + triangles * (agents.stop - agents.start + has_rows)
    return scores, scores + spreads, taught / len(bandit.arms)


def decision_limit(bandit: Bandit, arguments: argparse.Namespace) -> float:
    """The seconds to read what a choice and a reward need, once, from the processor's cache."""
    state = np.ones(int(sum(state_in_use(bandit)[1:])), np.float32)
    reads = partial(timing.measure, lambda: [state @ state for _ in range(DECISIONS)], 1)
    # The best of several, since other programs may hold the cache for a while.
    return min(reads(clock=arguments.clock).seconds for _ in range(20)) / DECISIONS


def beside_limit(seconds: float, limit: float) -> str:
    return f"{timing.duration(limit)} ({limit / seconds:.0%})"


def speed_column(x: torch.Tensor, labels: torch.Tensor, arguments: argparse.Namespace) -> list[str]:
    arms, pairs = int(labels.max()) + 1, list(zip(x.numpy(), labels.tolist(), strict=True))
    bandits = [one_map(arms, arguments.device) for _ in range(2)]
    players = [partial(decide, bandit, itertools.cycle(pairs)) for bandit in bandits]
    for play, start in zip(players, (EARLY, LATE), strict=True):
        play(start)  # a decision costs more until each arm has many rewards
    for make in installed_peers().values():
        players.append(partial(peer_decides, make(arms, x.shape[1], 0), itertools.cycle(pairs)))
    early, late, *peers = in_turns(players, arguments)
    cells = [f"{timing.duration(t)} ({t / early:.2f}×, {t / late:.2f}×)" for t in peers]
    limits = map(beside_limit, (early, late), (decision_limit(b, arguments) for b in bandits))
    return [timing.duration(early), timing.duration(late), *cells, *limits]


def installed_peers() -> dict[str, Callable[..., Peer]]:
    return {name: make for name, (package, make) in PEERS.items() if find_spec(package)}


def speed(arguments: argparse.Namespace) -> str:
    pixels, labels = map(torch.from_numpy, real_data.digits())
    columns = {"digits": speed_column(pixels, labels, arguments)}
    if arguments.data is not None:
        banking = real_data.available(arguments.data)["BANKING77"]()
        embedded, labels = banking.columns[banking.slots[0]], banking.labels[banking.order[0]]
        columns["BANKING77, embedded"] = speed_column(embedded[:, :384], labels, arguments)
    names = [*(f"`Bandit`, from decision {start:,}" for start in (EARLY, LATE)), *installed_peers()]
    names += [f"Limit, from decision {start:,}" for start in (EARLY, LATE)]
    return timing.markdown_table(["", *columns], zip(names, *columns.values(), strict=True))


def defaults(arguments: argparse.Namespace) -> str:
    """With the default maps, on digits. The limit of many rows is a product for each number."""
    measure = partial(timing.measure, repeats=3, warmups=0, clock=arguments.clock)
    bandit, rows = Bandit(range(10)), itertools.cycle(digit_rows.digits())
    decide(bandit, rows, EARLY)
    log = digit_rows.uniform_log(LOG_ROWS)
    contexts = np.array([context for context, *_ in log[:PREDICTED]])

    def warmed() -> Bandit:
        fresh = Bandit(range(10))
        fresh.warm_start(log)
        return fresh

    product = 2 / timing.matmul_gigaflops(torch.float32, clock=arguments.clock) / 1e9  # seconds
    decision = measure(lambda: decide(bandit, rows, 500)).seconds / 500
    predict, warm_start = measure(lambda: bandit.predict(contexts)), measure(warmed)
    found = {
        "a decision and its reward": (decision, decision_limit(bandit, arguments)),
        f"`predict` on {PREDICTED:,} rows": (
            predict.seconds,
            PREDICTED * state_in_use(bandit)[0] * product,
        ),
        f"`warm_start` on {LOG_ROWS:,} rows": (
            warm_start.seconds,
            LOG_ROWS * state_in_use(warm_start.result)[2] * product,
        ),
    }
    cells = [[name, timing.duration(pair[0]), beside_limit(*pair)] for name, pair in found.items()]
    return timing.markdown_table(["Work", "Time", "Limit"], cells)


def main() -> None:
    tables = {table.__name__: table for table in (speed, defaults)}
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    timing.print_tables(options, tables)


if __name__ == "__main__":
    main()
