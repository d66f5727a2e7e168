"""The catalogues of the benchmark of slates, and Vowpal Wabbit as a peer on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from bandit_peers import vowpal_workspace

from torchbandits import Bandit

SIZE = 5
BASE_LOGIT = -4.0  # with tastes of deviation 1, a random item is clicked about 3% of the time

Request = tuple[Any, np.ndarray]  # a context, and every item's chance of a click


class Recommender(Protocol):
    def choose(self, user: Any) -> Sequence[int]: ...

    def learn(self, user: Any, clicks: list[bool]) -> None: ...


def bilinear_shop(items: int, width: int, seed: int) -> tuple[np.ndarray, Iterator[Request]]:
    """Users and items are Gaussian vectors, and a click's logit is bilinear in the two."""
    random = np.random.default_rng(seed)
    vectors = random.standard_normal((items, width), np.float32)
    taste = random.standard_normal((width, width), np.float32) / width

    def requests() -> Iterator[Request]:
        while True:
            user = random.standard_normal(width, np.float32)
            yield user, 1 / (1 + np.exp(-BASE_LOGIT - vectors @ (user @ taste)))

    return vectors, requests()


def play(player: Recommender, requests: Iterable[Request], seed: int) -> np.ndarray:
    """`[requests, 3]`: the chance of a click in the slate, in the best one, and in a random one."""
    random, rates = np.random.default_rng(seed), []
    for user, chances in requests:
        shown = chances[list(player.choose(user))]
        player.learn(user, (random.random(SIZE) < shown).tolist())
        rates.append([shown.mean(), np.partition(chances, -SIZE)[-SIZE:].mean(), chances.mean()])
    return np.array(rates)


class Ours:
    def __init__(self, items: Any, seed: int = 0) -> None:
        self.bandit = Bandit(range(len(items)), arm_features=items, seed=seed)

    def choose(self, user: Any) -> Sequence[int]:
        self.slate = self.bandit.choose_slate(user, SIZE)
        return [int(decision.arm) for decision in self.slate]

    def learn(self, user: Any, clicks: list[bool]) -> None:
        self.bandit.learn_batch([decision.id for decision in self.slate], clicks)


class VowpalSlates:
    """Its reduction for slates. The items' lines are formatted once, outside any timing."""

    def __init__(self, items: np.ndarray) -> None:
        self.workspace = vowpal_workspace("--ccb_explore_adf -q ui --epsilon 0.05")
        self.actions = [f"ccb action |i {_numbers(item)}" for item in items]

    def choose(self, user: np.ndarray) -> Sequence[int]:
        self.lines = [f"ccb shared |u {_numbers(user)}", *self.actions]
        self.firsts = [
            slot[0] for slot in self.workspace.predict(self.lines + ["ccb slot |"] * SIZE)
        ]
        return [item for item, _ in self.firsts]

    def learn(self, user: np.ndarray, clicks: list[bool]) -> None:
        each = zip(self.firsts, clicks, strict=True)
        self.workspace.learn(self.lines + [f"ccb slot {i}:{-int(c)}:{p} |" for (i, p), c in each])


class VowpalRanker:
    """The regression under its reductions, with ε-greedy slots.

    Passing it 50,000 items would take most of a second for each request. Its score is linear in
    the item, so its scores of the unit vectors give the same ranking.
    """

    def __init__(self, items: np.ndarray, seed: int, flags: str, epsilon: float) -> None:
        self.items, self.epsilon, self.random = items, epsilon, np.random.default_rng(seed)
        self.workspace = vowpal_workspace(f"-q ui --min_prediction -50 --max_prediction 50 {flags}")
        self.miss = -1 if "logistic" in flags else 0

    def choose(self, user: np.ndarray) -> Sequence[int]:
        self.line, predict = f"|u {_numbers(user)} |i", self.workspace.predict
        slopes = [predict(f"{self.line} {at}:1") for at in range(self.items.shape[1])]
        scores = self.items @ (np.array(slopes, np.float32) - predict(self.line))
        best = np.argpartition(scores, -SIZE)[-SIZE:]
        drawn = self.random.choice(len(scores), SIZE, replace=False)
        explores = (self.random.random(SIZE) < self.epsilon) | (not scores.any())
        self.shown = np.where(explores & ~np.isin(drawn, best), drawn, best)
        return self.shown.tolist()

    def learn(self, user: np.ndarray, clicks: list[bool]) -> None:
        for item, click in zip(self.items[self.shown], clicks, strict=True):
            self.workspace.learn(f"{1 if click else self.miss} {self.line} {_numbers(item)}")


def vowpal_settings() -> dict[str, Callable[[np.ndarray, int], Recommender]]:
    rates = {"squared": (0.01, 0.05, 0.5), "logistic": (0.1, 0.5, 1, 2, 5)}
    return {
        f"{loss} loss, rate {rate}, ε {epsilon}": partial(
            VowpalRanker, flags=f"--loss_function {loss} -l {rate}", epsilon=epsilon
        )
        for loss in rates
        for rate in rates[loss]
        for epsilon in (0, 0.02, 0.1)
    }


def _numbers(vector: np.ndarray) -> str:
    return " ".join(f"{at}:{value:.4g}" for at, value in enumerate(vector.tolist()))
