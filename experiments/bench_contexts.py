"""The regret of the default `Bandit` on contexts as services hold them, and as encoded by hand.

Two arms pay with chances 0.7 and 0.3, and one fact about the context says which is which. A column
of noise comes with every context.
"""

import argparse
import datetime as dt
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import timing
from regret import cell

from torchbandits import Bandit

GOOD, BAD = 0.7, 0.3
START = dt.datetime(2026, 3, 2, 9)
WORDS = ["".join(letters) for letters in product("bdgkm", "aeiou", "ln")]

Round = tuple[Any, Any, bool]  # the context as given, as encoded by hand, and the better arm
Kind = Callable[[int, np.random.Generator], Round]


def tags(t: int, random: np.random.Generator) -> Round:
    drawn = random.choice(WORDS[:20], 3, replace=False).tolist()
    flags = {word: int(word in drawn) for word in WORDS[:20]}
    return {"tags": drawn}, flags, bool(set(drawn) & set(WORDS[:4]))


def text(t: int, random: np.random.Generator) -> Round:
    drawn = random.choice(WORDS, 6, replace=False).tolist()
    flags = {word: int(word in drawn) for word in WORDS}
    return {"query": " ".join(drawn).capitalize() + "?"}, flags, bool(set(drawn) & set(WORDS[:5]))


def time(t: int, random: np.random.Generator) -> Round:
    now = START + dt.timedelta(minutes=11 * t)
    by_hand = {"hour": now.hour, "weekday": f"{now:%a}"}
    return {"at": now.isoformat()}, by_hand, 8 <= now.hour < 20 and now.weekday() < 5


def ids(t: int, random: np.random.Generator) -> Round:
    user = int(random.zipf(1.5)) % 500
    flags = {f"user {each}": int(each == user) for each in range(60)}
    return {"user_id": 7919 * user % 10_007}, flags, user % 2 == 0


KINDS: dict[str, Kind] = {k.__name__: k for k in (tags, text, time, ids)}
ROUNDS, PRICE_ROUNDS, SEEDS = 2_000, 5_400, range(8)


def regret(contexts: list[Any], better: list[bool], seed: int, sampled: bool = False) -> float:
    """With `sampled`, the bandit is shown all the contexts in advance."""
    luck, mistakes = np.random.default_rng([seed, 1]), 0
    noisy = zip(contexts, luck.normal(size=len(contexts)).tolist(), strict=True)
    rows = [each | {"noise": z} for each, z in noisy]
    bandit = Bandit([0, 1], seed=seed, sample=rows if sampled else None)
    for row, arm in zip(rows, better, strict=True):
        decision = bandit.choose(row)
        mistakes += decision.arm != arm
        bandit.learn(decision.id, luck.random() < (GOOD if decision.arm == arm else BAD))
    return mistakes * (GOOD - BAD)


def beside_hand(kind: Kind, seed: int) -> tuple[float, float]:
    random = np.random.default_rng(seed)
    given, by_hand, better = map(list, zip(*(kind(t, random) for t in range(ROUNDS)), strict=True))
    return regret(given, better, seed), regret(by_hand, better, seed)


def beside_known_range(seed: int) -> tuple[float, float]:
    """A price that grows a thousandfold at round 600."""
    prices = np.random.default_rng(seed).random(PRICE_ROUNDS)
    prices[600:] *= 1_000
    contexts = [{"x": price} for price in prices.tolist()]
    better = ((prices > 300) & (prices < 700)).tolist()
    return regret(contexts, better, seed), regret(contexts, better, seed, sampled=True)


def main() -> None:
    cases = {name: partial(beside_hand, kind) for name, kind in KINDS.items()}
    cases["price"] = beside_known_range
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    rows = []
    for name in options.parse_args().only:
        given, helped = np.transpose([cases[name](seed) for seed in SEEDS])
        rows.append([name, cell(given), cell(helped), f"{given.mean() / helped.mean():.2f}"])
    print(timing.markdown_table(["Context", "As given", "With help", "Ratio"], rows))


if __name__ == "__main__":
    main()
