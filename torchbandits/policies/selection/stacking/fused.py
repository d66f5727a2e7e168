"""A round of stacking on NumPy views: one call to choose, and one to learn."""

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
        sums, limits = tally.views
        self.shares, self.overall = stack.views[0], sums[0]
        listed = kernels.lists.listed
        self.held = listed([(listed([block.views for block in blocks]), sums, stack.views, limits)])
        self.owners = stack.owners.numpy()
        self.follow_weights()
        self.shape = 6, len(self.overall), tally.by_arm.shape[-1]
        self._decide, self._teach = kernels.stack.decide, kernels.stack.teach

    def follow_weights(self) -> None:
        """Call this when q has changed."""
        self.leader = int(np.bincount(self.owners, self.shares[0, 0]).argmax())

    def choose(self, columns: ndarray, available: ndarray | None) -> ndarray:
        """Probabilities, scores, lows and highs, `[4, runs, arms]`."""
        out = np.zeros(self.shape)
        self._decide(self.held, columns, ALL_ARMS if available is None else available, False, out)
        return out[:4]

    def total(self, columns: ndarray) -> float:
        """The sum of the arms' means in the first run."""
        self._decide(self.held, columns, ALL_ARMS, True, out := np.zeros(self.shape))
        return sum(out[4, 0].tolist())

    def teach(self, columns: ndarray, lessons: ndarray) -> None:
        """`lessons`, `[rounds, 3, runs]`, hold arms and rewards, and are completed in place."""
        self._teach(self.held, columns, lessons)
