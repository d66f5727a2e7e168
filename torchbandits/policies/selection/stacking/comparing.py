"""Stacking's rule over items that have no place of their own in the policy."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels
from torchbandits.kernels import constants as c
from torchbandits.policies.base import HostAnswer, Records
from torchbandits.policies.selection.stacking import rule
from torchbandits.policies.selection.stacking.agents import StackedAgents
from torchbandits.policies.selection.stacking.tally import Tally


class ItemComparison:
    """Any number of items, `columns` being `[1, items, columns]`. All were taught as arm 0.

    An item's own record stands in for what the policy keeps of an arm.
    """

    def __init__(
        self,
        agents: StackedAgents,
        shares: Tensor,
        tally: Tally,
        columns: Tensor,
        records: Records,
        leader: str,
    ) -> None:
        found, level = shares.new_zeros(2, 1, columns.shape[1]), shares.new_zeros(2, 1, agents.arms)
        no_context, *others = agents.blocks
        no_context.score(columns[:, :1], shares, tally.limits, level)
        weighted = shares[0, 0].tolist()
        for block in others:
            if any(weighted[block.agents]):
                block.score(columns, shares, tally.limits, found)
        self.found, self.tally = (found + level[..., :1]).cpu().numpy(), tally
        self.leader = leader
        self.found[1] = np.sqrt(self.found[1] ** 2 + records.variances)
        self.by_arm = np.zeros((1, tally.by_arm.shape[1], columns.shape[1]))
        self.by_arm[0, c.PULLS], self.by_arm[0, c.WINS] = records.counts, records.wins

    def __call__(self, available: ndarray) -> HostAnswer:
        found = self._choose(available)
        return HostAnswer(found[0, 0], found[1:, 0], False, self.leader)

    def _choose(self, available: ndarray) -> ndarray:
        """Probabilities, scores, lows and highs, `[4, 1, items]`."""
        tally = self.tally
        if kernels.applies(tally.overall):
            overall, _, facts = tally.views[0]
            out = np.empty((4, *self.found.shape[1:]))
            kernels.tally.choose((overall, self.by_arm, facts), self.found, available[None], out)
            return out
        by_arm, found, mask = (
            torch.from_numpy(part).to(tally.overall.device)
            for part in (self.by_arm, self.found, available[None])
        )
        shared = {name: getattr(tally, name) for name in ("overall", "known", "noise")}
        stand_in: Any = SimpleNamespace(by_arm=by_arm, **shared)
        return rule.choose(stand_in, found, mask).cpu().numpy()
