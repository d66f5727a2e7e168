"""A quick estimate of every item's reward, which picks the few that the policy scores."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from torchbandits import kernels
from torchbandits.bandit.catalogue.items import Items, OfferedItems
from torchbandits.bandit.inputs import Arm
from torchbandits.bandit.model import REVIEW_EVERY, Example, Features
from torchbandits.bandit.settings import DTYPES
from torchbandits.bandit.spending import Spending
from torchbandits.data.codec import ContextCodec
from torchbandits.features.maps.matching import (
    POSITIONS,
    Bilinear,
    Summary,
    Widths,
    position_values,
)
from torchbandits.features.maps.steps import OnArrays
from torchbandits.policies.base import Records
from torchbandits.state import restore, stored

COUNT, SURPLUS, WINS = range(3)  # the entries of a record
MOST_VISITORS = 100_000
BLOCK = 4_096  # items whose keys are computed at a time


@dataclass(frozen=True)
class Retrieval:
    """The defaults of the quick model. Variances are in units of the noise's."""

    prior: float = 0.5
    intercept_prior: float = 9.0
    clip: float = 3.0  # times the largest distance from the centre so far
    refit_at: tuple[int, ...] = (1, 4, 16, 64, 256, 1024)  # rewards; it then learns them again
    similarity_rewards: int = 16  # after which a similar item's head start has halved
    strengths: tuple[float, ...] = (1, 4, 16, 64, 256, 1024)  # rewards that features may be worth
    strength_memory: int = 10_000  # rewards, of the evidence for those
    furthest: float = 3.0  # deviations of the noise, of an item's record
    random_share: float = 0.25  # of a shortlist


class RecordBook:
    """An item's offset is its summed surplus over its count plus a `strength`.

    Where features say all that there is, a large strength predicts best, and records count for
    little. `visitors` holds the records of arms that came with a request, the latest last.
    """

    def __init__(self, items: Items, defaults: Retrieval) -> None:
        self.items, self.defaults, self.table = items, defaults, "records"
        self.strengths = np.array(defaults.strengths, float)
        items.add_table(self.table, 3, np.float32)
        self.visitors: OrderedDict[Arm, np.ndarray] = OrderedDict()
        self.losses, self.count = np.zeros(len(self.strengths)), 0.0

    @property
    def strength(self) -> float:
        """The geometric mean under the posterior."""
        least = self.losses.min()
        weights = np.exp((least - self.losses) * self.count / (2 * least or 1))
        return float(np.exp(weights @ np.log(self.strengths) / weights.sum()))

    def of(self, names: Sequence[Arm]) -> np.ndarray:
        """`[names, 3]`"""
        blank = np.zeros(3, np.float32)
        return np.array([blank if (r := self._find(name)) is None else r for name in names])

    def offsets(self, records: np.ndarray) -> np.ndarray:
        return records[:, SURPLUS] / (records[:, COUNT] + self.strength)

    def standing(self, records: np.ndarray) -> np.ndarray:
        """The offsets in deviations of the noise, which is how the policy is given them."""
        deviation = (self.losses.min() / max(self.count, 1)) ** 0.5
        furthest = self.defaults.furthest
        return (self.offsets(records) / (deviation or 1)).clip(-furthest, furthest)

    def summary(self, records: np.ndarray) -> Records:
        counts, _, wins = records.T.astype(np.float64)
        return Records(1 / (counts + self.strength), counts, wins)

    def admit(self, names: Sequence[Arm]) -> None:
        """Arms that have joined the catalogue take their records with them."""
        for name in self.visitors.keys() & names if self.visitors else ():
            self.items[self.table][self.items.positions[name]] = self.visitors.pop(name)

    def learn(self, name: Arm, reward: float, expected: float) -> None:
        """`expected` is the reward by the item's features alone."""
        if (record := self._find(name)) is None:
            record = self.visitors[name] = np.zeros(3, np.float32)
            if len(self.visitors) > MOST_VISITORS:
                self.visitors.popitem(last=False)
        elif name in self.visitors:
            self.visitors.move_to_end(name)
        errors = reward - expected - record[SURPLUS] / (record[COUNT] + self.strengths)
        self.losses = (1 - 1 / self.defaults.strength_memory) * self.losses + errors**2
        self.count = (1 - 1 / self.defaults.strength_memory) * self.count + 1
        record += (1, reward - expected, reward != 0)

    def copy(self) -> Self:
        """It has a table of its own among the items', which this one does not read."""
        other = copy.copy(self)
        other.table = "records" if self.table != "records" else "other records"
        self.items.tables[other.table] = self.items.tables[self.table].copy()
        other.visitors = copy.deepcopy(self.visitors)
        return other

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        return {
            "items": codec.pack(self.items[self.table]),
            "visitor_names": list(self.visitors),
            "visitors": codec.pack(np.array(list(self.visitors.values()), np.float32)),
            "losses": self.losses.tolist(),
            "count": self.count,
        }

    def restore(self, record: dict[str, Any], codec: ContextCodec) -> None:
        self.items.tables[self.table] = codec.unpack(record["items"])
        visitors = zip(record["visitor_names"], codec.unpack(record["visitors"]), strict=True)
        self.visitors = OrderedDict(visitors)
        self.losses, self.count = np.array(record["losses"]), record["count"]

    def _find(self, name: Arm) -> np.ndarray | None:
        row = self.items.positions.get(name)
        return self.visitors.get(name) if row is None else self.items.tables[self.table][row]


