"""Weights from how well each agent predicted the rewards before it learned from them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_choice
from torchbandits.estimators import Ridge
from torchbandits.estimators.gaussian import Where
from torchbandits.policies.agents import AgentKind, Block
from torchbandits.policies.base import share_best
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import UCB, Exploration
from torchbandits.policies.selection.base import Selector, without_negligible
from torchbandits.problem import Offer, Problem

LEAST_INFORMATION = 1e-20  # keeps the ratio of an arm that is known exactly finite


class Evidence(Selector):
    """Weighs the agents by how well each has predicted the rewards.

    ln q_j = Σ_s ln p_j(r_s), with each forecast p_j made before r_s was learned. So q_t is the
    posterior over maps. It carries no regret theorem.

    `rule="draw"` follows one agent drawn from q, and `"mixture"` plays UCB on the mean and
    variance of the whole mixture. `"information"` plays the arm with the least squared gap to
    that best upper bound for each nat that its reward would teach.

    `noise="known"` trusts the agents' likelihoods, and `"unknown"` integrates the noise level
    out. `discount` below 1 forgets old evidence. Agents below `negligible` times the top weight
    go on learning, but do not score arms.
    """

    tensors_only = True
    launches = 20  # besides the agents'; see `devices.launches`
    precise = ("losses", "counted")
    losses: Tensor  # summed squared errors or negative log likelihoods, `[runs, agents]`
    counted: Tensor  # how many rewards the sums hold, after discounting

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        rule: str = "draw",
        noise: str = "auto",
        discount: float = 1.0,
        negligible: float = 1e-4,
        agents: Sequence[AgentKind] | None = None,
    ) -> None:
        require_choice("rule", rule, ("draw", "mixture", "information"))
        require_choice("noise", noise, ("auto", "known", "unknown"))
        require_between("discount", discount, 0.5, 1)
        require_between("negligible", negligible, 0, 1)
        super().__init__(problem, estimator, exploration, agents)
        blocks = self.agents.blocks
        alike = len({type(block.estimator) for block in blocks}) == 1
        if rule != "draw" and not (alike and all(isinstance(b.exploration, UCB) for b in blocks)):
            raise ValueError(f"rule={rule} needs UCB agents of one estimator; use rule=draw")
        if noise == "auto":
            has_ridge = any(isinstance(block.estimator, Ridge) for block in blocks)
            noise = "unknown" if has_ridge and problem.noise is None else "known"
        self.rule, self.noise, self.discount, self.negligible = rule, noise, discount, negligible
        self.bonus: float | None = getattr(blocks[0].exploration, "bonus", None)
        self.register_buffer("losses", self.per_agent(0.0))
        self.register_buffer("counted", torch.zeros((), dtype=torch.float64, device="cpu"))

    def log_evidence(self) -> Tensor:
        """log q before normalising, `[runs, agents]`."""
        if self.noise == "known":
            return -self.losses
        unit = self.problem.noise or 1.0
        return (self.losses / unit**2).log1p_().mul_(self.counted / -2)

    def agent_weights(self) -> Tensor:
        return self.log_evidence().softmax(-1).to(self.unvisited.dtype)

    def following(self) -> Tensor:
        """q with the negligible agents at exactly 0."""
        return without_negligible(super().following(), self.negligible)

    @property
    def mixes_plays(self) -> bool:
        return self.rule == "draw" and type(self).distribution is Evidence.distribution

    def distribution(self, offer: Offer) -> Tensor:
        if self.rule == "draw":
            return super().distribution(offer)
        mean, variance, upper = self._mixture(offer)
        if self.rule == "mixture":
            return share_best(upper, offer)
        return share_best(-self._information_ratios(offer, mean, variance, upper), offer)

    def preferences(self, offer: Offer) -> Tensor:
        if self.rule == "draw":
            return super().preferences(offer)
        return self._mixture(offer)[2].unsqueeze(1)

    def _mixture(self, offer: Offer) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, variance and upper bound of each arm's score under q, `[runs, arms]`."""
        moments = self.agents.average(_moments, offer, self.following())
        mean, mean_square, within, bonus_square = moments.chunk(4, -1)
        between = (mean_square - mean.square()).clamp_min_(0)
        bonus = 1.0 if self.bonus is None else self.bonus
        return mean, between + within, mean + (between * bonus**2 + bonus_square).sqrt()

    def _information_ratios(
        self, offer: Offer, mean: Tensor, variance: Tensor, upper: Tensor
    ) -> Tensor:
        estimator = self.agents.blocks[0].estimator
        if offer.available is not None:
            upper = upper.masked_fill(~offer.available, -torch.inf)
        gaps = estimator.link(upper.amax(-1, keepdim=True)) - estimator.link(mean)
        if isinstance(estimator, Ridge):
            precision: Tensor | float = estimator.noise**-2
        else:  # what a click tells of its logit
            precision = mean.sigmoid() * (-mean).sigmoid()
        return gaps.square() / (variance * precision).log1p().clamp_min(LEAST_INFORMATION)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        forecast = self.agents.learn(offer, arm, reward)
        known = self.noise == "known"
        loss = -forecast.log_likelihood if known else forecast.error.double().square()
        self.losses.mul_(self.discount).add_(loss)
        self.counted.mul_(self.discount).add_(1)

    def admit(self, newcomers: list[int], veterans: list[int]) -> None:
        self.losses[:, newcomers] = self.losses[:, veterans].amin(-1, keepdim=True)


def _moments(block: Block, offer: Offer, where: Where) -> Tensor:
    """Each agent's means, their squares, its variances and squared bonuses, `[*agents, 4·arms]`."""
    estimator, x = block.estimator, block.features(offer, where)
    mean, spread = estimator.belief.score(x, where)
    assert isinstance(block.exploration, UCB)
    bonus = block.exploration.upper_bounds(estimator, torch.zeros_like(mean), spread, where)
    return torch.cat([mean, mean.square(), spread.square(), bonus.square()], -1)
