"""ALEXP (Kassraie et al., 2023): exponential weights on rewards that a group lasso estimates."""

from torch import Tensor

from torchbandits.checks import require_between
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration
from torchbandits.policies.selection.base import Selector
from torchbandits.policies.selection.mixture import RunningMixture
from torchbandits.policies.selection.regression import RewardModel
from torchbandits.policies.selection.schedules import Decay, Schedule, filled
from torchbandits.policies.single import SingleAgent
from torchbandits.problem import Offer, Problem


class ALEXP(Selector):
    """Algorithm 1 of the paper, when `optimism` is 0.

    The schedules are `uniform_rate` γ_t, `learning_rate` η_t and `penalty` α_t. The lasso is
    fitted again whenever the history has grown by `refit_growth`. None takes the default for
    the kind of problem.

    As printed, a run sticks when the lasso underrates the best arm: agents that would play it
    lose their weight, so the lasso is never put right. `optimism` adds that many standard
    deviations, of one agent on all maps side by side, to the lasso's estimates.
    """

    counters = ("rounds", "scored", "fitted")
    precise = ("gains",)
    gains: Tensor  # Σ_s r̂_s, `[runs, models]`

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
    ) -> None:
        if refit_growth is None:
            refit_growth = 1.15 if problem.noise is None else 1.0
        if optimism is None:  # changing contexts explore by themselves
            optimism = 0.0 if problem.norm_bound is None else 2.5
        require_between("refit_growth", refit_growth, 1)
        require_between("optimism", optimism, 0)
        super().__init__(problem, estimator, exploration)
        self.uniform_rate = filled(uniform_rate, Decay(0.003, 0.25))
        known_noise = problem.noise is not None
        self.learning_rate = filled(learning_rate, Decay(10, 0) if known_noise else Decay(3, 0.5))
        self.refit_growth, self.optimism = refit_growth, optimism
        self.joint = SingleAgent(problem, estimator) if optimism else None
        self.model = RewardModel(problem, penalty)
        self.scored = self.fitted = 0  # the round of the last scoring, and of the last fit
        self.register_buffer("gains", self.per_agent(0.0))

    def weights(self) -> Tensor:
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
        self.agents.learn(offer, arm, reward)
        if self.joint is not None:
            self.joint.learn(offer, arm, reward)
        self.model.append(offer, arm, reward)
        if self.rounds >= self.refit_growth * self.fitted:
            self.model.refit()
            self.fitted = self.rounds

    def diagnostics(self) -> dict[str, Tensor]:
        return super().diagnostics() | self.model.diagnostics()

    def _consult(self, offer: Offer) -> Tensor:
        """Score each agent's next action, once for each reward, and return Σ_j q_j·p_j."""
        estimates = self._estimates(offer)
        unscored, self.scored = self.scored < self.rounds, self.rounds
        mixture = RunningMixture(estimates)
        for runs, models in self.agents.tiles():
            plays = self.agents.plays(offer, (runs, models))
            if unscored:
                self.gains[runs, models] += (estimates[runs, None] @ plays.mT).squeeze(1)
            mixture.add(runs, self._step_size() * self.gains[runs, models], plays)
        return mixture.value

    def _estimates(self, offer: Offer) -> Tensor:
        """The reward that each arm is taken to pay, `[runs, arms]`."""
        estimates = self.model.predict(offer)
        if self.joint is None:
            return estimates
        estimator, x = self.joint.agents.estimator, self.joint.view(offer).features
        score, deviation = estimator.belief.predict(x), estimator.belief.spread(x)
        bonus = estimator.link(score + self.optimism * deviation) - estimator.link(score)
        return estimates + bonus[:, 0]

    def _step_size(self) -> float:
        """η_t, per unit of reward."""
        unit = self.problem.norm_bound if self.problem.noise is not None else None
        return self.learning_rate(max(self.scored, 1), self.problem) / (unit or 1.0)
