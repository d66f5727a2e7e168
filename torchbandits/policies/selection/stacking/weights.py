"""The weights q that make the mixture of the agents' predictions err least."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits.reindexing import Reindex
from torchbandits.state import Viewed

MOST_MEMBERS = 48  # agents that are stacked, among those of least error
LEADERS = 2  # agents whose spreads are found
RIDGE = 2.0  # toward equal weights, in rewards
FADING = 1.0  # the error of round s counts in round t as (s/t) to this power
KEPT_AFTER_CHANGE = 0.05


class Weights(Viewed):
    """q minimises qᵀ(EᵀE + ridge·I)q on the simplex. E holds errors made before learning.

    The first agent, which has no context, is always among the `members` that are stacked.
    """

    precise = ("shares", "products", "losses")
    owners: Tensor  # the map of each agent
    shares: Tensor  # q, and q over the leaders alone, `[2, runs, agents]`
    members: Tensor  # `[runs, members]`
    products: Tensor  # EᵀE, `[runs, members, members]`
    losses: Tensor  # each agent's sum of squared errors, `[runs, agents]`

    def __init__(self, runs: int, owners: list[int]) -> None:
        super().__init__()
        agents = len(owners)
        self.register_buffer("owners", torch.tensor(owners, device="cpu"), persistent=False)
        like, count = torch.empty(0, dtype=torch.float64, device="cpu"), min(agents, MOST_MEMBERS)
        self.register_buffer("shares", like.new_zeros(2, runs, agents))
        self.register_buffer("members", torch.arange(count, device="cpu").repeat(runs, 1))
        self.register_buffer("products", like.new_zeros(runs, count, count))
        self.register_buffer("losses", like.new_zeros(runs, agents))
        self.reset()

    @cached_property
    def views(self) -> Any:
        return tuple(part.numpy() for part in self._parts)

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        return self.shares, self.members, self.products, self.losses

    def by_owner(self, count: int) -> Tensor:
        """q summed over the agents of each map, `[runs, count]`."""
        weights = self.shares[0]
        total = weights.new_zeros(count, len(weights))
        return total.index_put_((self.owners,), weights.T, accumulate=True).T

    def reset(self) -> None:
        for part in self.shares, self.products, self.losses:
            part.zero_()
        self.shares[0].scatter_(-1, self.members, 1 / self.members.shape[1])
        leaders = self.members[:, :LEADERS]
        self.shares[1].scatter_(-1, leaders, 1 / leaders.shape[1])

    def record(self, errors: Tensor) -> None:
        """`[runs, agents]`"""
        own = errors.gather(-1, self.members)
        self.losses.add_(errors.square())
        self.products.add_(own.unsqueeze(-1) * own.unsqueeze(-2))

    def forget(self, runs: Tensor) -> None:
        self.products[runs] *= KEPT_AFTER_CHANGE
        self.losses[runs] *= KEPT_AFTER_CHANGE

    def refit(self, noise: list[float], fading: float = 1.0) -> None:
        """Solve for q on the host, as the problems are small and their steps depend on the data."""
        arrays = shares, members, products, losses = [part.cpu().numpy() for part in self._parts]
        for run, deviation in enumerate(noise):
            if losses.shape[1] > MOST_MEMBERS:
                chosen = _best_agents(losses[run])
                products[run] = _products_of(chosen, members[run], products[run], losses[run])
                members[run] = chosen
            start = shares[0, run, members[run]]
            weights = least_on_simplex(products[run], RIDGE * deviation**2, start)
            # Agents that have predicted alike tie, and rounding errors must not decide among them.
            leaders = np.argsort(-weights.round(6), kind="stable")[:LEADERS]
            shares[:, run] = 0
            shares[0, run, members[run]] = weights
            shares[1, run, members[run, leaders]] = weights[leaders] / weights[leaders].sum()
        products *= fading**FADING
        losses *= fading**FADING
        if not self.shares.is_cpu:
            for part, array in zip(self._parts, arrays, strict=True):
                part.copy_(torch.from_numpy(array))

    def take_over(self, old: Self, agents: Reindex) -> None:
        """A new agent starts as if it had made the errors of the best one. Call `refit` next."""
        places = np.full(agents.before, -1)
        places[agents.source] = agents.target
        _, members, products, losses = (part.cpu().numpy() for part in old._parts)
        for run, kept in enumerate(places[members] >= 0):
            known = np.full(agents.after, losses[run, agents.source].min())
            known[agents.target] = losses[run, agents.source]
            chosen, before = _best_agents(known), places[members[run, kept]]
            found = _products_of(chosen, before, products[run][np.ix_(kept, kept)], known)
            for part, values in zip(self._parts[1:], (chosen, found, known), strict=True):
                part[run] = torch.from_numpy(values)


def _best_agents(losses: ndarray) -> ndarray:
    others = np.argsort(losses[1:], kind="stable")[: MOST_MEMBERS - 1]
    return np.append(0, np.sort(others) + 1)


def _products_of(chosen: ndarray, members: ndarray, products: ndarray, losses: ndarray) -> ndarray:
    """EᵀE of the `chosen` agents, given that of `members`.

    A newcomer's errors are taken to be the best member's: shrunk if its loss is less, and else with
    independent ones added.
    """
    matches, best = chosen[:, None] == members, losses[members].argmin()
    known = matches.any(1)
    like = np.where(known, matches.argmax(1), best)
    ratios = np.sqrt(losses[chosen] / max(products[best, best], 1e-300)).clip(max=1)
    scales = np.where(known, 1, ratios)
    found = products[np.ix_(like, like)] * np.outer(scales, scales)
    return found + np.diag(np.where(known, 0, losses[chosen] - found.diagonal()).clip(min=0))


def least_on_simplex(products: ndarray, ridge: float, start: ndarray) -> ndarray:
    """The q ≥ 0 of sum 1 with the least qᵀ(products + ridge·I)q, by active sets from `start`."""
    count = len(start)
    size = products.diagonal().min() + ridge or products.diagonal().max() or 1.0
    matrix = products / size
    matrix.flat[:: count + 1] += ridge / size + 1e-9 * np.maximum(matrix.diagonal(), 1)
    weights = start / start.sum() if start.any() else np.full(count, 1 / count)
    free = weights > 0
    for _ in range(4 * count):
        target = np.zeros(count)
        target[free] = np.linalg.solve(matrix[free][:, free], np.ones(free.sum()))
        target /= target.sum()
        if (blocked := np.flatnonzero(target < 0)).size:
            reach = weights[blocked] / (weights[blocked] - target[blocked])
            weights = (weights + reach.min() * (target - weights)).clip(min=0)
            leaving = blocked[reach.argmin()]
            weights[leaving], free[leaving] = 0, False
            continue
        weights, slopes = target, matrix @ target
        joining = np.where(free, np.inf, slopes).argmin()
        if free[joining] or slopes[joining] >= (1 - 1e-10) * (weights @ slopes):
            break
        free[joining] = True
    return weights / weights.sum()
