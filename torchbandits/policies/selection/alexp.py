"""ALEXP (Kassraie et al., 2023): exponential weights on rewards that a group lasso estimates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_between, require_choice, require_positive
from torchbandits.estimators import Forecast
from torchbandits.estimators.gaussian import Where
from torchbandits.policies.agents import AgentKind, Agents, Block
from torchbandits.policies.base import share_best
from torchbandits.policies.defaults import EstimatorFactory, is_logistic
from torchbandits.policies.exploration import Exploration
from torchbandits.policies.selection.base import Selector, without_negligible
from torchbandits.policies.selection.lasso_model import Decay, LassoModel, Schedule, filled
from torchbandits.policies.single import SingleAgent
from torchbandits.problem import Offer, Problem
from torchbandits.reindexing import Change
from torchbandits.state import Stateful


@dataclass(frozen=True)
class Defaults:
    """What `ALEXP` takes for the arguments that are None. A pair is a `Decay`'s scale and power."""

    rule: str = "draw"
    credit: str = "next"
    uniform_rate: tuple[float, float] = (0.003, 0.25)
    learning_rate: tuple[float, float] = (3, 0.5)
    per_arm_penalty: float | None = None  # α_1 in the per-arm form; None is `LassoModel`'s
    refit_growth: float = 1.15
    optimism: float = 0.0
    optimism_rule: str = "joint"
    window: float = 2.0  # the lasso keeps the last window/(1 − discount) rewards
    negligible: float = 1e-4  # agents of less weight than this do not score arms
    most_heard: int = 16  # agents of a run in `Shortfall`; more cost time and save no regret
    overshoot: float = 1.5  # of `Shortfall`; at 1, what only unlikely agents favour is never tried


# Where the agents' likelihoods can be trusted, their bounds keep a run from sticking. So the
# weights may move quickly.
_TRUSTED = Defaults(learning_rate=(30, 0), optimism=2.0, optimism_rule="shortfall")
DEFAULTS = {
    "data": Defaults(rule="average", credit="played", per_arm_penalty=0.3),
    "bounded": Defaults(optimism=2.5),
    "known noise": Defaults(learning_rate=(10, 0), refit_growth=1.0),
    "bounded with known noise": Defaults(learning_rate=(10, 0), refit_growth=1.0, optimism=2.5),
    "linear model": replace(_TRUSTED, refit_growth=1.0),
    "logistic model": _TRUSTED,
}


def defaults_for(problem: Problem) -> Defaults:
    known_noise, bounded = problem.noise is not None, problem.norm_bound is not None
    if bounded and not problem.per_arm and (known_noise or is_logistic(problem)):
        kind = "linear model" if known_noise else "logistic model"
    elif known_noise:
        kind = "bounded with known noise" if bounded else "known noise"
    else:
        kind = "bounded" if bounded else "data"
    return problem.recipe.resolve(f"alexp/{kind}", DEFAULTS[kind])


