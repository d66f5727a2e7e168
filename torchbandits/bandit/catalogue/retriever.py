"""A quick estimate of every item's reward, which picks the few that the policy scores."""

from typing import Any

import numpy as np
import torch

from torchbandits.bandit.catalogue.items import Items
from torchbandits.bandit.catalogue.offering import OfferedItems
from torchbandits.bandit.history import REVIEW_EVERY
from torchbandits.bandit.inputs.contexts import ContextCodec
from torchbandits.bandit.settings import DTYPES, Settings
from torchbandits.bandit.storage.modules import pack_module, unpack_module
from torchbandits.estimators.processes import Covariance, Processes
from torchbandits.features.appended import APPENDED, appended_values
from torchbandits.features.maps.matching import Bilinear, Widths
from torchbandits.kernels.constants import CLIP, LINEAR
from torchbandits.policies.selection.stacking.opening import centre_and_reach

REFIT_AT = (1, 4, 16, 64, 256, 1024)  # rewards, after which it takes statistics and learns anew
PRIOR = Covariance(LINEAR, (0.5,), constant=1.0)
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
        columns = torch.arange(self.map.width + APPENDED, device="cpu")[None]
        self.ridge = Processes(PRIOR, columns, 1, None, 0, dtype)
        self.count, self.centre, self.reach = 0, 0.0, 0.0
        self.recent: list[tuple[np.ndarray, int, float]] = []

    def estimates(self, context: np.ndarray, offer: OfferedItems) -> np.ndarray:
        """Expected rewards, `[items]`. Before it knows better, a similar item is a good one."""
        coefficients = self.ridge.coefficients.view(-1)
        hunch = (self.reach or 1.0) / (self.count + 16)
        query = self.map.query(torch.from_numpy(context[None]), coefficients[1:-APPENDED], hunch)
        keys = self.keys_of(offer.vectors) if offer.rows is None else self._all_keys()[offer.rows]
        estimates = keys @ query.numpy()
        estimates += self.centre + float(coefficients[0])
        return estimates

    def keys_of(self, vectors: np.ndarray) -> np.ndarray:
        return self.map.keys(torch.from_numpy(vectors)).numpy()

    def _all_keys(self) -> np.ndarray:
        items = self.items
        if "keys" not in items.tables:
            vectors = items["vectors"]
            items.add_table("keys", self.keys_of(vectors[:1]).shape[1], vectors.dtype)
            for start in range(0, len(vectors), BLOCK):
                items["keys"][start : start + BLOCK] = self.keys_of(vectors[start : start + BLOCK])
        return items["keys"]

    def renew_keys(self, rows: np.ndarray) -> None:
        if "keys" in self.items.tables:
            self.items["keys"][rows] = self.keys_of(self.items["vectors"][rows])

    def learn(self, pair: np.ndarray, slot: int, reward: float) -> tuple[float, float]:
        """Returns the reward as it was cut, and what was expected of it."""
        limit = CLIP * self.reach or np.inf
        target = min(max(reward - self.centre, -limit), limit)
        self.reach = max(self.reach, abs(reward - self.centre), float(self.is_binary))
        expected = self._teach(self._features(torch.from_numpy(pair[None]), [slot]), target)
        found = self.centre + target, self.centre + expected if self.count else reward
        self.count += 1
        self.recent.append((pair, slot, reward))
        if self.count in REFIT_AT:
            self._refit()
        elif self.count > REFIT_AT[-1] and len(self.recent) >= REVIEW_EVERY:
            self._review()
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

    def _features(self, pairs: torch.Tensor, slots: list[int]) -> torch.Tensor:
        positions = torch.from_numpy(appended_values(slots, [0.0] * len(slots)))
        return torch.cat([self.map.forward(pairs), positions.to(pairs)], 1)

    def _teach(self, features: torch.Tensor, target: float) -> float:
        lesson = torch.tensor([[0.0], [target], [1.0]], dtype=torch.float64, device="cpu")
        forecast = lesson.new_empty(2, 1, 1)
        self.ridge.learn(features[None], lesson, forecast)
        return float(forecast[0])

    def _refit(self) -> None:
        pairs, slots, rewards = (
            torch.from_numpy(np.array(part)) for part in zip(*self.recent, strict=True)
        )
        self.map.fit(pairs)
        self.items.tables.pop("keys", None)
        self.ridge.reset()
        self.centre, reach = map(float, centre_and_reach(rewards[:, None], CLIP))
        self.reach = max(reach, float(self.is_binary))
        limit = CLIP * self.reach or np.inf
        targets = (rewards - self.centre).clamp(-limit, limit).tolist()
        for features, target in zip(
            self._features(pairs, slots.tolist()).split(1), targets, strict=True
        ):
            self._teach(features, target)
        if self.count == REFIT_AT[-1]:
            self.recent = []

    def _review(self) -> None:
        pairs, self.recent = torch.from_numpy(np.array([pair for pair, *_ in self.recent])), []
        if self.map.has_quiet and self.map.review(pairs):
            self.items.tables.pop("keys", None)
