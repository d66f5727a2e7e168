"""A quick estimate of every item's reward, which picks the few that the policy scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchbandits import kernels
from torchbandits.bandit.catalogue.items import Items
from torchbandits.bandit.catalogue.offering import OfferedItems
from torchbandits.bandit.inputs.contexts import ContextCodec
from torchbandits.bandit.learning.history import REVIEW_EVERY
from torchbandits.bandit.settings import DTYPES, Settings
from torchbandits.bandit.storage.modules import pack_module, unpack_module
from torchbandits.estimators.processes import Covariance, Processes
from torchbandits.features.maps.matching import (
    POSITIONS,
    Bilinear,
    Summary,
    Widths,
    position_values,
)
from torchbandits.features.maps.steps import OnArrays
from torchbandits.kernels.constants import CLIP, LINEAR
from torchbandits.policies.selection.stacking.opening import centre_and_reach

REFIT_AT = (1, 4, 16, 64, 256, 1024)  # rewards, after which it takes statistics and learns anew
PRIOR = Covariance(LINEAR, (0.5,), constant=1.0)
HUNCH_REWARDS = 16  # after which the hunch that a similar item is a good one has halved
BLOCK = 4_096  # items whose keys are computed at a time


class Retriever:
    """Ridge regression on a `Bilinear` map, on the CPU. It keeps the items' keys in their table.

    It learns a reward's distance from the `centre`, cut to a few times the `reach` of earlier ones.
    `recent` holds pairs, slots and rewards for the next refit, or after the last for a review.
    """

    def __init__(self, items: Items, widths: Widths, settings: Settings) -> None:
        self.items, self.is_binary = items, settings.reward == "binary"
        dtype = DTYPES[settings.dtype]
        self.map = Bilinear(widths, items.sample, True, True, settings.seed).to(dtype)
        columns = torch.arange(self.map.width + POSITIONS, device="cpu")[None]
        self.ridge = Processes(PRIOR, columns, 1, None, 0, dtype)
        self.count, self.centre, self.reach = 0, 0.0, 0.0
        self.recent: list[tuple[np.ndarray, int, float]] = []
        self._renew()

    def estimates(self, context: np.ndarray, offer: OfferedItems) -> np.ndarray:
        """Expected rewards in a first slot, `[items]`."""
        theta = self.ridge.coefficients.numpy().reshape(-1)
        hunch = (self.reach or 1.0) / (self.count + HUNCH_REWARDS)
        query = self.map.query(self.context_keys(context[None])[0], theta[1:-POSITIONS], hunch)
        keys = self.item_keys(offer.vectors) if offer.rows is None else self._all_keys()[offer.rows]
        estimates = keys @ query
        estimates += self.centre + float(theta[0])
        return estimates

    def renew_keys(self, rows: np.ndarray) -> None:
        if "keys" in self.items.tables:
            self.items["keys"][rows] = self.item_keys(self.items["vectors"][rows])

    def learn(self, pair: np.ndarray, slot: int, reward: float) -> tuple[float, float]:
        """Returns the reward as it was cut, and what was expected of it."""
        target = self._target(reward)
        self.reach = max(self.reach, abs(reward - self.centre), float(self.is_binary))
        expected = self._teach(pair, slot, target)
        found = self.centre + target, self.centre + expected if self.count else reward
        self.count += 1
        self.recent.append((pair, slot, reward))
        if self.count in REFIT_AT:
            self._refit(*zip(*self.recent, strict=True))
        elif self.count > REFIT_AT[-1] and len(self.recent) >= REVIEW_EVERY:
            pairs, self.recent = np.array([pair for pair, *_ in self.recent]), []
            if self.map.has_quiet and self.map.review(torch.from_numpy(pairs)):
                self._renew()
        return found

    def record(self, codec: ContextCodec) -> list[Any]:
        recent = [[codec.pack(pair), *rest] for pair, *rest in self.recent]
        modules = [pack_module(module, codec) for module in (self.map, self.ridge)]
        return [self.count, self.centre, self.reach, recent, *modules]

    def restore(self, record: list[Any], codec: ContextCodec) -> None:
        self.count, self.centre, self.reach, recent, *modules = record
        self.recent = [(codec.unpack(pair), slot, reward) for pair, slot, reward in recent]
        for module, state in zip((self.map, self.ridge), modules, strict=True):
            unpack_module(module, state, codec)
        self._renew()

    def _renew(self) -> None:
        """After the map's statistics have changed."""
        self.items.tables.pop("keys", None)
        self.features, self.context_keys, self.item_keys = (
            _on_arrays(step, self.ridge.factor)
            for step in (self.map, self.map.context, self.map.item)
        )

    def _all_keys(self) -> np.ndarray:
        items = self.items
        if "keys" not in items.tables:
            vectors = items["vectors"]
            items.add_table("keys", self.item_keys(vectors[:1]).shape[1], vectors.dtype)
            for start in range(0, len(vectors), BLOCK):
                items["keys"][start : start + BLOCK] = self.item_keys(
                    vectors[start : start + BLOCK]
                )
        return items["keys"]

    def _target(self, reward: float) -> float:
        limit = CLIP * self.reach or np.inf
        return min(max(reward - self.centre, -limit), limit)

    def _teach(self, pair: np.ndarray, slot: int, target: float) -> float:
        features = np.concatenate(
            [self.features(pair[None])[0], position_values(slot)], dtype=pair.dtype
        )
        arguments = features[None, None], np.array([[0.0], [target], [1.0]]), np.empty((2, 1, 1))
        self.ridge.learn(*map(torch.from_numpy, arguments))
        return arguments[2].item(0)

    def _refit(self, pairs: Sequence[Any], slots: Sequence[int], rewards: Sequence[float]) -> None:
        self.map.fit(torch.from_numpy(np.array(pairs)))
        self._renew()
        self.ridge.reset()
        column = torch.from_numpy(np.array(rewards)[:, None])
        self.centre, reach = map(float, centre_and_reach(column, CLIP))
        self.reach = max(reach, float(self.is_binary))
        for pair, slot, reward in zip(pairs, slots, rewards, strict=True):
            self._teach(pair, slot, self._target(reward))
        if self.count == REFIT_AT[-1]:
            self.recent = []


def _on_arrays(step: Bilinear | Summary, like: torch.Tensor) -> OnArrays:
    if kernels.applies(like):
        return step.on_arrays(like)
    return lambda x: step.forward(torch.from_numpy(x)).numpy()
