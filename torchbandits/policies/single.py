"""Policies of one agent: on one map, on all maps side by side, or on the true map."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.estimators import ECOLog
from torchbandits.policies.agents import AgentPolicy, Agents
from torchbandits.policies.base import NO_CHANCE
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration
from torchbandits.problem import FixedClicks, LastOffer, Layout, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change

MOST_SCORES = 2**24  # of arms in one call of `play_rounds`, which bounds the wait for Ctrl-C


class SingleAgent(AgentPolicy):
    """One agent on the map named `map`, or with None on all maps side by side.

    `map` may also hold an index for each run, `[runs]`.
    """

    tensors_only = True
    picked: Tensor
    gains: Tensor
    own_index: Tensor
    whole: Tensor

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        map: str | Tensor | None = None,
    ) -> None:
        super().__init__(problem)
        layout, self.map = problem.layout, map if isinstance(map, str) else None
        if isinstance(map, Tensor):
            picked, gains, prior_mean = layout.index[map], None, None
        elif map is None:
            picked, gains, prior_mean = _side_by_side(problem)
        else:
            picked, gains, prior_mean = _alone(problem, layout.position(str(map)))
        own = Layout.side_by_side(["agent"], [picked.shape[-1]])
        self.unchanged = layout.models == 1 and layout.index.equal(own.index)
        self.register_buffer("picked", picked % layout.columns, persistent=False)
        self.register_buffer("gains", gains, persistent=False)
        self.register_buffer("own_index", own.index, persistent=False)
        whole = torch.ones(problem.runs, 1, dtype=problem.dtype, device="cpu")
        self.register_buffer("whole", whole, persistent=False)
        self.agents = Agents(
            replace(problem, layout=own, prior_mean=prior_mean), estimator, exploration
        )
        self._joined = LastOffer[Offer]()

    def view(self, offer: Offer) -> Offer:
        """The offer as the agent sees it: one map."""
        return offer if self.unchanged else self._joined.derived(offer, self._join)

    def _join(self, offer: Offer) -> Offer:
        columns = offer.columns.take_along_dim(self.picked.unsqueeze(1), -1)
        columns = columns if self.gains is None else columns * self.gains
        return Offer(columns, self.own_index, offer.available)

    def following(self) -> Tensor:
        return self.whole

    def map_of(self, agent: int) -> str | None:
        names = self.problem.layout.names
        return names[0] if len(names) == 1 else self.map

    def reliance(self) -> Tensor:
        shares = super().reliance()
        if self.map is not None:
            shares.zero_()[:, self.problem.layout.position(self.map)] = 1
        return shares

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.agents.learn(self.view(offer), arm, reward)

    def play_rounds(
        self,
        clicks: FixedClicks,
        random: Randomness,
        regret: Tensor,
        most: int,
        held: Tensor | None,
    ) -> Tensor | None:
        """There is a kernel for the whole rounds of a UCB agent with ECOLog."""
        (offer, rates, best, theta, click_random), (block,) = clicks, self.agents.blocks
        estimator, (runs, arms, dim) = block.estimator, offer.columns.shape
        if not (type(self) is SingleAgent and self.unchanged and type(estimator) is ECOLog):
            return None
        fits = block.shape == (runs, 1) and offer.available is None
        fits = fits and estimator.theta.dtype == rates.dtype
        if not (fits and estimator.fuses() and block.fuses(offer, regret)):
            return None
        rounds = estimator.steps_ahead(min(most, -(-MOST_SCORES // (runs * arms))))
        belief, stretch = estimator.belief, kernels.stretch
        shown = map(kernels.array, (rates, best))
        draws = (each.uniform((rounds, runs), rates).numpy() for each in (random, click_random))
        game = stretch.Game(
            kernels.array(offer.columns), self.agents.laid_out(offer)[0], *shown, *draws
        )
        watch = stretch.Watch(kernels.array(theta), np.empty(0), np.empty(0, bool))
        if held is not None and estimator.certified and rounds > 1:
            distances = belief.squared_distance(theta.unsqueeze(1)).numpy().ravel()
            watch = watch._replace(distances=distances, held=held.numpy())
        totals = np.zeros((1 + rounds, runs))
        totals[0] = regret.numpy()
        learner = belief.views, estimator.rule.certificate(belief)
        work = rounds * runs * (arms * (dim**2 + 20) + 1000)
        kernels.in_threads(
            stretch.play, runs, work, block.kernel_agents(), learner, game, watch, totals
        )
        if np.isnan(totals[-1]).any():
            raise ValueError(NO_CHANCE)
        estimator.count_steps(rounds)
        self.rounds += rounds
        regret.numpy()[:] = totals[-1]
        return torch.from_numpy(totals[1:])

    def inherit(self, old: Self, change: Change) -> None:
        if change.maps.changes and self.map is None:
            raise ValueError(
                "this policy has one agent on all maps joined, so it cannot add or remove maps "
                "once it has started; use a policy that selects, or name one map in its options"
            )
        super().inherit(old, change)


class Oracle(SingleAgent):
    """The agent of each run's true map, `true_model`, `[runs]`."""

    tensors_only = True

    def __init__(
        self,
        problem: Problem,
        true_model: Tensor,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
    ) -> None:
        super().__init__(problem, estimator, exploration, true_model)


def _alone(problem: Problem, model: int) -> tuple[Tensor, None, Tensor | None]:
    width = int(problem.layout.widths[model])
    prior_mean = None if problem.prior_mean is None else problem.prior_mean[model, None, :, :width]
    return problem.layout.index[model, None, :width], None, prior_mean


def _side_by_side(problem: Problem) -> tuple[Tensor, Tensor, Tensor | None]:
    """The columns in use, `[1, used]`, the gain of each, and the prior mean over them.

    A column that m maps share acts as one column times √m. Dividing by √models gives the
    agent the prior spread of a single map.
    """
    layout = problem.layout
    real = layout.index >= 0
    picked, slot, copies = layout.index[real].unique(return_inverse=True, return_counts=True)
    gains = (copies / layout.models).sqrt().to(problem.dtype)
    if problem.prior_mean is None:
        return picked[None], gains, None
    entries = problem.prior_mean.transpose(0, 1)[:, real]
    summed = entries.new_zeros(problem.arms, len(picked)).index_add_(1, slot, entries)
    informed = problem.prior_mean.flatten(1).any(-1).sum().clamp_min(1)
    return picked[None], gains, (summed / informed / gains)[None]