class Retriever:
    """Ridge regression on a `Bilinear` map, on the CPU. It keeps the items' keys in their table.

    It learns a reward's distance from the `centre`, cut to a few times the `reach` of earlier ones.
    The covariance is FᵀF, and Potter's update keeps it positive in float32: with f = Fx and
    v = 1 + f·f, θ += Fᵀf·(y − x·θ)/v and F −= f·(Fᵀf)ᵀ/(v + √v). `recent` holds the examples for
    the next refit, or after the last for a review.
    """

    def __init__(self, items: Items, widths: Widths, features: Features) -> None:
        settings, recipe = features.settings, features.recipe
        self.items, self.is_binary = items, settings.reward == "binary"
        self.defaults, self.slot_step = recipe.resolve("retrieval", Retrieval()), features.slot_step
        self.like = torch.empty(0, dtype=DTYPES[settings.dtype], device="cpu")
        self.map = Bilinear(widths, items.sample, True, True, settings.seed, recipe).to(self.like)
        self.count, self.centre, self.reach = 0, 0.0, 0.0
        self.recent: list[Example] = []
        self._reset()
        self._renew()

    def estimates(self, context: np.ndarray, offer: OfferedItems) -> np.ndarray:
        """Expected rewards in a first slot, `[items]`."""
        theta = self.theta
        head_start = (self.reach or 1.0) / (self.count + self.defaults.similarity_rewards)
        query = self.map.query(self.context_keys(context[None])[0], theta[1:-POSITIONS], head_start)
        keys = self.item_keys(offer.vectors) if offer.rows is None else self._all_keys()[offer.rows]
        estimates = keys @ query
        estimates += self.centre + float(theta[0])
        return estimates

    def renew_keys(self, rows: np.ndarray) -> None:
        if self.items.keyed_by is self.item_keys:
            self.items["keys"][rows] = self.item_keys(self.items["vectors"][rows])

    def learn(self, example: Example) -> tuple[float, float]:
        """Its context is a pair. Returns the reward as it was cut, and what was expected of it."""
        reward, refits = example.reward, self.defaults.refit_at
        target = self._target(reward)
        self.reach = max(self.reach, abs(reward - self.centre), float(self.is_binary))
        expected = self._teach(example, target)
        found = self.centre + target, self.centre + expected if self.count else reward
        self.count += 1
        self.recent.append(example)
        if self.count in refits and len(self.recent) == self.count:
            self._refit()
        if self.count == refits[-1]:
            self.recent = []
        elif self.count > refits[-1] and len(self.recent) >= REVIEW_EVERY:
            pairs, self.recent = np.array([each.context for each in self.recent]), []
            if self.map.has_quiet and self.map.review(torch.from_numpy(pairs)):
                self._renew()
        return found

    def copy(self) -> Self:
        other = copy.deepcopy(self, {id(self.items): self.items})
        other._renew()
        return other

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("count", "centre", "reach")},
            **{name: codec.pack(getattr(self, name)) for name in ("factor", "theta")},
            "recent": [example.packed(codec) for example in self.recent],
            "map": {name: codec.pack(each.numpy()) for name, each in stored(self.map).items()},
        }

    def restore(self, record: dict[str, Any], codec: ContextCodec) -> None:
        self.count, self.centre, self.reach = record["count"], record["centre"], record["reach"]
        self.factor, self.theta = codec.unpack(record["factor"]), codec.unpack(record["theta"])
        self.recent = [Example.unpacked(each, codec) for each in record["recent"]]
        restore(self.map, {k: torch.from_numpy(codec.unpack(v)) for k, v in record["map"].items()})
        self._renew()

    def _reset(self) -> None:
        variances = np.full(1 + self.map.width + POSITIONS, self.defaults.prior)
        variances[0] = self.defaults.intercept_prior
        self.factor = np.diag(np.sqrt(variances).astype(self.like.numpy().dtype))
        self.theta = np.zeros_like(self.factor[0])

    def _renew(self) -> None:
        """After the map's statistics have changed."""
        steps = self.map, self.map.context, self.map.item
        self.features, self.context_keys, self.item_keys = (_on_arrays(s, self.like) for s in steps)

    def _all_keys(self) -> np.ndarray:
        items = self.items
        if items.keyed_by is not self.item_keys:
            vectors, items.keyed_by = items["vectors"], None
            items.add_table("keys", self.item_keys(vectors[:1]).shape[1], vectors.dtype)
            for start in range(0, len(vectors), BLOCK):
                block = slice(start, start + BLOCK)
                items["keys"][block] = self.item_keys(vectors[block])
            items.keyed_by = self.item_keys
        return items["keys"]

    def _target(self, reward: float) -> float:
        limit = self.defaults.clip * self.reach or np.inf
        return min(max(reward - self.centre, -limit), limit)

    def _teach(self, example: Example, target: float) -> float:
        pair, slot = example.context[None], position_values(example.slot, self.slot_step)
        x = np.concatenate([[1], self.features(pair)[0], slot], dtype=self.theta.dtype)
        along = self.factor @ x
        gain, variance, expected = along @ self.factor, 1 + along @ along, x @ self.theta
        self.theta += gain * ((target - expected) / variance)
        scaled = torch.from_numpy(along / -(variance + variance**0.5)).to(self.like)
        torch.from_numpy(self.factor).addr_(scaled, torch.from_numpy(gain))
        return float(expected)

    def _refit(self) -> None:
        """The centre is the mean, with one outlier cut to the reach of the other rewards."""
        self.map.fit(torch.from_numpy(np.array([each.context for each in self.recent])))
        self._renew()
        self._reset()
        rewards = np.array([each.reward for each in self.recent])
        median = np.sort(rewards)[(len(rewards) - 1) // 2]
        distances = np.sort(np.abs(rewards - median))
        reach = float(distances[max(len(rewards) - 2, 0)] or distances[-1])
        limit = self.defaults.clip * reach
        self.centre = float(median + (rewards - median).clip(-limit, limit).mean())
        self.reach = max(reach, float(self.is_binary))
        for example in self.recent:
            self._teach(example, self._target(example.reward))


def _on_arrays(step: Bilinear | Summary, like: torch.Tensor) -> OnArrays:
    if kernels.applies(like):
        return step.on_arrays(like)
    return lambda x: step.forward(torch.from_numpy(x)).numpy()


def shortlist(
    values: np.ndarray,
    available: np.ndarray,
    length: int,
    sampled: int,
    seeds: list[int],
    first: np.ndarray,
) -> np.ndarray:
    """The sorted positions of those in `first`, of the best by `values`, and of a random sample.

    The sample follows from `seeds`, so the same request gets the same shortlist until a reward
    comes. A propensity is then the item's whole chance, and no chance given a lucky draw.
    """
    rows = None if available.all() else np.flatnonzero(available)
    values = values if rows is None else values[rows]
    best = _best(values, length - sampled)
    drawn = np.random.default_rng(seeds).choice(len(values), length, replace=False)
    ranked = np.concatenate([best, drawn])
    ranked = np.concatenate([first, ranked if rows is None else rows[ranked]])
    return np.array(sorted(list(dict.fromkeys(ranked.tolist()))[:length]))


def within_budget(
    values: np.ndarray, available: np.ndarray, costs: np.ndarray, spending: Spending, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The values net of their costs, and the best `size` items that need no saving up for."""
    rows = np.flatnonzero(available & (costs <= spending.budget))
    if len(rows) < size:
        rows = np.flatnonzero(available)
        rows = rows[_best(-costs[rows], size)]
    net = values - spending.pacer.price.item() * costs
    return net, rows[_best(net[rows], size)]


def _best(values: np.ndarray, count: int) -> np.ndarray:
    """Their positions, the best first."""
    best = np.argpartition(values, -count)[-count:]
    return best[np.argsort(-values[best], kind="stable")]
