"""What the arms are expected to cost, and the budget that holds their mean."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from torchbandits.bandit.errors import unknown
from torchbandits.bandit.inputs.contexts import ContextCodec
from torchbandits.bandit.inputs.tables import Arm, ArmChange
from torchbandits.bandit.serving.offers import ScoredOffer
from torchbandits.bandit.storage.modules import pack_module, unpack_module
from torchbandits.checks import require_affordable
from torchbandits.limits import MAX_ITEMS
from torchbandits.policies.base import HostAnswer
from torchbandits.policies.budget import Pacer, values_of

MEMORY = 256  # reports, of an arm's running mean cost


class Spending:
    """An arm is expected to cost its `stated` cost, or the mean of the latest `reported` ones.

    An arm of unknown cost is taken to cost the budget, so that it gets tried. Expected costs follow
    from changes and rewards. The `pacer` is charged at each choice, since rewards may never come.
    """

    def __init__(self, budget: float, are_stated: bool) -> None:
        self.budget, self.are_stated, self.pacer = float(budget), are_stated, Pacer(budget)
        self.stated: dict[Arm, float] = {}
        self.reported: dict[Arm, tuple[float, int]] = {}  # the mean and the count

    def expected(self, names: Iterable[Arm]) -> np.ndarray:
        stated, reported, budget = self.stated, self.reported, self.budget
        return np.array([reported[n][0] if n in reported else stated.get(n, budget) for n in names])

    def check(self, change: ArmChange, known: Collection[Arm]) -> None:
        """`known` are the arms before the change."""
        costs, added, removed = change.costs or {}, set(change.added), set(change.removed)
        for name in costs:
            if name not in added and (name not in known or name in removed):
                raise unknown("arm", name, known)
        if not self.are_stated:
            return
        for name in change.added:
            if name not in known and name not in costs:
                raise ValueError(f"the arm {name!r} has no entry in costs, and every arm needs one")
        kept = (
            cost for name, cost in self.stated.items() if not (name in removed or name in costs)
        )
        if not any(cost <= self.budget for cost in kept):
            kept = (c for name, c in (self.stated | costs).items() if name not in removed)
            require_affordable(self.budget, min(kept, default=0))

    def change(self, change: ArmChange) -> None:
        for name in (*change.removed, *(change.costs or ())):
            self.stated.pop(name, None)
            self.reported.pop(name, None)
        self.stated |= change.costs or {}

    def report(self, name: Arm, cost: float) -> None:
        """A stated cost counts as the first report."""
        mean, count = self.reported.pop(name, (self.stated.get(name, 0), int(name in self.stated)))
        count = min(count + 1, MEMORY)
        self.reported[name] = mean + (cost - mean) / count, count
        if len(self.reported) > MAX_ITEMS:  # arms that come with requests never end
            del self.reported[next(iter(self.reported))]

    def correct(self, excess: float) -> None:
        """A decision cost `excess` more than it was charged."""
        self.pacer.credit -= excess

    def compare(self, offer: ScoredOffer, left: np.ndarray) -> tuple[np.ndarray, HostAnswer]:
        """Those of the arms `left` that can be afforded, and an answer that counts their cost."""
        assert offer.costs is not None
        pacer, is_left = self.pacer, left[offer.scored]
        answer = offer.compare(is_left)
        costs, mask = (torch.from_numpy(x[None]) for x in (offer.costs[offer.scored], is_left))
        values = torch.zeros_like(costs)
        if answer.estimates is not None:
            scores, lows, highs = torch.from_numpy(answer.estimates[:, None])
            values = values_of(scores, lows, highs, mask)
        limit, worthwhile = pacer.narrow(values, costs, mask)
        if not torch.equal(worthwhile, mask):
            answer = offer.compare(worthwhile[0].numpy())
        return left & (offer.costs <= limit.item()), answer

    def charge(self, offer: ScoredOffer, place: int) -> None:
        assert offer.costs is not None
        self.pacer.charge(torch.from_numpy(offer.costs[place : place + 1]))

    def record(self, codec: ContextCodec) -> list[Any]:
        tables = [list(table.items()) for table in (self.stated, self.reported)]
        return [self.are_stated, *tables, pack_module(self.pacer, codec)]

    def restore(self, record: list[Any], codec: ContextCodec) -> None:
        self.are_stated, stated, reported, pacer = record
        self.stated, self.reported = dict(stated), {name: tuple(pair) for name, pair in reported}
        unpack_module(self.pacer, pacer, codec)
