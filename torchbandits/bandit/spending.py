"""What the arms are expected to cost, and the budget that holds their mean."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from torchbandits.bandit.inputs import Arm, ArmChange, unknown
from torchbandits.checks import require_affordable
from torchbandits.limits import MAX_ITEMS
from torchbandits.policies.budget import Pacer
from torchbandits.state import restore, stored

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

    def report_logged(self, costs: Iterable[tuple[Arm, float | None]]) -> None:
        """These are not charged to the budget, and leave alone a cost that was only stated."""
        fixed = self.stated.keys() - self.reported.keys()
        for name, cost in costs:
            if cost is not None and name not in fixed:
                self.report(name, cost)

    def correct(self, excess: float) -> None:
        """A decision cost `excess` more than it was charged."""
        self.pacer.credit -= excess

    def trial_pacer(self) -> Pacer:
        """A copy, for decisions that are not recorded yet."""
        pacer = copy.copy(self.pacer)
        pacer._buffers = {name: each.clone() for name, each in self.pacer.named_buffers()}
        return pacer

    def record(self) -> dict[str, Any]:
        tables = {"stated": list(self.stated.items()), "reported": list(self.reported.items())}
        return tables | {"are_stated": self.are_stated, "pacer": pacer_record(self.pacer)}

    def restore(self, record: dict[str, Any]) -> None:
        self.are_stated, self.stated = record["are_stated"], dict(record["stated"])
        self.reported = {name: tuple(pair) for name, pair in record["reported"]}
        self.pacer = self.pacer_of(record["pacer"])

    def pacer_of(self, record: dict[str, Any]) -> Pacer:
        pacer = self.trial_pacer()
        restore(pacer, {key: torch.from_numpy(np.array(value)) for key, value in record.items()})
        return pacer


def pacer_record(pacer: Pacer) -> dict[str, Any]:
    return {name: tensor.tolist() for name, tensor in stored(pacer).items()}
