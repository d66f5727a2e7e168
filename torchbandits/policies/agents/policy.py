"""Policies that follow agents, and explain their choices by the leading one."""

from abc import abstractmethod

import torch
from torch import Tensor

from torchbandits.policies.agents.agents import Agents
from torchbandits.policies.base import Answer, Policy, share_best
from torchbandits.policies.exploration import UCB
from torchbandits.problem import Offer

MOST_SEARCHED = 16  # agents; a search of continuous actions costs the square of their number


class AgentPolicy(Policy):
    """Plays the mixture of its agents' distributions under `following`."""

    agents: Agents

    @abstractmethod
    def following(self) -> Tensor:
        """The chance of following each agent, `[runs, agents]`."""

    def view(self, offer: Offer) -> Offer:
        """The offer as the agents see it."""
        return offer

    def map_of(self, agent: int) -> str | None:
        return self.agents.names[agent][1]

    @property
    def mixes_plays(self) -> bool:
        """Whether `distribution` is the plain mixture. A subclass may have replaced it."""
        return type(self).distribution is AgentPolicy.distribution

    def distribution(self, offer: Offer) -> Tensor:
        return self.agents.mix(self.view(offer), self.following())

    def preferences(self, offer: Offer) -> Tensor:
        """Those of the agents that may be followed, the likeliest first."""
        weights, order = self.following().sort(dim=-1, descending=True, stable=True)
        order = order[:, : min(int(weights.any(0).sum()), MOST_SEARCHED)]
        return self.agents.scores(self.view(offer)).take_along_dim(order.unsqueeze(-1), 1)

    def answer(self, offer: Offer) -> Answer:
        """Spreads are most of a wide agent's work, so the leader's serve its choice too."""
        chances = None if self.mixes_plays else self.distribution(offer)
        weights = self.following()
        leaders = weights.argmax(-1).tolist()
        described = [self._describe(self.view(offer), *each) for each in enumerate(leaders)]
        estimates, optimism = zip(*described, strict=True)
        if chances is None and all(scores is not None for scores in optimism):
            lead = weights.amax(-1, keepdim=True)
            chances = share_best(torch.cat(optimism), offer).mul_(lead)
            others = weights.scatter(-1, weights.argmax(-1, keepdim=True), 0)
            if others.any():
                chances += self.agents.mix(self.view(offer), others)
        elif chances is None:
            chances = self.distribution(offer)
        scores, lows, highs = self.in_reward_units(torch.cat(estimates, 1))
        maps = tuple(map(self.map_of, leaders))
        return Answer(chances, scores, lows, highs, self._is_certified(), maps)

    def compile_rounds(self) -> None:
        self.agents.compile_rounds()

    def _describe(self, offer: Offer, run: int, agent: int) -> tuple[Tensor, Tensor | None]:
        """An agent's scores and bounds, `[3, 1, arms]`, and its UCB scores if it has them."""
        block, model = self.agents.locate(agent)
        where = slice(run, run + 1), slice(model, model + 1)
        estimator, rule = block.estimator, block.exploration
        x = block.features(block.view(offer), where)
        mean, spread = estimator.belief.score(x, where)
        width = spread * estimator.radius(where)
        estimates = estimator.link(torch.cat([mean, mean - width, mean + width]))
        if type(rule) is not UCB:
            return estimates, None
        return estimates, rule.upper_bounds(estimator, mean, spread, where).squeeze(1)

    def _is_certified(self) -> bool:
        """The proof needs a true model and a true bound on θ. A map picked by data has neither."""
        trusted = self.problem.norm_bound is not None and self.agents.shape[1] == 1
        return trusted and self.agents.estimator.certified
