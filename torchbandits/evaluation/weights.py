"""How much more often a target policy would have shown each row of a log than its own did."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits.data.logs import Log
from torchbandits.evaluation.targets import chance_of_logged, require_on_offer


class Weights(NamedTuple):
    """`[rows]` each. With conditional propensities, a weight is a product down the slate."""

    own: Tensor  # w
    above: Tensor  # the w of the slot above, or 1
    depth: Tensor  # how many slots lie in `above`

    @classmethod
    def of(cls, log: Log, target: Tensor) -> "Weights":
        own = chance_of_logged(log, target) / log.require_propensity()
        above, depth = torch.ones_like(own), torch.zeros_like(log.arm)
        if log.propensity_kind == "conditional" and log.slate is not None and log.slot is not None:
            so_far, depth = own.new_ones(int(log.slate.max()) + 1), log.slot
            for rows in depth.argsort().split(depth.bincount().tolist()):
                slates = log.slate[rows]
                above[rows] = so_far[slates]
                so_far[slates] *= own[rows]
        require_on_offer(log, target, above > 0)  # below a mismatch, the offer is another slate's
        return cls(above * own, above, depth)

    def mean_by_depth(self, values: Tensor) -> Tensor:
        """For each row, the mean of `values` over the rows that have as many factors in w."""
        return (self.depth.bincount(values) / self.depth.bincount())[self.depth]


def in_whole_slates(log: Log) -> Tensor:
    """Whether a row's slate has every slot down to its last, `[rows]`, as a product needs."""
    if log.propensity_kind != "conditional" or log.slate is None or log.slot is None:
        return torch.ones_like(log.arm, dtype=torch.bool)
    sizes = log.slate.bincount()
    last = torch.zeros_like(sizes).scatter_reduce(0, log.slate, log.slot, "amax")
    return (sizes == last + 1)[log.slate]


def by_slate(log: Log, terms: Tensor) -> Tensor:
    """Independent terms of the same mean, `[slates]`: the rows of a slate share their luck."""
    if log.slate is None:
        return terms
    sizes, mean = log.slate.bincount(), terms.mean()
    sums = log.slate.bincount(terms - mean)[sizes > 0]
    return mean + sums * len(sums) / len(terms)
