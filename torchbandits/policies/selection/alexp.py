"""ALEXP (Kassraie et al., 2023): exponential weights on rewards that a group lasso estimates."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_choice, require_positive
from torchbandits.estimators import Forecast
from torchbandits.estimators.gaussian import Where
from torchbandits.policies.agents import AgentKind, Agents, Block
from torchbandits.policies.defaults import EstimatorFactory, regime_of
from torchbandits.policies.exploration import Exploration
from torchbandits.policies.selection.base import Selector
from torchbandits.policies.selection.lasso_model import Decay, LassoModel, Schedule, filled
from torchbandits.policies.single import SingleAgent
from torchbandits.problem import Offer, Problem
from torchbandits.reindexing import Change
from torchbandits.state import Stateful

RULES = ("shortfall", "joint")
MOST_HEARD = 16  # agents of a run whose bounds are found; more cost time and save no regret
NEGLIGIBLE = 1e-4  # of a run's posterior
OVERSHOOT = 1.5  # at 1, an arm that only unlikely agents favour is never tried


class ALEXP(Selector):
    """Weighs the agents by the rewards that a group lasso estimates for them (Kassraie et al.,
    2023).

    Algorithm 1 of the paper, when `optimism` is 0.

    The schedules are `uniform_rate` γ_t, `learning_rate` η_t and `penalty` α_t. The lasso is
    fitted again whenever the history has grown by `refit_growth`. None takes the default for
    the kind of problem.

    `optimism`, in standard deviations, keeps a run from sticking where the lasso underrates the
    best arm. With `optimism_rule="shortfall"`, an estimate is raised where it lies below the upper
    bounds of the agents that fit the rewards. With `"joint"`, every estimate gains the deviations
    of one agent on all maps side by side.

    With `support_ridge`, the estimates come from a fit on the lasso's support with that ridge
    penalty, as in the authors' code.
    """

    counters = ("rounds", "scored", "fitted")
    moved_by_choice = ("gains", "scored")
    precise = ("gains",)
    gains: Tensor  # Σ_s r̂_s, `[runs, agents]`

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        uniform_rate: Schedule | None = None,
        learning_rate: Schedule | None = None,
        penalty: Schedule | None = None,
        refit_growth: float | None = None,
        optimism: float | None = None,
        agents: Sequence[AgentKind] | None = None,
        optimism_rule: str | None = None,
        support_ridge: float | None = None,
    ) -> None:
        regime = regime_of(problem)
        refit_growth = regime.refit_growth if refit_growth is None else refit_growth
        optimism = regime.optimism if optimism is None else optimism
        optimism_rule = regime.optimism_rule if optimism_rule is None else optimism_rule
        require_between("refit_growth", refit_growth, 1)
        require_between("optimism", optimism, 0)
        require_choice("optimism_rule", optimism_rule, RULES)
        if support_ridge is not None:
            require_positive("support_ridge", support_ridge)
        super().__init__(problem, estimator, exploration, agents)
        self.uniform_rate = filled(uniform_rate, Decay(0.003, 0.25))
        self.learning_rate = filled(learning_rate, Decay(*regime.learning_rate))
        self.reward_unit = (problem.norm_bound or 1.0) if regime.known_noise else 1.0
        self.refit_growth, self.optimism = refit_growth, optimism
        self.joint = JointAgent(problem, estimator) if optimism else None
        by_shortfall = optimism and optimism_rule == "shortfall"
        self.shortfall = Shortfall(*self.agents.shape, optimism) if by_shortfall else None
        self.model = LassoModel(problem, penalty, support_ridge)
        self.scored = self.fitted = 0  # the round of the last scoring, and of the last fit
        self.register_buffer("gains", self.per_agent(0.0))

    def agent_weights(self) -> Tensor:
        return (self._step_size() * self.gains).softmax(-1).to(self.unvisited.dtype)

    def distribution(self, offer: Offer) -> Tensor:
        if self.rounds == 0:
            return self.uniform(offer)
        gamma = min(1.0, self.uniform_rate(self.rounds + 1, self.problem))
        return self._consult(offer).lerp_(self.uniform(offer), gamma)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        if self.scored < self.rounds - 1:  # a logged or late reward: nobody asked for a choice
            self._consult(offer)
            self.scored -= 1
        forecast = self.agents.learn(offer, arm, reward)
        if self.joint is not None:
            joint_forecast = self.joint.agents.learn(self.joint.view(offer), arm, reward)
            if self.shortfall is not None:
                self.shortfall.observe(forecast, joint_forecast)
        self.model.append(offer, arm, reward)
        if self.rounds >= self.refit_growth * self.fitted:
            self.model.refit()
            self.fitted = self.rounds

    def diagnostics(self) -> dict[str, Tensor]:
        return super().diagnostics() | self.model.diagnostics()

    def inherit(self, old: Self, change: Change) -> None:
        super().inherit(old, change)
        if self.joint is not None and change.maps.changes:
            for past in self.model.rounds():
                self.joint.learn(*past)

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        self.gains[:, newcomers] = self.gains[:, veterans].amax(-1, keepdim=True)
        if self.shortfall is not None:
            self.shortfall.admit(newcomers, veterans)

    def _consult(self, offer: Offer) -> Tensor:
        """Score each agent's next action, once for each reward, and return Σ_j q_j·p_j."""
        estimates = self._estimates(offer) if self.scored < self.rounds else None
        self.scored = self.rounds
        return self.agents.mix_by_gains(offer, self.gains, self._step_size(), estimates)

    def _estimates(self, offer: Offer) -> Tensor:
        """The reward that each arm is taken to pay, `[runs, arms]`."""
        if self.joint is None:
            return self.model.predict(offer)
        if self.shortfall is None:
            return self.model.predict(offer) + self.joint.bonus(offer, self.optimism)
        return self.shortfall.estimates(self.model, self.agents, self.joint, offer)

    def _step_size(self) -> float:
        """η_t, per unit of reward."""
        return self.learning_rate(max(self.scored, 1), self.problem) / self.reward_unit


