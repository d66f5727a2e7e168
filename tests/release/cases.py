"""What was done with each release to make the files in `fixtures`.

`make_fixtures.py` runs this under a release and the tests under today's code, so it keeps to the
public interface of all of them.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from torchbandits import Bandit
from torchbandits.features import LearnedMap, random_maps

FIXTURES = Path(__file__).resolve().with_name("fixtures")
ARMS = ["a", "b", "c"]
ITEMS = {"a": [0.5, 0.1], "b": [-0.3, 0.4], "c": [0.0, -0.5]}


class Powers(nn.Module):
    def __init__(self, degree):
        super().__init__()
        self.degree = degree

    def forward(self, x):
        return torch.cat([x**power for power in range(1, self.degree + 1)], dim=-1)


def unequal_maps():
    return {"plain": nn.Identity(), "cubes": Powers(3)}


def plain_map():
    return {"plain": nn.Identity()}


def flat_map():
    return {"flat": nn.Flatten()}


def narrow_random_maps():
    return {"random": random_maps(width=8, scales=[1], depths=[1]), "plain": nn.Identity()}


def uniforms(step):
    """Python promises the same numbers from `random()` in every version."""
    generator = random.Random(step)
    return [generator.random() for _ in range(5)]


def vector(step):
    return np.array(uniforms(step)[:3]) - [0.5, 0.5, 0.2]


def matrix(step):
    return np.outer([1, -2], vector(step))


def row(step):
    """Numbers in two units, one of them with gaps, and a category that gains a value late."""
    first, second, third, *_ = uniforms(step)
    plans = ["free", "paid", "trial"][: 2 + (step >= 20)]
    income = None if step % 7 == 3 else round(9e4 * second)
    return {
        "age": round(20 + 50 * first, 1),
        "income": income,
        "plan": plans[int(third * 9) % len(plans)],
    }


def nothing(step):
    return None


def reward(step, arm, kind):
    first, second, _, luck, _ = uniforms(step)
    mean = {"a": first, "b": 1 - first, "c": 3 * (second - 0.5) ** 2, "d": second}[arm]
    return float(luck < mean) if kind == "binary" else 10 + 2 * mean + luck


@dataclass(frozen=True)
class Case:
    """A bandit that is saved after `saved_at` choices, of which the last `waiting` are pending.

    Only one choice in `reward_every` is rewarded, which keeps files small.
    """

    saved_at: int
    arguments: dict = field(default_factory=dict)
    maps: Callable = unequal_maps
    context: Callable = vector
    arms: int = 3
    reward_every: int = 1
    waiting: int = 1
    slate: int = 0

    def make(self, **more):
        return Bandit(ARMS[: self.arms], self.maps(), seed=3, **self.arguments | more)

    def choose(self, bandit, step):
        context = self.context(step)
        return bandit.choose_slate(context, self.slate) if self.slate else [bandit.choose(context)]

    def pay(self, bandit, step, id, arm):
        bandit.learn(id, reward(step, arm, self.arguments.get("reward", "binary")))

    def play(self, bandit, step):
        for decision in self.choose(bandit, step):
            self.pay(bandit, step, decision.id, decision.arm)

    def begin(self, bandit):
        """Returns the step, id and arm of each of the last decisions, which still wait."""
        for step in range(self.saved_at - self.waiting):
            (self.choose if step % self.reward_every else self.play)(bandit, step)
        last = range(self.saved_at - self.waiting, self.saved_at)
        return [(step, each.id, each.arm) for step in last for each in self.choose(bandit, step)]

    def shown(self, bandit):
        """What a bandit holds, and its scores of some new contexts."""
        held = {"arms": bandit.arms, "waiting": bandit.pending, "weights": bandit.weights()}
        return held | {"scores": [bandit.choose(self.context(5000 + n)).scores for n in range(12)]}


def learned_map():
    return {"plain": nn.Identity(), "mine": LearnedMap(first_refresh=16)}


DEFAULT_MAPS = {"maps": lambda: None, "context": row, "arms": 2}
REAL = {"reward": "real"}

FIRST_BANDITS = {
    "default_maps_early": Case(10, **DEFAULT_MAPS),
    "default_maps_middle": Case(245, reward_every=24, **DEFAULT_MAPS),
    "default_maps_late": Case(270, reward_every=27, **DEFAULT_MAPS),
    "rows": Case(245, {"floor": 0.1}, narrow_random_maps, row),
    "no_context": Case(25, maps=lambda: None, context=nothing),
    "real_early": Case(20, REAL),
    "real_late": Case(270, REAL),
    "known_noise": Case(25, REAL | {"noise": 0.3}),
    "exclusive": Case(25, {"exclusive": True}),
    "changes": Case(60),
    "alexp_early": Case(24, {"policy": "alexp"}),
    "alexp_middle": Case(250, REAL | {"policy": "alexp"}, context=row),
    "alexp_changes": Case(50, {"policy": "alexp"}),
    "corral_early": Case(24, {"policy": "corral", "horizon": 400}),
    "corral_late": Case(270, {"policy": "corral", "horizon": 400}),
    "thompson": Case(24, {"policy": "thompson", "options": {"map": "cubes"}}),
    "ucb_on_joined_maps": Case(40, {"policy": "ucb", "dtype": torch.float64}),
    "ofu_ecolog": Case(40, {"policy": "ofu_ecolog", "norm_bound": 3}, plain_map),
    "arm_features_early": Case(20, {"arm_features": ITEMS}),
    "arm_features_middle": Case(250, {"arm_features": ITEMS}),
}

FIRST_LOGS = {
    "log": Case(320, {"floor": 0.7}, context=row),
    "log_of_matrices": Case(6, {"policy": "uniform"}, flat_map, matrix),
}

TABLE = ["env=table", "env.path=rows.csv", "env.label=side", "features=mine"]
SAVED_HORIZON, HORIZON = 14, 30
FIRST_JOBS = {
    "table_evidence": [*TABLE, "policy=evidence"],
    "table_alexp": [*TABLE, "policy=alexp"],
    "table_random_maps": [
        *TABLE[:3],
        "features=random",
        "features.random.width=8",
        "policy=evidence",
    ],
    "learned": [
        *TABLE[:3],
        "features=learned",
        "features.auto=null",
        "+features.squares._target_=my_parts.Squares",
        "features.learned.network.width=6",
        "features.learned.first_refresh=8",
        "features.learned.batch_size=16",
        "policy=evidence",
        "policy/exploration=thompson",
    ],
    "legendre": ["env.degree=4", "env.grid=20", "policy=alexp"],
    "logistic": ["env=logistic", "policy=ofu_ecolog"],
    "replay": [
        "env=replay",
        "env.path=log.csv",
        "features=linear",
        "+features.squares._target_=my_parts.Squares",
        "policy=evidence",
    ],
}


FILMS = {
    "a": {"genre": "drama", "year": 1994},
    "b": {"genre": "comedy", "year": 2011},
    "c": {"genre": "drama", "year": 2020},
}
BUDGET = {"costs": {"a": 0.2, "b": 3.0, "c": 1.0}, "budget": 1.0}
DEFAULT = {"maps": lambda: None, "waiting": 3}
SECOND_BANDITS = {
    "rows_early": Case(14, context=row, **DEFAULT),
    "rows_late": Case(330, {"floor": 0.1}, context=row, **DEFAULT),
    "no_context": Case(200, context=nothing, **DEFAULT),
    "real": Case(280, REAL, waiting=3),
    "exclusive": Case(90, {"exclusive": True}, waiting=3),
    "slates": Case(60, maps=plain_map, waiting=2, slate=2),
    "catalogue": Case(150, {"arm_features": ITEMS}, slate=2, **DEFAULT),
    "catalogue_of_rows": Case(
        120, {"arm_features": FILMS, "shortlist": 32}, plain_map, row, waiting=3
    ),
    "every_item": Case(70, {"arm_features": ITEMS, "shortlist": 0}, **DEFAULT),
    "budget": Case(100, BUDGET, plain_map, waiting=3),
    "learned": Case(110, maps=learned_map, waiting=3),
    "evidence": Case(280, {"policy": "evidence"}, narrow_random_maps, row, waiting=3),
    "alexp": Case(280, {"policy": "alexp"}, waiting=3),
    "ofu_ecolog": Case(80, {"policy": "ofu_ecolog", "norm_bound": 3}, plain_map, waiting=3),
    "ts_ecolog": Case(80, {"policy": "ts_ecolog"}, plain_map, waiting=3),
    "neural_ucb": Case(40, {"policy": "neural_ucb"}, plain_map, waiting=3),
}
SECOND_LOGS = {"log": Case(120, {"floor": 0.7}, plain_map, row)}
STORES = {
    "store": Case(120, {"floor": 0.3}, plain_map, row, waiting=3),
    "store_of_a_budget": Case(60, BUDGET | {"policy": "evidence"}, plain_map, waiting=3),
}
SECOND_JOBS = {
    "table_stacking": [*TABLE[:3], "policy=stacking"],
    "table_alexp": [*TABLE, "policy=alexp"],
    "learned": [*FIRST_JOBS["learned"][:-2], "policy=stacking"],
    "legendre": ["env.degree=4", "env.grid=20", "policy=alexp"],
    "logistic": ["env=logistic", "policy=ofu_ecolog"],
    "catalogue": ["env=catalogue", "env.items=8", "env.slate=2", "policy=stacking"],
}

BANDITS = {"0.1.0": FIRST_BANDITS, "0.2.0": SECOND_BANDITS}
LOGS = {"0.1.0": FIRST_LOGS, "0.2.0": SECOND_LOGS}
JOBS = {"0.1.0": FIRST_JOBS, "0.2.0": SECOND_JOBS}


def each_of(table):
    """Such as "0.2.0/real"."""
    return {
        f"{version}/{name}": table[version][name] for version in table for name in table[version]
    }
