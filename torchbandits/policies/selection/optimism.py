"""What `alexp` adds to the lasso's estimates, so that an underrated arm is still tried.

Algorithm 1 sticks when the lasso underrates the best arm: the agents that would play it lose
their weight, so the lasso is never put right.
"""

from typing import Self

import torch
from torch import Tensor

from torchbandits.estimators import Forecast
from torchbandits.estimators.gaussian import Where
from torchbandits.policies.agents import Agents, Block
from torchbandits.policies.selection.lasso_model import LassoModel
from torchbandits.policies.single import SingleAgent
from torchbandits.problem import Offer
from torchbandits.reindexing import Change
from torchbandits.state import Stateful

RULES = ("shortfall", "joint")
MOST_HEARD = 16  # agents of a run whose bounds are found; more cost time and save no regret
NEGLIGIBLE = 1e-4  # of a run's posterior
OVERSHOOT = 1.5  # at 1, an arm that only unlikely agents favour is never tried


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
