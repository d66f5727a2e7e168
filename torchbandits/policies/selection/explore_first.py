"""The paper's baselines that explore uniformly, fit one group lasso, and then trust it."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from torchbandits.checks import require_count
from torchbandits.policies.base import Policy, share_best
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration
from torchbandits.policies.selection.lasso_model import LassoModel
from torchbandits.policies.selection.schedules import Schedule
from torchbandits.policies.single import SingleAgent
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.reindexing import Change


class ExploreThenCommit(Policy):
    """`explore` uniform rounds, then always the lasso's best arm."""

    def __init__(
        self, problem: Problem, explore: int | None = None, penalty: Schedule | None = None
    ) -> None:
        super().__init__(problem)
        self.explore = self.default_rounds() if explore is None else explore
        require_count("explore", self.explore)
        self.model = LassoModel(problem, penalty)

    def default_rounds(self) -> int:
        if self.problem.horizon is None:
            raise ValueError("give the number of uniform rounds as explore=…, or a horizon")
        return max(1, self.problem.horizon // 10)

    def distribution(self, offer: Offer) -> Tensor:
        return self.uniform(offer) if self.rounds < self.explore else self.exploit(offer)

    def exploit(self, offer: Offer) -> Tensor:
        return share_best(self.model.predict(offer), offer)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        if self.rounds <= self.explore:
            self.model.append(offer, arm, reward)
        if self.rounds == self.explore:
            self.model.refit()

    def weights(self) -> Tensor:
        """Each map's share of the lasso's norm; equal while that is 0."""
        norms = self.model.lasso.norms
        norms = norms.where(norms.any(-1, keepdim=True), 1)
        return norms / norms.sum(-1, keepdim=True)

    def diagnostics(self) -> dict[str, Tensor]:
        return self.model.diagnostics()


class ExploreThenSelect(ExploreThenCommit):
    """The same start, then one agent on the columns of the maps in the lasso's support."""

    support: Tensor  # 1 at the selected columns, `[runs, columns]`

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        explore: int | None = None,
        penalty: Schedule | None = None,
    ) -> None:
        super().__init__(problem, explore, penalty)
        columns = problem.layout.columns
        joined = Layout.side_by_side(["support"], [columns])
        self.agent = SingleAgent(
            replace(problem, layout=joined, prior_mean=None), estimator, exploration
        )
        support = torch.zeros(problem.runs, columns, dtype=problem.dtype, device="cpu")
        self.register_buffer("support", support)

    def exploit(self, offer: Offer) -> Tensor:
        return self.agent.distribution(self._masked(offer.columns, offer.available))

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        super().learn(offer, arm, reward)
        if self.rounds > self.explore:
            self._teach(offer.played(arm), arm, reward)
        elif self.rounds == self.explore:
            chosen = (self.weights() > 0)[..., None].expand(-1, *offer.index.shape)
            columns = offer.index.flatten() % self.support.shape[-1]
            self.support.index_add_(1, columns, chosen.flatten(1).to(self.support)).clamp_max_(1)
            for past, past_arm, past_reward in self.model.rounds():
                self._teach(past.columns[:, 0], past_arm, past_reward)

    def inherit(self, old: Self, change: Change) -> None:
        if change.alters_columns:
            raise ValueError("ets selects its columns once, so it cannot add or remove maps later")
        super().inherit(old, change)

    def _teach(self, columns: Tensor, arm: Tensor, reward: Tensor) -> None:
        self.agent.learn(
            self._masked(columns[:, None].to(self.support)), arm, reward.to(self.support)
        )

    def _masked(self, columns: Tensor, available: Tensor | None = None) -> Offer:
        return Offer(columns * self.support[:, None], self.agent.own_index, available)
