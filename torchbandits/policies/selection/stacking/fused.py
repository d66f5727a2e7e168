"""A round of stacking on NumPy views: a call for each block to score, and one to learn."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from torchbandits import kernels
from torchbandits.estimators.processes import Processes
from torchbandits.policies.selection.stacking.tally import Tally
from torchbandits.policies.selection.stacking.weights import Weights

ALL_ARMS = np.empty((0, 0), bool)


class FusedRound:
    """Holds until a buffer is replaced. `columns` are as in an `Offer`."""

    def __init__(self, blocks: Sequence[Processes], tally: Tally, stack: Weights) -> None:
        (self.tally, self.limits), self.stack = tally.views, stack.views
        self.shares, self.overall = self.stack[0], self.tally[0]
        self.blocks = kernels.stack.listed([block.views for block in blocks])
        self.agents = [(block.agents, block.views) for block in blocks]
        self.owners = stack.owners.numpy()
        self.follow_weights()
        self.shape = 2, len(self.overall), tally.by_arm.shape[-1]
        self.forecasts = np.empty_like(self.shares)
        self.processes, self.rule, self.rounds = kernels.processes, kernels.tally, kernels.stack

    def follow_weights(self) -> None:
        """Call this when q has changed."""
        weighs = self.shares[0].any(0).tolist()
        self.weighted = [views for agents, views in self.agents if any(weighs[agents])]
        self.means_only = self.shares * [[[1]], [[0]]]
        self.leader = int(np.bincount(self.owners, self.shares[0, 0]).argmax())

    def predict(self, columns: ndarray, shares: ndarray) -> ndarray:
        found = np.zeros(self.shape)
        for state, form in self.weighted:
            self.processes.score(state, form, columns, shares, self.limits, found)
        return found

    def choose(self, columns: ndarray, available: ndarray | None) -> ndarray:
        found = self.predict(columns, self.shares)
        return self.rule.choose(self.tally, found, ALL_ARMS if available is None else available)

    def total(self, columns: ndarray) -> float:
        """The sum of the arms' means in the first run."""
        return sum(self.predict(columns, self.means_only)[0, 0].tolist())

    def teach(self, columns: ndarray, lessons: ndarray) -> None:
        """`lessons`, `[rounds, 3, runs]`, hold arms and rewards, and are completed in place."""
        state = self.blocks, self.tally, self.stack, self.limits
        self.rounds.teach(*state, columns, lessons, self.forecasts)
