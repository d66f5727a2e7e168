"""The weights q of a stack's agents, and the level and the noise that each agent has."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchbandits.estimators.trackers import chance
from torchbandits.policies.selection.stacking.agents import Agents
from torchbandits.policies.selection.stacking.rule import TINY, Sums, Tally
from torchbandits.reindexing import Reindex


class MixtureArrays(NamedTuple):
    """A `Mixture` as the kernels see it."""

    weights: Any
    shares: Any
    leads: Any
    noise: Any
    level: Any
    level_variance: Any
    walks: Any
    walk_variances: Any
    walk_weights: Any
    priors: Any
    logistic: Any
    cuts: Any
    steps: Any
    walk_priors: Any
    owners: Any


LEARNED = MixtureArrays._fields[:9]


class Mixture(Sums):
    """With the mixture's error e of variance V, and d_j agent j's forecast less the mixture's,

        q_j ← q_j·exp(step·(e·d_j − solitude·d_j²/2)/V).

    With both numbers at 1 that is Bayes' rule. A lower `solitude` lets agents that err differently
    share the weight (Wintenberger 2017). A little weight then goes back to the prior, so that any
    agent can take over (Herbster and Warmuth 1998).

    An agent's level is added to its score of every arm. It is a mixture of random walks of several
    speeds, each a Kalman filter. Agents lie along the last axis of `[runs, agents]`.
    """

    weights: Tensor  # q
    shares: Tensor  # q over the agents that score the arms
    leads: Tensor  # and over those whose spreads count
    noise: Tensor  # its variance, by this agent's errors; 1 for a logistic agent
    level: Tensor
    level_variance: Tensor
    walks: Tensor  # `[speeds, runs, agents]`
    walk_variances: Tensor
    walk_weights: Tensor
    priors: Tensor  # the first q, `[agents]`
    logistic: Tensor  # 1 or 0
    cuts: Tensor  # of `leads`, as a share of the largest weight
    steps: Tensor  # the variance that a walk gains with each reward, `[speeds, 1, agents]`
    walk_priors: Tensor  # `[speeds, 1, 1]`
    owners: Tensor  # each agent's map

    def __init__(self, agents: Agents, tally: Tally) -> None:
        self.tuning, kinds, like = tally.tuning, agents.kinds, tally.noise
        tracks, priors = like.new_tensor(agents.tracks), like.new_tensor(agents.priors)
        logistic, ones = tracks * tally.binary, like.new_ones(len(like), len(tracks))
        units = logistic + (1 - logistic) * kinds.logit_variance
        speeds, chances = like.new_tensor(kinds.level_speeds).T[..., None, None]
        level = 0 * ones
        variance = kinds.level_variance * tracks * ones
        walks = len(speeds), *ones.shape
        super().__init__(
            weights=priors * ones,
            shares=ones,
            leads=ones,
            noise=logistic + (1 - logistic) * like[:, None],
            level=level,
            level_variance=variance,
            walks=level.expand(walks),
            walk_variances=variance.expand(walks),
            walk_weights=(chances / chances.sum()).expand(walks),
        )
        least = self.tuning.least_for_mean, self.tuning.least_for_spread
        facts = {
            "priors": priors,
            "logistic": logistic,
            "cuts": tracks * least[0] + (1 - tracks) * least[1],
            "steps": speeds * units,
            "walk_priors": chances / chances.sum(),
        }
        self.precise += tuple(facts)  # type: ignore[misc]
        for name, values in (facts | {"owners": like.long().new_tensor(agents.owners)}).items():
            self.register_buffer(name, values, persistent=False)
        self.share_out()

    def arrays(self) -> MixtureArrays:
        return MixtureArrays._make(map(self.array, MixtureArrays._fields))

    def reset(self, *kept: str) -> None:
        super().reset(*kept)
        self.share_out()

    def by_owner(self, count: int) -> Tensor:
        """q summed over the agents of each map, `[runs, count]`."""
        total = self.weights.new_zeros(count, len(self.weights))
        return total.index_put_((self.owners,), self.weights.T, accumulate=True).T

    def weigh(self, found: Tensor, binary: bool) -> Tensor:
        """`Agents.predict`'s results -> the four weighted sums, `[4, runs, arms]`.

        They are of the means, their squares, and the variances of the own and the common part.
        """
        means, own = found[0] + self.level.unsqueeze(1), found[1]
        common = found[2] + self.level_variance.unsqueeze(1)
        if binary:
            chances, shrink = chance(means, own + common)
            means = means.clamp(0, 1).lerp(chances, self.logistic)
            slopes = 1 + self.logistic * ((shrink * chances * (1 - chances)).square() - 1)
            own, common = own * slopes, common * slopes
        leads = self.leads * self.noise
        weights = torch.stack([self.shares, self.shares, leads, leads]).unsqueeze(-1)
        return (torch.stack([means, means.square(), own, common]) @ weights).squeeze(-1)

    def record(
        self, tally: Tally, arm: Tensor, reward: Tensor, target: Tensor, found: Tensor
    ) -> None:
        """Learn from `Agents.learn`'s results, and pass the mixture's error on to the `tally`."""
        tuning, (means, variances, steps, curvatures) = self.tuning, found
        rate = tally.noise_rate()[:, None] * (1 - self.logistic)
        self.noise.lerp_((target[:, None] - means).square() / variances, rate)
        self._move_levels(steps, curvatures, tally.trust[:, None])
        means = means.clamp(0, 1) if tally.binary else means
        mean, variance = (self.weights * means).sum(-1), (self.weights * variances).sum(-1)
        error, gaps = target - mean, means - mean[:, None]
        tally.record(arm, reward, error, variance)
        variance = (tally.noise * variance).lerp(mean * (1 - mean), tuning.click_share) + TINY
        gains = (
            gaps * (error[:, None] - tuning.solitude / 2 * gaps) * (tuning.step / variance)[:, None]
        )
        share = tuning.early_share / tally.count[:, None] + tuning.lasting_share
        self.weights.copy_(self._reweighed(self.weights, gains, -1).lerp(self.priors, share))
        self.share_out()

    def share_out(self) -> None:
        largest = self.weights.amax(-1, keepdim=True)
        for part, cut in (self.shares, self.tuning.least_for_mean), (self.leads, self.cuts):
            above = (self.weights - cut * largest).clamp_min(0)
            part.copy_(above / above.sum(-1, keepdim=True))

    def take_over(self, old: Self, agents: Reindex, names: tuple[str, ...] = LEARNED) -> None:
        for name in names:
            getattr(self, name)[..., agents.target] = getattr(old, name)[..., agents.source]

    def start_at_noise(self, tally: Tally) -> None:
        """For agents that join late, and have no estimate of their own."""
        self.noise.lerp_(tally.noise[:, None], 1 - self.logistic)

    def admit(self, newcomers: list[int]) -> None:
        """New agents get their prior weight, and the others share the rest as they did."""
        weights = self.weights + TINY * self.priors
        weights[:, newcomers] = 0
        weights *= (1 - self.priors[newcomers].sum()) / weights.sum(-1, keepdim=True)
        weights[:, newcomers] = self.priors[newcomers]
        self.weights.copy_(weights)
        self.share_out()

    def _move_levels(self, steps: Tensor, curvatures: Tensor, trust: Tensor) -> None:
        """The derivatives were taken at the mixed level, and are carried to each walk's by a line.

        Where exactly one arm is right, the rewards rise as the policy learns, but no level moves.
        """
        gaps, variances = self.walks - self.level, self.walk_variances
        gains = gaps * (steps - curvatures * gaps / 2) / (self.noise + TINY)
        weights = self._reweighed(self.walk_weights, gains, 0)
        self.walk_weights.copy_(weights.lerp(self.walk_priors, self.tuning.level_share))
        reach = variances / (1 + curvatures * (variances - self.level_variance))
        self.walks.addcmul_(reach, steps - curvatures * gaps)
        variances.add_(self.steps * (1 - trust) - reach * curvatures * variances)
        self.level.copy_((self.walk_weights * self.walks).sum(0))
        self.level_variance.copy_((self.walk_weights * variances).sum(0))

    def _reweighed(self, weights: Tensor, gains: Tensor, dim: int) -> Tensor:
        weights = weights * gains.clamp(-self.tuning.largest_step, self.tuning.largest_step).exp()
        return weights / weights.sum(dim, keepdim=True)
