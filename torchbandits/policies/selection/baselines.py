"""The selectors that ALEXP is compared with: Corral, ED²RB, and two that explore first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_count, require_positive
from torchbandits.policies.agents import AgentKind
from torchbandits.policies.base import Policy, draw, share_best
from torchbandits.policies.defaults import EstimatorFactory, is_data
from torchbandits.policies.exploration import Exploration
from torchbandits.policies.selection.base import Selector
from torchbandits.policies.selection.lasso_model import LassoModel, Schedule
from torchbandits.policies.single import SingleAgent
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change

NEWTON_STEPS = 20


@dataclass(frozen=True)
class Defaults:
    """The papers' settings."""

    share: bool = False  # whether every agent learns every reward
    rate: float = 1.0  # Corral's
    confidence: float = 1.0  # ED²RB's
    least_regret: float = 1.0  # d_min: ED²RB assumes a regret of at least d_min·√n in n rounds


# On data, M agents that learn apart need M times the rewards, and bounds that are sized for the
# worst case never tell them apart.
ON_DATA = Defaults(share=True, rate=10.0, confidence=0.03, least_regret=0.1)


def _settings(problem: Problem, **given: Any) -> Defaults:
    """Those that are given, and in place of None the defaults for this kind of problem."""
    defaults = problem.recipe.resolve("baselines", ON_DATA if is_data(problem) else Defaults())
    settings = replace(defaults, **{key: each for key, each in given.items() if each is not None})
    require_positive("rate", settings.rate)
    require_positive("confidence", settings.confidence)
    if not isinstance(settings.share, bool):
        raise ValueError(f"share must be true or false, not {settings.share!r:.60}")
    return settings


class Corral(Selector):
    """Weighs the agents by mirror descent on the rewards that they earn.

    Corral (Agarwal et al., 2017). One of M agents is drawn from p̄ = (1 − 1/T)·p + 1/(TM), and only
    it learns. Its loss, divided by p̄_j, takes a log-barrier step. The step size starts at
    `rate`·√(M/T), and grows each time that the agent's share halves.

    With `share`, every agent learns every reward, and its loss is weighted by its own chance of
    the arm over the mixture's. None takes the default for the kind of problem. Each reward must
    come before the next choice, since it is weighted by the present p̄.
    """

    needs_each_reward = True
    launches = 315  # operators in a round on a GPU, for `device=auto`
    precise = ("shares", "rates", "thresholds")
    shares: Tensor  # p, `[runs, agents]`
    rates: Tensor  # η
    thresholds: Tensor  # ρ

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        rate: float | None = None,
        agents: Sequence[AgentKind] | None = None,
        share: bool | None = None,
    ) -> None:
        settings = _settings(problem, rate=rate, share=share)
        if problem.horizon is None:
            raise ValueError("corral needs to know the horizon; evidence and alexp do not")
        super().__init__(problem, estimator, exploration, agents)
        models, self.horizon = self.agents.shape[1], max(problem.horizon, 2)
        self.share, rate = settings.share, settings.rate
        self.random = Randomness(problem.seed, "corral")
        self.register_buffer("shares", self.per_agent(1 / models))
        self.register_buffer("rates", self.per_agent(rate * math.sqrt(models / self.horizon)))
        self.register_buffer("thresholds", self.per_agent(2.0 * models))

    def agent_weights(self) -> Tensor:
        return self._smoothed().to(self.unvisited.dtype)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        smoothed = self._smoothed()
        followed = self._followed(offer, arm, smoothed)
        if not self.share:
            agents = torch.arange(smoothed.shape[-1], device=arm.device)
            followed = agents == draw(followed, self.random).unsqueeze(-1)
        self.agents.learn(offer, arm, reward, None if self.share else followed)
        losses = followed * self._loss(reward)[:, None] / smoothed
        self.shares.copy_(barrier_step(self.shares, self.rates, losses))
        inverse = 1 / self._smoothed()
        starved = inverse > self.thresholds
        self.thresholds.copy_(torch.where(starved, 2 * inverse, self.thresholds))
        self.rates.mul_(math.exp(1 / math.log(self.horizon)) ** starved.double())

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        self.shares[:, newcomers] = self.shares[:, veterans].amax(-1, keepdim=True)
        self.shares /= self.shares.sum(-1, keepdim=True)

    def _smoothed(self) -> Tensor:
        """p̄"""
        return self.shares * (1 - 1 / self.horizon) + 1 / (self.horizon * self.shares.shape[-1])

    def _followed(self, offer: Offer, arm: Tensor, smoothed: Tensor) -> Tensor:
        """The chance that each agent was the one followed, given the arm, `[runs, agents]`.

        Drawing the agent from it has the same law as drawing the arm given the agent. Where no
        agent would have played the arm, it is p̄.
        """
        chances = torch.empty_like(smoothed)
        for runs, agents, plays in self.agents.all_plays(offer):
            played = plays.take_along_dim(arm[runs, None, None], -1).squeeze(-1)
            chances[runs, agents] = played.to(chances)
        joint = smoothed * (chances + 1e-12)
        return joint / joint.sum(-1, keepdim=True)

    def _loss(self, reward: Tensor) -> Tensor:
        """On [0, 1]. Real rewards are taken to lie within ±S."""
        if self.problem.reward == "binary":
            return 1 - reward
        return ((1 - reward / (self.problem.norm_bound or 1.0)) / 2).clamp(0, 1)


