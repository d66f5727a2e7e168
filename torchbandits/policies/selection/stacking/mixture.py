"""The weights q of a stack's agents, and the level and the noise that each agent has."""

from typing import Self

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchbandits.estimators.stacked import Stacked
from torchbandits.estimators.trackers import chance, surprise
from torchbandits.policies.selection.stacking.agents import Agents
from torchbandits.policies.selection.stacking.rule import AGES, TINY, Tally
from torchbandits.reindexing import Reindex

STANDING = "weights", "shares", "leads"


class Mixture(Stacked):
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
    linear: Tensor  # 0 or 1
    cuts: Tensor  # of `shares` and `leads`, as shares of the largest weight, `[2, 1, agents]`
    steps: Tensor  # the variance that a walk gains with each reward, `[speeds, 1, agents]`
    walk_priors: Tensor  # `[speeds, 1, 1]`
    owners: Tensor  # each agent's map

    def __init__(self, agents: Agents, tally: Tally) -> None:
        super().__init__()
        tuning, kinds, like = tally.tuning, agents.kinds, tally.noise
        self.tuning, self.binary = tuning, tally.binary
        tracks, priors = like.new_tensor(agents.tracks), like.new_tensor(agents.priors)
        logistic, variance = tracks * tally.binary, kinds.level_variance * tracks
        speeds, chances = like.new_tensor(kinds.level_speeds).T[..., None, None]
        least = like.new_tensor([tuning.least_for_mean, tuning.least_for_spread])
        self.add_constants(
            priors=priors,
            logistic=logistic,
            linear=(linear := 1 - logistic),
            cuts=least[:, None, None].lerp(least[0], tracks),
            steps=speeds * (logistic + linear * kinds.logit_variance),
            walk_priors=chances / chances.sum(),
            owners=like.long().new_tensor(agents.owners),
        )
        noise = logistic + linear * like[:, None]
        self.add_stack("judged", noise, weights=priors, noise=noise)
        self.add_stack("portions", noise, shares=1, leads=1)
        self.add_stack("levels", noise, level=0, level_variance=variance)
        walks, chances = noise.expand(len(speeds), -1, -1), self.walk_priors
        self.add_stack("by_speed", walks, walks=0, walk_variances=variance, walk_weights=chances)
        self.precise = tuple(self._buffers)  # type: ignore[misc]
        self.share_out()

    def reset(self, *kept: str) -> None:
        super().reset(*kept)
        self.share_out()

    def by_owner(self, count: int) -> Tensor:
        """q summed over the agents of each map, `[runs, count]`."""
        total = self.weights.new_zeros(count, len(self.weights))
        return total.index_put_((self.owners,), self.weights.T, accumulate=True).T

    def weigh(self, found: Tensor) -> Tensor:
        """`Agents.predict`'s results -> the four weighted sums, `[4, runs, arms]`.

        They are of the means, their squares, and the variances of the own and the common part.
        """
        (means, common), own = found[::2] + self.levels.unsqueeze(2), found[1]
        shares, leads = self.shares.unsqueeze(1), (self.leads * self.noise).unsqueeze(1)
        if self.binary:
            means, slopes, _ = chance(means, own + common, self.logistic)
            means, leads = means.clamp(0, 1), leads * slopes.square()
        parts = shares * means
        return torch.stack([parts, parts * means, leads * own, leads * common]).sum(-1)

    def learn(
        self, agents: Agents, tally: Tally, played: Tensor, arm: Tensor, reward: Tensor
    ) -> Tensor:
        """Teach a reward to the agents, and their error to the tally. Returns `Tally.target`."""
        target, of_arm, rate = tally.target(reward), tally.of_arm(arm), tally.noise_rate()
        targets, ages = (target[:, None] - self.level).to(played), of_arm[AGES].to(played)
        found, lessons = agents.forecast(played, arm, targets, self.noise, ages)
        (z, spreads), logistic = self.levels + found, self.logistic if self.binary else None
        means, variances, steps, curvatures = surprise(z, spreads, target[:, None], logistic)
        derivatives = steps.to(played), curvatures.to(played)
        for learn, part in lessons:
            learn(*(each[:, part] for each in derivatives))
        self.noise.lerp_(steps.square() * variances, rate[:, None] * self.linear)
        self._move_levels(steps, curvatures, tally.trust[:, None])
        means = means.clamp(0, 1) if self.binary else means
        mean, variance = vecdot(self.weights, means), vecdot(self.weights, variances)
        error = target - mean
        tally.record(arm, of_arm, reward, error, variance, rate)
        of_click = mean.addcmul(mean, mean, value=-1)
        variance = (tally.noise * variance).lerp(of_click, self.tuning.click_share) + TINY
        self._reweigh(means - mean[:, None], *(x[:, None] for x in (error, variance, tally.count)))
        return target

    def share_out(self) -> None:
        above = self.weights.addcmul(self.cuts, self.weights.amax(-1, True), value=-1).relu()
        self.portions.copy_(above / above.sum(-1, keepdim=True))

    def take_over(self, old: Self, agents: Reindex, *kept: str) -> None:
        for name, part in self.learned().items():
            if name not in kept:
                part[..., agents.target] = getattr(old, name)[..., agents.source]

    def start_at_noise(self, tally: Tally) -> None:
        """For agents that join late, and have no estimate of their own."""
        self.noise.lerp_(tally.noise[:, None], self.linear)

    def admit(self, newcomers: list[int]) -> None:
        """New agents get their prior weight, and the others share the rest as they did."""
        weights = self.weights + TINY * self.priors
        weights[:, newcomers] = 0
        weights *= (1 - self.priors[newcomers].sum()) / weights.sum(-1, keepdim=True)
        weights[:, newcomers] = self.priors[newcomers]
        self.weights.copy_(weights)
        self.share_out()

    def _reweigh(self, gaps: Tensor, error: Tensor, variance: Tensor, count: Tensor) -> None:
        tuning = self.tuning
        gains = gaps * error.sub(gaps, alpha=tuning.solitude / 2) / variance
        self._grow(self.weights, tuning.step * gains, -1)
        share = torch.add(tuning.lasting_share, count.reciprocal(), alpha=tuning.early_share)
        self.weights.lerp_(self.priors, share)
        self.share_out()

    def _move_levels(self, steps: Tensor, curvatures: Tensor, trust: Tensor) -> None:
        """The derivatives were taken at the mixed level, and are carried to each walk's by a line.

        Where exactly one arm is right, the rewards rise as the policy learns, but no level moves.
        """
        walks, variances, weights = self.by_speed
        gaps, excess = self.by_speed[:2] - self.levels.unsqueeze(1)
        own_steps = steps.addcmul(curvatures, gaps, value=-1)
        self._grow(weights, gaps * steps.lerp(own_steps, 0.5) / (self.noise + TINY), 0)
        weights.lerp_(self.walk_priors, self.tuning.level_share)
        reach = variances / (1 + curvatures * excess)
        walks.addcmul_(reach, own_steps)
        variances.addcmul_(variances, reach * curvatures, value=-1).addcmul_(self.steps, 1 - trust)
        self.levels.copy_((weights * self.by_speed[:2]).sum(1))

    def _grow(self, weights: Tensor, gains: Tensor, dim: int) -> None:
        weights.mul_(gains.clamp(-self.tuning.largest_step, self.tuning.largest_step).exp())
        weights.div_(weights.sum(dim, keepdim=True))