class JointAgent(SingleAgent):
    """One agent on all maps side by side. If they change, ALEXP teaches it its history again."""

    def inherit(self, old: Self, change: Change) -> None:
        if not change.maps.changes:
            super().inherit(old, change)

    def bonus(self, offer: Offer, deviations: float) -> Tensor:
        """What `deviations` standard deviations add to each arm's reward, `[runs, arms]`."""
        estimator = self.agents.estimator
        score, spread = estimator.belief.score(self.view(offer).features)
        return (estimator.link(score + deviations * spread) - estimator.link(score))[:, 0]


class Shortfall(Stateful):
    """Raises an arm's estimate by how far it lies below the upper bounds of the agents.

    Each agent counts by its posterior probability, so exploring ends once the rewards have ruled
    out the maps that disagree. The joint agent counts as one more, and takes over where no single
    map is true.
    """

    precise = ("log_likelihoods", "joint_log_likelihood")
    log_likelihoods: Tensor  # of the rewards so far, `[runs, agents]`
    joint_log_likelihood: Tensor  # `[runs, 1]`

    def __init__(self, runs: int, agents: int, deviations: float) -> None:
        super().__init__()
        self.deviations = deviations
        for name, size in zip(self.precise, (agents, 1), strict=True):
            self.register_buffer(name, torch.zeros(runs, size, dtype=torch.float64, device="cpu"))

    def observe(self, forecast: Forecast, joint_forecast: Forecast) -> None:
        self.log_likelihoods.add_(forecast.log_likelihood)
        self.joint_log_likelihood.add_(joint_forecast.log_likelihood)

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        best = self.log_likelihoods[:, veterans].amax(-1, keepdim=True)
        self.log_likelihoods[:, newcomers] = best

    def estimates(
        self, model: LassoModel, agents: Agents, joint: JointAgent, offer: Offer
    ) -> Tensor:
        """The raised rewards, `[runs, arms]`. Clicks are raised as logits, so they stay below 1."""
        scores = model.scores(offer)

        def squared_shortfall(block: Block, seen: Offer, where: Where) -> Tensor:
            mean, spread = block.estimator.belief.score(block.features(seen, where), where)
            upper = model.score_of(block.estimator.link(mean.add_(spread, alpha=self.deviations)))
            own = scores[where[0]]
            return upper.sub_(own if own.ndim == upper.ndim else own[:, None]).relu_().square_()

        shares, joint_share = (part.to(scores.dtype) for part in self._posterior())
        squares = agents.average(squared_shortfall, offer, shares)
        of_joint = joint.agents.average(squared_shortfall, joint.view(offer), joint.whole)
        bonus = squares.lerp_(of_joint, joint_share).sqrt_()
        return model.link(scores.add(bonus, alpha=OVERSHOOT))

    def _posterior(self) -> tuple[Tensor, Tensor]:
        """Each agent's share if one is true, `[runs, agents]`, and the joint agent's share."""
        sums = self.log_likelihoods
        best, places = sums.topk(min(MOST_HEARD, sums.shape[1]))
        shares = best.softmax(-1)
        shares = torch.zeros_like(sums).scatter_(1, places, shares * (shares > NEGLIGIBLE))
        return shares, (self.joint_log_likelihood - best.logsumexp(-1, keepdim=True)).sigmoid()