def barrier_step(shares: Tensor, rates: Tensor, losses: Tensor) -> Tensor:
    """1/p ← 1/p + η(loss − ν), with ν such that p sums to 1. All are `[runs, agents]`."""
    inverse = 1 / shares + rates * losses
    # Here one share is 1, so Σp ≥ 1. Newton steps on the concave 1/Σp then fall to the root.
    level = ((inverse - 1) / rates).amin(-1, keepdim=True)
    for _ in range(NEWTON_STEPS):
        moved = 1 / (inverse - rates * level)
        total = moved.sum(-1, keepdim=True)
        level = level - total * (total - 1) / (rates * moved.square()).sum(-1, keepdim=True)
    moved = 1 / (inverse - rates * level)
    return moved / moved.sum(-1, keepdim=True)


class ED2RB(Selector):
    """Follows the agent of least potential φ, which tracks the regret that it is seen to have had.

    ED²RB (Dann, Gentile and Pacchiano, 2024) judges agents by the rewards that they earn, so it
    can choose among exploration rules as well as maps.

    An agent's mean reward over n rounds is bounded to within `confidence`·√(ln((n + 1)/δ)/n).
    Only the agent that was followed learns, as in the paper, unless `share` teaches them all.
    None takes the default for the kind of problem. Each reward must come before the next choice.
    q_t is each agent's share of the rounds so far.
    """

    needs_each_reward = True
    launches = 50
    precise = ("counts", "totals", "potentials")
    counts: Tensor  # n, `[runs, agents]`
    totals: Tensor  # of the rewards
    potentials: Tensor  # φ

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        confidence: float | None = None,
        delta: float = 0.1,
        share: bool | None = None,
        agents: Sequence[AgentKind] | None = None,
    ) -> None:
        settings = _settings(problem, confidence=confidence, share=share)
        require_between("delta", delta, 1e-12, 1)
        super().__init__(problem, estimator, exploration, agents)
        self.confidence, self.delta, self.share = settings.confidence, delta, settings.share
        self.least_regret = settings.least_regret
        self.reward_unit = (problem.norm_bound or 1.0) if problem.noise is not None else 1.0
        for name, first in zip(self.precise, (0.0, 0.0, self.least_regret), strict=True):
            self.register_buffer(name, self.per_agent(first))

    def following(self) -> Tensor:
        least = self.potentials.argmin(-1, keepdim=True)
        return torch.zeros_like(self.unvisited).scatter_(-1, least, 1)

    def agent_weights(self) -> Tensor:
        counts = self.counts + self.following()
        return (counts / counts.sum(-1, keepdim=True)).to(self.unvisited.dtype)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        followed = self.following() > 0
        self.agents.learn(offer, arm, reward, None if self.share else followed)
        self.counts += followed
        self.totals += followed * reward[:, None] / self.reward_unit
        counts = self.counts.clamp_min(1)
        means = self.totals / counts
        widths = self.confidence * (((counts + 1) / self.delta).log() / counts).sqrt()
        assured = (means - widths).where(self.counts > 0, -torch.inf).amax(-1, keepdim=True)
        regrets = torch.minimum(counts * (assured - means - widths), 2 * self.potentials)
        raised = self.potentials.maximum(self.least_regret * counts.sqrt()).maximum(regrets)
        self.potentials.copy_(raised.where(followed, self.potentials))

    def diagnostics(self) -> dict[str, Tensor]:
        return {"agents/visited": (self.counts > 0).sum(-1).to(self.unvisited.dtype)}

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        self.potentials[:, newcomers] = self.potentials[:, veterans].amin(-1, keepdim=True)


class ExploreThenCommit(Policy):
    """`explore` uniform rounds, then always the lasso's best arm."""

    def __init__(
        self, problem: Problem, explore: int | None = None, penalty: Schedule | None = None
    ) -> None:
        super().__init__(problem)
        if explore is None:
            if problem.horizon is None:
                raise ValueError("give the number of uniform rounds as explore=…, or a horizon")
            explore = max(1, problem.horizon // 10)
        require_count("explore", explore)
        self.explore, self.model = explore, LassoModel(problem, penalty)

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
        joined = replace(problem, layout=Layout.side_by_side(["all"], [columns]), prior_mean=None)
        self.agent = SingleAgent(joined, estimator, exploration)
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
        offer = self._masked(columns[:, None].to(self.support))
        self.agent.learn(offer, arm, reward.to(self.support))

    def _masked(self, columns: Tensor, available: Tensor | None = None) -> Offer:
        return Offer(columns * self.support[:, None], self.agent.own_index, available)
