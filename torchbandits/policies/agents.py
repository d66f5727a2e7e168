"""An agent is an estimator and an exploration rule. There is one for each run and map."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torchbandits.compiling import compiled
from torchbandits.estimators import Forecast, Ridge
from torchbandits.estimators.gaussian import Where
from torchbandits.memory import require_memory
from torchbandits.policies.base import mark_best
from torchbandits.policies.defaults import EstimatorFactory, default_estimator, with_defaults
from torchbandits.policies.exploration import UCB, Exploration, Greedy
from torchbandits.policies.tiles import agents_per_tile, tiles
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import Randomness

Statistic = Callable[[Offer, Where], Tensor]  # `[*agents, size]`, for the agents at `where`

SCRATCH_COPIES = 4  # tensors of one number for each arm that scoring an agent holds at once


class Agents(nn.Module):
    """Agents along `[runs, models]`. A `where` picks some: two slices, or two index vectors."""

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
    ) -> None:
        super().__init__()
        self.problem, self.shape = problem, (problem.runs, problem.layout.models)
        require_memory("{:,} runs of {:,} maps".format(*self.shape), _bytes_needed(problem))
        self.estimator = (estimator or default_estimator)(problem)
        self.exploration = with_defaults(exploration, problem, self.estimator)
        self.random = Randomness(problem.seed, "exploration")

    def features(self, offer: Offer, where: Where) -> Tensor:
        """`[*agents, arms or 1, width]`, with axes of 1 where agents see the same."""
        if not where:
            return offer.features
        runs, models = where
        if len(offer.features) == 1:
            runs = slice(None) if isinstance(runs, slice) else 0
        return offer.features[runs, models]

    def plays(self, offer: Offer, where: Where = ()) -> Tensor:
        """Each agent's distribution p_j over the arms, `[*agents, arms]`."""
        available = offer.available
        if available is not None and where:
            available = available[where[0]]
        return self._best_shares(self.features(offer, where), available, where)

    def compile_rounds(self) -> None:
        """Compile the update, and the scoring where it is the same work every round."""
        self.estimator.compile_step()
        if self._sole_tile and isinstance(self.exploration, UCB | Greedy):
            self._best_shares = compiled(self._best_shares)  # type: ignore[method-assign]

    def _best_shares(self, x: Tensor, available: Tensor | None, where: Where) -> Tensor:
        scores = self.exploration(self.estimator, x, where, self.random)
        best = mark_best(scores, available)
        shares = best.div_(best.sum(-1, keepdim=True))
        return shares.squeeze(-2) if shares.shape[-2] == 1 else shares.mean(-2)

    def tiles(self) -> Iterator[tuple[slice, slice]]:
        """All agents, in blocks whose scores fit the memory budget."""
        return tiles(*self.shape, self._tile_size(copied=0))

    def sole_plays(self, offer: Offer) -> Tensor:
        """With one map there is nothing to mix: its agent's distribution, `[runs, arms]`."""
        if self._sole_tile:
            return self.plays(offer).squeeze(1)
        return torch.cat([self.plays(offer, where).squeeze(1) for where in self.tiles()])

    @property
    def _sole_tile(self) -> bool:
        """Whether there is one map, and all its runs fit the memory budget."""
        runs, models = self.shape
        return models == 1 and (runs == 1 or runs <= self._tile_size(copied=0))

    def average(self, statistic: Statistic, offer: Offer, weights: Tensor) -> Tensor:
        """Σ_j weights_j·statistic_j, `[runs, size]`. On a CPU, agents of weight 0 do no work."""
        total = None
        for where in self._holding(weights):
            values, share = statistic(offer, where), weights[where]
            if total is None:
                total = values.new_zeros(len(weights), values.shape[-1])
            if isinstance(where[0], slice):
                total[where[0]] += (share.unsqueeze(-2) @ values).squeeze(-2)
            else:
                total.index_add_(0, where[0], values.mul_(share.unsqueeze(-1)))
        assert total is not None
        return total

    def learn(
        self, offer: Offer, arm: Tensor, reward: Tensor, active: Tensor | None = None
    ) -> Forecast:
        """Teach every agent, or those `active`. Returns their forecasts, `[runs, models]`."""
        if not self.problem.per_arm:
            x = offer.played(arm)[:, offer.index]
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

    def _holding(self, weights: Tensor) -> Iterator[Where]:
        """Groups of agents that cover all the weight."""
        if not weights.is_cpu:  # finding the others would wait for the device
            yield from self.tiles()
            return
        runs, models = weights.nonzero(as_tuple=True)
        factor = self.estimator.belief.factor
        size = self._tile_size(copied=factor[0, 0].numel())
        if 2 * len(runs) > weights.numel():
            yield from self.tiles()
        elif size < 64:  # large agents are cheaper to visit one by one than to copy
            for run, model in zip(runs.tolist(), models.tolist(), strict=True):
                yield slice(run, run + 1), slice(model, model + 1)
        else:
            yield from zip(runs.split(size), models.split(size), strict=True)

    def _tile_size(self, copied: int) -> int:
        theta, arms = self.estimator.theta, self.problem.arms
        depth = max(min(theta.shape[-1], 64), getattr(self.exploration, "draws", 1), SCRATCH_COPIES)
        return agents_per_tile((arms * depth + copied) * theta.element_size(), theta.device)


def _bytes_needed(problem: Problem) -> int:
    """The agents' largest state, with the copies that an update makes, and the features."""
    layout, width = problem.layout, problem.layout.width
    if problem.per_arm:
        rows = min(width, problem.horizon or 0) + 1
        each = (problem.arms + 2) * rows * width
    else:
        each = 2 * width * width + 8 * width
    features = width * (problem.runs if problem.per_arm else problem.arms)
    return layout.models * ((each + 16) * problem.runs + features) * problem.dtype.itemsize
