"""Other contextual bandits behind one interface: `choose(x)`, then `learn(x, arm, reward)`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np


class Peer(Protocol):
    def choose(self, x: np.ndarray) -> int: ...

    def learn(self, x: np.ndarray, arm: int, reward: float) -> None: ...


MakePeer = Callable[[int, int, int], Peer]  # from arms, inputs and a seed


class LinUCB:
    """One ridge model for each arm, with rank-one updates of its inverse."""

    def __init__(self, arms: int, inputs: int, seed: int, alpha: float, penalty: float) -> None:
        self.alpha, self.random = alpha, np.random.default_rng(seed)
        self.inverses = np.tile(np.eye(inputs, dtype=np.float32) / penalty, (arms, 1, 1))
        self.thetas = np.zeros((arms, inputs), dtype=np.float32)

    def choose(self, x: np.ndarray) -> int:
        self.directions = (self.inverses.reshape(-1, len(x)) @ x).reshape(self.thetas.shape)
        scores = self.thetas @ x + self.alpha * np.sqrt(np.maximum(self.directions @ x, 0))
        return int(self.random.choice(np.flatnonzero(scores == scores.max())))

    def learn(self, x: np.ndarray, arm: int, reward: float) -> None:
        gain = self.directions[arm] / (1 + self.directions[arm] @ x)
        self.thetas[arm] += gain * (reward - self.thetas[arm] @ x)
        self.inverses[arm] -= np.outer(gain, self.directions[arm])


def vowpal_workspace(flags: str, *paths: str) -> Any:
    """`paths` are further arguments, which may hold spaces."""
    from vowpalwabbit import Workspace

    return Workspace(arg_list=[*flags.split(), "--quiet", "-b", "20", *paths])


class VowpalWabbit:
    """The context is formatted once a decision, since that is most of the cost.

    A reward that comes late goes to `reward`, with what `last` was after its choice. Only the
    explorers for sets of arms take an offer.
    """

    def __init__(self, arms: int, inputs: int, seed: int, flags: str) -> None:
        self.random, self.per_arm_lines = np.random.default_rng(seed), "adf" in flags
        self.workspace = vowpal_workspace(
            f"{flags.replace('ARMS', str(arms))} --random_seed {seed}"
        )
        self.arms = np.arange(arms)
        self.actions = [f"|a {arm}" for arm in range(arms)]

    def choose(self, x: np.ndarray, offered: np.ndarray | None = None) -> int:
        line = "|s " + " ".join(f"{i}:{v:.5g}" for i, v in enumerate(x.tolist()) if v)
        arms, example = self.arms, line
        if self.per_arm_lines:
            arms = arms if offered is None else arms[offered]
            example = [f"shared {line}", *(self.actions[arm] for arm in arms.tolist())]
        chances = self.workspace.predict(example)
        sums = np.cumsum(chances)
        place = int(sums.searchsorted(self.random.random() * sums[-1]))
        self.last = example, place, chances[place]
        return int(arms[place])

    def learn(self, x: np.ndarray, arm: int, reward: float) -> None:
        self.reward(self.last, reward)

    def reward(self, choice: tuple, reward: float) -> None:
        example, place, chance = choice
        if self.per_arm_lines:
            example[place + 1] = f"0:{-reward}:{chance} {example[place + 1]}"
        else:
            example = f"{place + 1}:{-reward}:{chance} {example}"
        self.workspace.learn(example)


VOWPAL_SETTINGS: dict[str, MakePeer] = {
    "ε 0.02": partial(VowpalWabbit, flags="--cb_explore ARMS --epsilon 0.02"),
    "squarecb 1000": partial(
        VowpalWabbit, flags="--cb_explore_adf -q sa --squarecb --gamma_scale 1000"
    ),
}
