"""The regret of the default `Bandit` on contexts as services hold them, and as encoded by hand.

Two arms pay with chances 0.7 and 0.3, and one fact about the context says which is which. A column
of noise comes with every context. Usage: bench_contexts.py [--seeds 0 1 ...] [KIND ...]
"""

import argparse
import datetime as dt
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from torchbandits import Bandit

GOOD, BAD = 0.7, 0.3
START = dt.datetime(2026, 3, 2, 9)
WORDS = ["".join(letters) for letters in product("bdgkm", "aeiou", "ln")]

Round = tuple[Any, Any, bool]  # the context as given, as encoded by hand, and the better arm
Kind = Callable[[int, np.random.Generator], Round]


def nested(t: int, random: np.random.Generator) -> Round:
    plan, age = str(random.choice(["free", "paid", "trial"])), int(random.integers(18, 80))
    return {"user": {"plan": plan, "age": age}}, {"plan": plan, "age": age}, plan == "paid"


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


def date(t: int, random: np.random.Generator) -> Round:
    day = START.date() + dt.timedelta(days=t // 20)
    return {"on": day}, {"weekday": f"{day:%a}"}, day.weekday() in (0, 3, 4)


def ids(t: int, random: np.random.Generator) -> Round:
    user = int(random.zipf(1.5)) % 500
    flags = {f"user {each}": int(each == user) for each in range(60)}
    return {"user_id": 7919 * user % 10_007}, flags, user % 2 == 0


KINDS: dict[str, Kind] = {k.__name__: k for k in (nested, tags, text, time, date, ids)}
ROUNDS = 2_000

# Columns whose range shows late: the value at each round, and the better arm for a value.
MOVING: dict[str, tuple[Callable[[int, np.random.Generator], float], Callable[[float], bool]]] = {
    "hour": (lambda t, _: (9 + t // 150) % 24, lambda hour: hour // 6 % 2 == 0),
    "price": (lambda t, r: r.random() * (1 if t < 600 else 1000), lambda p: 300 < p < 700),
}
MOVING_ROUNDS = 5_400


def regret(contexts: list[Any], better: list[bool], seed: int, sampled: bool = False) -> float:
    """With `sampled`, the bandit is shown all the contexts in advance."""
    luck, mistakes = np.random.default_rng([seed, 1]), 0
    noisy = zip(contexts, luck.normal(size=len(contexts)).tolist(), strict=True)
    rows = [each | {"noise": z} if isinstance(each, dict) else [each, z] for each, z in noisy]
    bandit = Bandit([0, 1], seed=seed, sample=rows if sampled else None)
    for row, arm in zip(rows, better, strict=True):
        decision = bandit.choose(row)
        mistakes += decision.arm != arm
        bandit.learn(decision.id, luck.random() < (GOOD if decision.arm == arm else BAD))
    return mistakes * (GOOD - BAD)


def compared(name: str, seed: int) -> tuple[float, float]:
    """The regret as given, and by hand; or for a column that moves, with its range known."""
    random = np.random.default_rng(seed)
    if name in KINDS:
        given, by_hand, better = map(
            list, zip(*(KINDS[name](t, random) for t in range(ROUNDS)), strict=True)
        )
        return regret(given, better, seed), regret(by_hand, better, seed)
    column, _, form = name.partition("_")
    value, is_better = MOVING[column]
    values = [value(t, random) for t in range(MOVING_ROUNDS)]
    contexts = [{"x": x} for x in values] if form == "row" else values
    better = list(map(is_better, values))
    return regret(contexts, better, seed), regret(contexts, better, seed, sampled=True)


def main() -> None:
    names = [*KINDS, *(f"{column}_{form}" for column in MOVING for form in ("row", "vector"))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8))
    arguments = parser.parse_args()
    print("| Context | As given | By hand, or with the range known | Ratio |")
    print("| --- | --- | --- | --- |")
    for name in arguments.kinds:
        found = np.array([compared(name, seed) for seed in arguments.seeds])
        (given, other), errors = found.mean(0), found.std(0, ddof=1) / len(found) ** 0.5
        cells = f"{given:.0f} ± {errors[0]:.0f} | {other:.0f} ± {errors[1]:.0f}"
        print(f"| {name} | {cells} | {given / other:.2f} |", flush=True)


if __name__ == "__main__":
    main()