class ALEXP(Selector):
    """Weighs the agents by the rewards that a group lasso estimates for them (Kassraie et al.,
    2023).

    Every agent learns every reward. A lasso on all maps gives an estimate r̂ of each arm. Agent j,
    which plays from p_j, is credited with p_j·r̂, and q = softmax(η_t·Σ credits). A share γ_t of
    the play is uniform. That is Algorithm 1 of the paper, with `rule="draw"`, `credit="next"` and
    no `optimism`.

    The schedules are `uniform_rate` γ_t, `learning_rate` η_t and `penalty` α_t. The lasso is
    fitted again whenever the history has grown by `refit_growth`. None takes the default for
    the kind of problem. `discount` below 1 makes the credits and the lasso forget.

    `rule="draw"` follows one agent drawn from q, and `"average"` plays the best arm of the
    agents' scores, averaged under q. `credit="next"` judges each agent's next action, by r̂ alone.
    `"played"` judges its action in the round whose reward has come, where that reward takes the
    place of r̂ for the arm that was played, and charges it the squared error of its forecast.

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
    gains: Tensor  # Σ credits, `[runs, agents]`
    bias: Tensor | None  # the mean of the rewards less their r̂, `[runs]`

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
        discount: float = 1.0,
        rule: str | None = None,
        credit: str | None = None,
    ) -> None:
        self.defaults = defaults = defaults_for(problem)
        refit_growth = defaults.refit_growth if refit_growth is None else refit_growth
        optimism = defaults.optimism if optimism is None else optimism
        optimism_rule = defaults.optimism_rule if optimism_rule is None else optimism_rule
        credit = defaults.credit if credit is None else credit
        require_between("refit_growth", refit_growth, 1)
        require_between("optimism", optimism, 0)
        require_between("discount", discount, 0.5, 1)
        require_choice("optimism_rule", optimism_rule, ("shortfall", "joint"))
        require_choice("credit", credit, ("next", "played"))
        if support_ridge is not None:
            require_positive("support_ridge", support_ridge)
        super().__init__(problem, estimator, exploration, agents)
        self.rule, self.credit, self.discount = self._checked_rule(rule), credit, discount
        self.uniform_rate = filled(uniform_rate, Decay(*defaults.uniform_rate))
        self.learning_rate = filled(learning_rate, Decay(*defaults.learning_rate))
        self.reward_unit = 1.0 if problem.noise is None else problem.norm_bound or 1.0
        self.refit_growth, self.optimism = refit_growth, optimism
        self.joint = JointAgent(problem, estimator) if optimism else None
        by_shortfall = optimism and optimism_rule == "shortfall"
        self.shortfall = Shortfall(self.agents.shape, optimism, defaults) if by_shortfall else None
        if problem.per_arm and defaults.per_arm_penalty is not None:
            penalty = filled(penalty, Decay(defaults.per_arm_penalty, 0.5))
        memory = None if discount == 1 else math.ceil(defaults.window / (1 - discount))
        self.model = LassoModel(problem, penalty, support_ridge, memory)
        # Besides the agents' operators; see `devices.launches`. Rare refits cost little on average.
        self.launches = 80 + 350 * (refit_growth == 1)
        self.scored = self.fitted = 0  # the rewards that have been credited, and fitted
        self.register_buffer("gains", self.per_agent(0.0))
        bias = self.unvisited.new_zeros(problem.runs)
        self.register_buffer("bias", bias if credit == "played" else None)

    def agent_weights(self) -> Tensor:
        return (self._step_size() * self.gains).softmax(-1).to(self.unvisited.dtype)

    def distribution(self, offer: Offer) -> Tensor:
        if self.rounds == 0:
            return self.uniform(offer)
        if self.scored < self.rounds:
            plays = self._credit(offer, self._estimates(offer), self.rounds)
        elif self.rule == "draw":
            plays = self.agents.mix_by_gains(offer, self.gains, self._step_size(), None)
        if self.rule == "average":
            plays = share_best(self._average_scores(offer), offer).mean(1)
        gamma = min(1.0, self.uniform_rate(self.rounds + 1, self.problem))
        if offer.available is None:
            return plays.mul_(1 - gamma).add_(gamma / self.problem.arms)
        return plays.lerp_(self.uniform(offer), gamma)

    def preferences(self, offer: Offer) -> Tensor:
        if self.rule == "draw":
            return super().preferences(offer)
        state = self.agents.random.get_extra_state()
        scores = self._average_scores(offer)
        self.agents.random.set_extra_state(state)
        return scores[:, :1]

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        # "next" credits at a choice, and catches up here if none came between two rewards.
        due = self.rounds if self.credit == "played" else self.rounds - 1
        has_all_arms = self.problem.per_arm or offer.columns.shape[1] == self.problem.arms
        is_due = self.scored < due
        if is_due and has_all_arms:
            self._credit(offer, self._corrected(self._estimates(offer), arm, reward), due)
        elif is_due:
            self._fade(due)
        forecast = self.agents.learn(offer, arm, reward)
        # A catalogue's reward comes without the other items, so only the forecasts can be judged.
        if is_due and (self.credit == "played" or not has_all_arms):
            self.gains.sub_(forecast.error.square(), alpha=1 / self.reward_unit)
        if self.joint is not None:
            joint_forecast = self.joint.agents.learn(self.joint.view(offer), arm, reward)
            if self.shortfall is not None:
                self.shortfall.observe(forecast, joint_forecast, self.discount)
        self.model.append(offer, arm, reward)
        if self._refit_is_due():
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

    def _checked_rule(self, rule: str | None) -> str:
        """Scores can be averaged only if they are in the same units, and have as many draws."""
        kinds = {
            (type(b.estimator).link, type(b.exploration), getattr(b.exploration, "draws", 1))
            for b in self.agents.blocks
        }
        if rule is None:
            return self.defaults.rule if len(kinds) == 1 else "draw"
        require_choice("rule", rule, ("draw", "average"))
        if rule == "average" and len(kinds) > 1:
            raise ValueError(
                "rule=average needs agents of one estimator and one exploration rule; use rule=draw"
            )
        return rule

    def _average_scores(self, offer: Offer) -> Tensor:
        """Σ_j q_j·scores_j, `[runs, draws, arms]`."""

        def scores(block: Block, seen: Offer, where: Where) -> Tensor:
            x = block.features(seen, where)
            return block.exploration(block.estimator, x, where, self.agents.random).flatten(-2)

        weights = without_negligible(self.agent_weights(), self.defaults.negligible)
        arms = self.problem.arms if self.problem.per_arm else offer.columns.shape[1]
        return self.agents.average(scores, offer, weights).unflatten(-1, (-1, arms))

    def _credit(self, offer: Offer, estimates: Tensor, scored: int) -> Tensor:
        """Add p_j·`estimates` to each agent's gain, and return Σ_j q_j·p_j under the new q."""
        self._fade(scored)
        return self.agents.mix_by_gains(offer, self.gains, self._step_size(), estimates)

    def _fade(self, scored: int) -> None:
        """Discount the gains, and keep each weight above (1 − discount)/agents times the top one.

        Like the fixed share of Herbster and Warmuth (1998), that bounds a comeback's length.
        """
        self.scored = scored
        if self.discount < 1:
            odds = self.gains.shape[1] / (1 - self.discount)
            lag = math.log(odds) / max(self._step_size(), 1e-30)
            self.gains.mul_(self.discount).clamp_min_(self.gains.amax(-1, keepdim=True) - lag)

    def _estimates(self, offer: Offer) -> Tensor:
        """r̂ with its optimism, `[runs, arms]`."""
        if self.joint is None:
            return self.model.predict(offer)
        if self.shortfall is None:
            return self.model.predict(offer) + self.joint.bonus(offer, self.optimism)
        return self.shortfall.estimates(self.model, self.agents, self.joint, offer)

    def _corrected(self, estimates: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """For `credit="played"`: the reward at its own arm, and r̂ + `bias`₊ at the others.

        The lasso shrinks r̂. Without `bias`, an agent would gain just by siding with the majority.
        """
        if self.bias is None:
            return estimates
        arm, reward = arm.unsqueeze(-1), reward.unsqueeze(-1).to(estimates.dtype)
        error = (reward - estimates.gather(1, arm)).squeeze(-1)
        self.bias.lerp_(error, 1 / self._remembered(self.rounds))
        return (estimates + self.bias.clamp_min(0).unsqueeze(-1)).scatter_(1, arm, reward)

    def _refit_is_due(self) -> bool:
        forgotten = max(self.fitted - (self.model.memory or self.fitted), 0)
        return self.rounds - forgotten >= self.refit_growth * (self.fitted - forgotten)

    def _remembered(self, rewards: int) -> float:
        """Σ discountˢ over so many rewards."""
        return rewards if self.discount == 1 else (1 - self.discount**rewards) / (1 - self.discount)

    def _step_size(self) -> float:
        """η_t per unit of reward, where t counts the rewards that the gains remember."""
        t = max(round(self._remembered(self.scored)), 1)
        return self.learning_rate(t, self.problem) / self.reward_unit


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
    """Raises an estimate r̂ by overshoot·√(Σ_j w_j·(u_j − r̂)₊²), with u_j agent j's upper bound.

    Algorithm 1 sticks when the lasso underrates the best arm: the agents that would play it lose
    their weight, so the lasso is never put right. Here w_j is the agent's posterior probability,
    so exploring ends once the rewards have ruled out the maps that disagree. The joint agent
    counts as one more, and takes over where no single map is true.
    """

    precise = ("log_likelihoods", "joint_log_likelihood")
    log_likelihoods: Tensor  # of the rewards so far, `[runs, agents]`
    joint_log_likelihood: Tensor  # `[runs, 1]`

    def __init__(self, shape: tuple[int, int], deviations: float, defaults: Defaults) -> None:
        super().__init__()
        self.deviations, self.defaults = deviations, defaults
        for name, size in zip(self.precise, (shape, (shape[0], 1)), strict=True):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64, device="cpu"))

    def observe(self, forecast: Forecast, joint_forecast: Forecast, discount: float) -> None:
        pairs = (self.log_likelihoods, forecast), (self.joint_log_likelihood, joint_forecast)
        for sums, new in pairs:
            torch.add(new.log_likelihood, sums, alpha=discount, out=sums)

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        best = self.log_likelihoods[:, veterans].amax(-1, keepdim=True)
        self.log_likelihoods[:, newcomers] = best

    def estimates(
        self, model: LassoModel, agents: Agents, joint: JointAgent, offer: Offer
    ) -> Tensor:
        """The raised rewards, `[runs, arms]`. Clicks are raised as logits, so they stay below 1."""
        scores = model.scores(offer).contiguous()
        squares = torch.full_like(scores, 1e-30)  # a CPU takes the root of 0 slowly
        parts = (agents, offer), (joint.agents, joint.view(offer))
        for part, shares in zip(parts, self._posterior(), strict=True):
            self._add_squares(squares, model, scores, *part, shares.to(scores.dtype))
        return model.lasso.link(scores.add_(squares.sqrt_(), alpha=self.defaults.overshoot))

    def _add_squares(
        self,
        total: Tensor,
        model: LassoModel,
        scores: Tensor,
        agents: Agents,
        offer: Offer,
        shares: Tensor,
    ) -> None:
        """`total` += Σ_j shares_j·(u_j − `scores`)₊²"""

        def squared_shortfall(block: Block, seen: Offer, where: Where) -> Tensor:
            mean, spread = block.estimator.belief.score(block.features(seen, where), where)
            upper = mean.add_(spread, alpha=self.deviations)
            if not model.scores_as(block.estimator):
                upper = model.score_of(block.estimator.link(upper))
            own = scores[where[0]]
            return upper.sub_(own if own.ndim == upper.ndim else own[:, None]).relu_().square_()

        if all(b.fuses(offer, scores) and model.scores_as(b.estimator) for b in agents.blocks):
            columns, add = agents.laid_out(offer)[0], kernels.mixture.add_shortfalls
            for block in agents.blocks:
                own = np.ascontiguousarray(shares.numpy()[:, block.places()])
                arguments = block.kernel_agents(self.deviations), columns, (own, scores.numpy())
                work = int(np.count_nonzero(own)) * scores.shape[1] * (block.estimator.dim**2 + 20)
                kernels.in_threads(add, len(own), work, *arguments, total.numpy())
        elif not shares.is_cpu or shares.any():
            total += agents.average(squared_shortfall, offer, shares)

    def _posterior(self) -> tuple[Tensor, Tensor]:
        """The w of the agents, `[runs, agents]`, and of the joint agent; 0 where negligible."""
        sums = self.log_likelihoods
        best, places = sums.topk(min(self.defaults.most_heard, sums.shape[1]), sorted=False)
        shares = torch.cat([best, self.joint_log_likelihood], 1).softmax(-1)
        shares *= shares > self.defaults.negligible
        return torch.zeros_like(sums).scatter_(1, places, shares[:, :-1]), shares[:, -1:]
