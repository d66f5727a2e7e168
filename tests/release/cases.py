"""What was done with version 0.1.0, and what is then done with the files that it stored.

`make_fixtures.py` runs this under that version and the tests under today's, so it keeps to the
public interface of both.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from torchbandits import Bandit
from torchbandits.features import random_maps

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
    """A bandit that is saved after `saved_at` contexts, and goes on for `more`.

    Before the save only one decision in `reward_every` is rewarded, which keeps files small.
    Version 0.1.0 learned its rewards again at 32 contexts and at 256, so some cases cross those.
    """

    saved_at: int
    more: int
    arguments: dict = field(default_factory=dict)
    maps: Callable = unequal_maps
    context: Callable = vector
    arms: int = 3
    reward_every: int = 1
    changes: bool = False  # whether arms and maps come and go after the load

    def play(self, bandit, step, rewarded=True):
        decision = bandit.choose(self.context(step))
        if rewarded:
            self.pay(bandit, step, decision.id, decision.arm)
        return decision

    def pay(self, bandit, step, id, arm):
        bandit.learn(id, reward(step, arm, self.arguments.get("reward", "binary")))

    def begin(self, **more_arguments):
        """The bandit to save, and its last decision, which still waits for its reward."""
        arguments = self.arguments | more_arguments
        bandit = Bandit(ARMS[: self.arms], self.maps(), seed=3, max_pending=2, **arguments)
        for step in range(self.saved_at - 1):
            self.play(bandit, step, rewarded=step % self.reward_every == 0)
        return bandit, self.play(bandit, self.saved_at - 1, rewarded=False)

    def go_on(self, bandit, pending):
        """Reward the `pending` id and arm, and return what each of the next rounds shows."""
        self.pay(bandit, self.saved_at - 1, *pending)
        rounds = []
        for turn in range(self.more):
            if self.changes and turn in CHANGES:
                CHANGES[turn](bandit)
            rounds.append(shown(self.play(bandit, self.saved_at + turn), bandit))
        return rounds


def shown(decision, bandit):
    return {
        "arm": decision.arm,
        "certified": decision.certified,
        "probabilities": decision.probabilities,
        "scores": decision.scores,
        "widths": {arm: high - low for arm, (low, high) in decision.bounds.items()},
        "weights": bandit.weights(),
    }


CHANGES = {
    3: lambda bandit: bandit.add_arm("d"),
    6: lambda bandit: bandit.add_map("squares", Powers(2)),
    9: lambda bandit: bandit.remove_arm("b"),
    12: lambda bandit: bandit.remove_map("plain"),
}
DEFAULT_MAPS = {"maps": lambda: None, "context": row, "arms": 2}
REAL = {"reward": "real"}

BANDITS = {
    "default_maps_early": Case(10, 30, **DEFAULT_MAPS),
    "default_maps_middle": Case(245, 20, reward_every=24, **DEFAULT_MAPS),
    "default_maps_late": Case(270, 12, reward_every=27, **DEFAULT_MAPS),
    "rows": Case(245, 20, {"floor": 0.1}, narrow_random_maps, row),
    "no_context": Case(25, 12, maps=lambda: None, context=nothing),
    "real_early": Case(20, 20, REAL),
    "real_late": Case(270, 12, REAL),
    "known_noise": Case(25, 15, REAL | {"noise": 0.3}),
    "exclusive": Case(25, 15, {"exclusive": True}),
    "changes": Case(60, 18, changes=True),
    "alexp_early": Case(24, 16, {"policy": "alexp"}),
    "alexp_middle": Case(250, 12, REAL | {"policy": "alexp"}, context=row),
    "alexp_changes": Case(50, 18, {"policy": "alexp"}, changes=True),
    "corral_early": Case(24, 16, {"policy": "corral", "horizon": 400}),
    "corral_late": Case(270, 12, {"policy": "corral", "horizon": 400}),
    "thompson": Case(24, 16, {"policy": "thompson", "options": {"map": "cubes"}}),
    "ucb_on_joined_maps": Case(40, 12, {"policy": "ucb", "dtype": torch.float64}),
    "ofu_ecolog": Case(40, 12, {"policy": "ofu_ecolog", "norm_bound": 3}, plain_map),
    "arm_features_early": Case(20, 20, {"arm_features": ITEMS}),
    "arm_features_middle": Case(250, 12, {"arm_features": ITEMS}),
}

LOGS = {
    "log": Case(320, 0, {"floor": 0.7}, context=row),
    "log_of_matrices": Case(6, 0, {"policy": "uniform"}, flat_map, matrix),
}

TABLE = ["env=table", "env.path=rows.csv", "env.label=side", "features=mine"]
SAVED_HORIZON, HORIZON = 14, 30
JOBS = {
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
