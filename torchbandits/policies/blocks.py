"""Agents of one kind on maps of one width, as one batch of estimators."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.compiler import is_compiling

from torchbandits import kernels
from torchbandits.checks import require_positive
from torchbandits.estimators import Forecast, OnlineEstimator, Ridge
from torchbandits.estimators.gaussian import MOST_SHARED_DIM, Where
from torchbandits.policies.base import mark_best
from torchbandits.policies.defaults import EstimatorFactory, agent_parts
from torchbandits.policies.exploration import UCB, Exploration, Greedy
from torchbandits.problem import LastOffer, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.state import Composite, Tensors, restore_by_name, stored_by_name

Statistic = Callable[["Block", Offer, Where], Tensor]  # `[*agents, size]`, for those at `where`

SCRATCH_COPIES = 4  # tensors of one number for each arm that scoring an agent holds at once
NO_RUNS = np.zeros((0, 0))
# A CPU is fastest on tiles that stay in its cache, and a GPU on few large ones.
TILE_MEGABYTES = {"cpu": 8.0, "accelerator": 2048.0}

_megabytes: float | None = None


def set_budget(megabytes: float | None) -> None:
    """Limit the scratch memory of one tile, for this process. None picks by device."""
    global _megabytes
    if megabytes is not None:
        require_positive("tile_megabytes", megabytes)
    _megabytes = megabytes


@dataclass(frozen=True)
class AgentKind:
    """An agent of this kind stands on each of `maps`, or with None on every map.

    An estimator or an exploration rule that is None is the policy's own.
    """

    estimator: EstimatorFactory | None = None
    exploration: Exploration | None = None
    maps: Sequence[str] | None = None


class Block(Composite):
    """Agents along `[runs, models]`. A `where` picks some: two slices, or two index vectors.

    `problem` has this block's maps alone, and `members` says where its agents stand among all of
    a policy's. Methods take the offer that `view` returns.
    """

    index: Tensor
    positions: Tensor

    def __init__(self, problem: Problem, kind: AgentKind, places: Sequence[int]) -> None:
        super().__init__()
        self.problem, self.shape = problem, (problem.runs, problem.layout.models)
        self.estimator, self.exploration = agent_parts(problem, kind.estimator, kind.exploration)
        self.members, self.bytes_to_come = list(places), bytes_needed(problem)
        self.register_buffer("index", problem.layout.index, persistent=False)
        self.register_buffer("positions", torch.tensor(places, device="cpu"), persistent=False)
        self.columns_of_maps = kernels.array(problem.layout.index % problem.layout.columns)
        self._narrowed = LastOffer[Offer]()

    def places(self, models: slice = slice(None)) -> slice | Tensor:
        """Where some of these agents stand among all: a slice if the block's are adjacent."""
        first, count = self.members[0], len(self.members)
        if self.members[-1] - first >= count:
            return self.positions[models]
        start, stop, _ = models.indices(count)
        return slice(first + start, first + stop)

    def view(self, offer: Offer) -> Offer:
        """The offer with this block's maps alone. It is kept, so features are gathered once."""
        return self._narrowed.derived(offer, self._narrow)

    def features(self, offer: Offer, where: Where) -> Tensor:
        """`[*agents, arms or 1, width]`, with axes of 1 where agents see the same."""
        if not where:
            return offer.features
        runs, models = where
        if len(offer.features) == 1:
            runs = slice(None) if isinstance(runs, slice) else 0
        return offer.features[runs, models]

    def plays(self, offer: Offer, where: Where, random: Randomness) -> Tensor:
        """Each agent's distribution p_j over the arms, `[*agents, arms]`."""
        available = offer.available
        if available is not None and where:
            available = available[where[0]]
        x = self.features(offer, where)
        best = mark_best(self.exploration(self.estimator, x, where, random), available)
        shares = best.div_(best.sum(-1, keepdim=True))
        return shares.squeeze(-2) if shares.shape[-2] == 1 else shares.mean(-2)

    def tiles(self) -> Iterator[tuple[slice, slice]]:
        """All agents, in groups whose scores fit the memory budget."""
        (runs, models), size = self.shape, self._tile_size(copied=0)
        height = min(runs, size)  # runs that share a map's features stay together
        for run in range(0, runs, height):
            for model in range(0, models, size // height):
                yield slice(run, run + height), slice(model, model + size // height)

    @property
    def fits_one_tile(self) -> bool:
        agents = self.shape[0] * self.shape[1]
        return agents == 1 or agents <= self._tile_size(copied=0)

    def holding(self, weights: Tensor) -> Iterator[Where]:
        """Groups of agents that cover all of `weights`, `[runs, models]`, that are not 0."""
        if not weights.is_cpu or is_compiling():  # finding the others would wait for the values
            yield from self.tiles()
            return
        runs, models = weights.nonzero(as_tuple=True)
        if 2 * len(runs) > weights.numel():
            yield from self.tiles()
        elif len(runs):
            size = self._tile_size(copied=self.estimator.belief.factor[0, 0].numel())
            if size >= 64:
                yield from zip(runs.split(size), models.split(size), strict=True)
            else:  # large agents are cheaper to visit one by one than to copy
                for run, model in zip(runs.tolist(), models.tolist(), strict=True):
                    yield slice(run, run + 1), slice(model, model + 1)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor, active: Tensor | None) -> Forecast:
        """Teach every agent, or those `active`. Returns their forecasts, `[runs, models]`."""
        if not self.problem.per_arm:
            x = self._played(offer, arm)
            return self.estimator.learn(x, reward.unsqueeze(1), None, active)
        x = offer.features.squeeze(2).expand(*self.shape, -1)
        arm, reward = arm.unsqueeze(1), reward.unsqueeze(1)
        if not (self.problem.exclusive and isinstance(self.estimator, Ridge)):
            return self.estimator.learn(x, reward, arm, active)
        # Exactly one arm is right, so a right answer also says that the others were wrong.
        # Only zeros are found that way, which biases the others, so together they count as one.
        played = torch.arange(self.problem.arms, device=arm.device) == arm[..., None]
        known = torch.where(played, 1, reward[..., None] / max(self.problem.arms - 1, 1))
        known = known.expand(*self.shape, -1) if active is None else known * active[..., None]
        forecast = self.estimator.learn(x, played * reward[..., None], None, known)
        return Forecast(*((part * played).sum(-1) for part in forecast))

    def fuses(self, offer: Offer, weights: Tensor) -> bool:
        """Whether `kernels.mixture` plays what `plays` does: narrow UCB or greedy agents."""
        estimator, rule = self.estimator, self.exploration
        if self.problem.per_arm or type(rule) not in (UCB, Greedy):
            return False
        plays_radius = type(estimator).add_bonus is OnlineEstimator.add_bonus
        if getattr(rule, "bonus", 0) is None and not plays_radius:
            return False
        narrow = estimator.dim <= MOST_SHARED_DIM and estimator.batch_shape == self.shape
        return narrow and estimator.belief.fuses(offer.columns, offer.available, weights)

    def kernel_agents(self, bonus: float | None = None) -> Any:
        """As `kernels.mixture` takes them: views, which follow what they learn."""
        views = self.estimator.belief.views
        bonus = getattr(self.exploration, "bonus", 0.0) if bonus is None else bonus
        squares = self.estimator.squared_radius() if bonus is None else bonus**2
        squares = np.ascontiguousarray(squares, np.float64).reshape(-1)
        return kernels.mixture.Agents(views.mean, views.factor, self.columns_of_maps, squares)

    def mix_fused(
        self,
        offer: tuple[ndarray, ndarray],
        weights: Tensor,
        rate: float | None = None,
        estimates: Tensor | None = None,
    ) -> tuple[Tensor, ndarray]:
        """`kernels.mixture.mix` on a laid out offer, with the `weights` of all agents.

        With a `rate` it takes the softmax. Returns the mixture, `[runs, arms]`, and its log mass.
        """
        agents, runs, arms = self.kernel_agents(), self.shape[0], offer[1].shape[1]
        every, places, dtype = weights.numpy(), self.places(), agents.mean.dtype
        own = np.ascontiguousarray(every[:, places], np.float64)
        paid = np.ascontiguousarray(NO_RUNS if estimates is None else estimates.numpy(), dtype)
        if own.shape != self.shape or paid.shape not in (NO_RUNS.shape, (runs, arms)):
            raise ValueError(f"weights and estimates do not fit {list(self.shape)} agents")
        out, log_mass = np.zeros((runs, arms), dtype), np.empty((0 if rate is None else runs, 1))
        arguments = agents, offer, own, (float(rate or 0), paid, log_mass), out
        work = own.size * arms * (self.estimator.dim**2 + 20)
        kernels.in_threads(kernels.mixture.mix, runs, work, *arguments)
        if estimates is not None:
            every[:, places] = own
        return torch.from_numpy(out), log_mass

    def stored(self) -> Tensors:
        return {
            key.removeprefix("estimator/"): value for key, value in stored_by_name(self).items()
        }

    def restore(self, tensors: Tensors) -> None:
        owners = {key: "" if key.startswith("exploration/") else "estimator/" for key in tensors}
        restore_by_name(self, {owner + key: tensors[key] for key, owner in owners.items()})

    def _narrow(self, offer: Offer) -> Offer:
        return Offer(offer.columns, self.index, offer.available)

    def _played(self, offer: Offer, arm: Tensor) -> Tensor:
        """Each agent's features of the arm played, `[runs, models, width]`."""
        (runs, _), (offers, _, width) = self.shape, offer.columns.shape
        fits = offers in (1, runs) and width == self.problem.layout.columns and arm.shape == (runs,)
        if fits and kernels.applies(offer.columns, arm) and offer.columns.is_contiguous():
            columns, index = offer.columns.numpy(), self.columns_of_maps
            x = np.empty((runs, index.size), columns.dtype)
            if kernels.drawing.gather(columns, index.ravel(), kernels.array(arm), x):
                return torch.from_numpy(x.reshape(runs, *index.shape))
        places = arm.view(-1, 1, 1, 1).expand(*self.shape, 1, offer.index.shape[1])
        if offer.columns.shape[1] == 1:  # it holds the played arm alone
            return offer.features[:, :, 0].expand(*self.shape, -1)
        return offer.features.expand(runs, -1, -1, -1).gather(2, places).squeeze(2)

    def _tile_size(self, copied: int) -> int:
        theta, arms = self.estimator.theta, self.problem.arms
        depth = max(min(theta.shape[-1], 64), getattr(self.exploration, "draws", 1), SCRATCH_COPIES)
        megabytes = _megabytes or TILE_MEGABYTES["cpu" if theta.is_cpu else "accelerator"]
        return max(1, int(megabytes * 2**20) // ((arms * depth + copied) * theta.element_size()))


def bytes_needed(problem: Problem) -> int:
    """A block's largest state, with the copies that an update makes, and its features."""
    layout, width = problem.layout, problem.layout.width
    if problem.per_arm:
        rows = min(width, problem.horizon or 0) + 1
        each = (problem.arms + 2) * rows * width
    else:
        each = 2 * width * width + 8 * width
    features = width * (problem.runs if problem.per_arm else problem.arms)
    return layout.models * ((each + 16) * problem.runs + features) * problem.dtype.itemsize
