"""Each item's own record: how much better it has paid than its features said."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbandits.bandit.catalogue.items import Items
from torchbandits.bandit.inputs.contexts import ContextCodec
from torchbandits.bandit.inputs.tables import Arm
from torchbandits.policies.base import Records

COUNT, SURPLUS, WINS = range(3)  # the entries of a record
STRENGTHS = 4.0 ** np.arange(6)  # rewards that an item's features may be worth, from 1 to 1,024
MEMORY = 10_000  # rewards, of the evidence for those
MOST_VISITORS = 100_000
FURTHEST = 3.0


class RecordBook:
    """An item's offset is its summed surplus over its count plus a `strength`.

    Where features say all that there is, a large strength predicts best, and records count for
    little. `visitors` holds the records of arms that came with a request, the latest last.
    """

    def __init__(self, items: Items) -> None:
        self.items = items
        items.add_table("records", 3, np.float32)
        self.visitors: OrderedDict[Arm, np.ndarray] = OrderedDict()
        self.losses, self.count = np.zeros(len(STRENGTHS)), 0.0

    @property
    def strength(self) -> float:
        """The geometric mean under the posterior."""
        least = self.losses.min()
        weights = np.exp((least - self.losses) * self.count / (2 * least or 1))
        return float(np.exp(weights @ np.log(STRENGTHS) / weights.sum()))

    def of(self, names: Sequence[Arm]) -> np.ndarray:
        """`[names, 3]`"""
        blank = np.zeros(3, np.float32)
        return np.array([blank if (r := self._find(name)) is None else r for name in names])

    def offsets(self, records: np.ndarray) -> np.ndarray:
        return records[:, SURPLUS] / (records[:, COUNT] + self.strength)

    def standing(self, records: np.ndarray) -> np.ndarray:
        """The offsets in deviations of the noise, which is how the policy is given them."""
        deviation = (self.losses.min() / max(self.count, 1)) ** 0.5
        return (self.offsets(records) / (deviation or 1)).clip(-FURTHEST, FURTHEST)

    def summary(self, records: np.ndarray) -> Records:
        counts, _, wins = records.T.astype(np.float64)
        return Records(1 / (counts + self.strength), counts, wins)

    def admit(self, names: Sequence[Arm]) -> None:
        """Arms that have joined the catalogue take their records with them."""
        for name in self.visitors.keys() & names if self.visitors else ():
            self.items["records"][self.items.positions[name]] = self.visitors.pop(name)

    def learn(self, name: Arm, reward: float, expected: float) -> None:
        """`expected` is the reward by the item's features alone."""
        if (record := self._find(name)) is None:
            record = self.visitors[name] = np.zeros(3, np.float32)
            if len(self.visitors) > MOST_VISITORS:
                self.visitors.popitem(last=False)
        elif name in self.visitors:
            self.visitors.move_to_end(name)
        errors = reward - expected - record[SURPLUS] / (record[COUNT] + STRENGTHS)
        self.losses = (1 - 1 / MEMORY) * self.losses + errors**2
        self.count = (1 - 1 / MEMORY) * self.count + 1
        record += (1, reward - expected, reward != 0)

    def record(self, codec: ContextCodec) -> list[Any]:
        records = codec.pack(np.array(list(self.visitors.values()), np.float32))
        return [list(self.visitors), records, self.losses.tolist(), self.count]

    def restore(self, record: list[Any], codec: ContextCodec) -> None:
        names, records, losses, self.count = record
        self.visitors = OrderedDict(zip(names, codec.unpack(records), strict=True))
        self.losses = np.array(losses)

    def _find(self, name: Arm) -> np.ndarray | None:
        row = self.items.positions.get(name)
        return self.visitors.get(name) if row is None else self.items.tables["records"][row]
