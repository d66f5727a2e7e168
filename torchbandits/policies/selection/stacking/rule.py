"""Stacking's constants, what it keeps of each arm, and its rule of choice.

`docs/stacking.md` gives the reason for each term.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchbandits.estimators.stacked import Stacked
from torchbandits.problem import Problem
from torchbandits.reindexing import Reindex

TINY = 1e-100
AGES = slice(-2, None)  # `idle` and `youth` among the rows of `Tally.by_arm`


@dataclass(frozen=True)
class Tuning:
    """Every number of the weights and the rule. A term whose number is 0 is left out."""

    # The weights.
    step: float = 0.6  # of the exponential weights; 1 would be Bayes' rule
    solitude: float = 0.55  # 1 judges each agent alone, and 0 only by what it adds to the mixture
    early_share: float = 0.06  # of the weight goes back to the prior, over the rewards so far
    lasting_share: float = 4e-5  # and this much after every reward
    largest_step: float = 3.0  # in a logarithm of a weight
    least_for_mean: float = 0.02  # of the largest weight: lesser agents do not score the arms
    least_for_spread: float = 0.3  # the same for the spread of a process, which is dear
    level_share: float = 3e-5  # `lasting_share` among the speeds of a level
    # The noise.
    memory: float = 3000.0  # rewards
    imagined_clicks: float = 4.0  # fair ones, from which its estimate starts
    click_share: float = 0.5  # of a reward's variance that follows its chance
    clip: float = 3.0  # times the largest deviation so far, to which a real reward is cut
    imagined_rewards: float = 6.0  # of the usual noise, in the estimate of an arm's own
    unvaried: float = 10.0  # more variance, for an arm whose real rewards have all been alike
    unvaried_plays: float = 15.0  # after which half of that is left
    # The choice.
    bonus: float = 0.5  # spreads, times a factor that grows while an arm is neglected
    width: float = 0.1  # spreads
    disagreement: float = 0.3  # the share of the agents' variance that counts toward a spread
    least_chance: float = 1e-7
    youth_span: float = 8000.0  # rewards
    hazard: float = 1e-5  # that some arm's mean rises, for each reward
    rise: float = 0.3  # its size, in deviations of the noise
    rise_width: float = 0.2  # in the same units
    rise_plays: float = 0.7  # the weight of an arm that has surely risen
    bound: float = 2.0  # deviations, to either side of a score
    common_weight: float = 6.0  # of the common part's variance there, as a level lags behind
    # Where exactly one arm is right.
    sharing: float = 1.0  # of what the means lack of 1
    least_variance: float = 1e-5  # by which that is shared
    exclusive_bonus: float = 0.8  # in place of `bonus`, times what is lacking plus the next
    settled: float = 0.5
    least_settled: float = 0.3
    exclusive_width: float = 0.02  # in place of `width`
    total_slack: float = 0.25  # how far the usual sum of the means may be from 1
    label_noise: float = 0.25  # the share of the rewards' variance that labels leave as noise
    least_skill: float = 0.4  # of the way from a guess to certainty; below it that sum may be luck
    total_start: float = 20.0  # rewards for each arm, that its first value of 1 is worth
    total_memory: float = 400.0  # rewards
    discovery: float = 0.15  # the bonus of an arm that has never been right
    patience: float = 3.0  # times the number of arms: plays for each click, before that fades
    many_discovery: float = 0.5  # `discovery` among many arms, where it replaces the other terms
    described_share: float = 0.5  # of that change, for arms that have descriptions
    few_arms: float = 12.0
    many_arms: float = 48.0

    def for_problem(self, problem: Problem, optimism: float) -> Self:
        """Without the terms that this problem has no use for."""
        binary, exclusive = problem.reward == "binary", problem.exclusive and problem.per_arm
        unknown_noise = not binary and problem.noise is None
        many = min(max((problem.arms - self.few_arms) / (self.many_arms - self.few_arms), 0), 1)
        many *= exclusive if problem.prior_mean is None else self.described_share
        discovery = self.discovery + many * (self.many_discovery - self.discovery)
        return replace(
            self,
            imagined_clicks=self.imagined_clicks * binary,
            click_share=self.click_share * binary,
            clip=self.clip * unknown_noise,
            imagined_rewards=self.imagined_rewards * unknown_noise,
            unvaried=self.unvaried * (unknown_noise and problem.per_arm),
            bonus=self.bonus * optimism,
            exclusive_bonus=self.exclusive_bonus * optimism * (1 - many),
            sharing=self.sharing * (1 - many),
            discovery=discovery * optimism,
        )


class Tally(Stacked):
    """What the rewards have shown, overall as `[runs]` and of each arm as `[runs, arms]`.

    Agents learn a reward's distance from the `centre`, cut to a few times the largest distance
    before it. So one wild reward teaches little, and a second like it counts in full.
    """

    precise = "overall", "by_arm", "ageing"
    count: Tensor  # of the rewards
    noise: Tensor  # its variance, by the mixture's errors
    centre: Tensor
    reach: Tensor  # the largest distance from the centre
    total: Tensor  # the usual sum of the arms' means
    rate: Tensor  # the usual reward
    trust: Tensor  # from 0 to 1, that exactly one arm is right in each round
    pulls: Tensor
    wins: Tensor  # an arm's clicks, or how often its real reward differed from its `last`
    last: Tensor
    squares: Tensor  # of its errors
    risen: Tensor  # the chance that its mean has risen, unknown to the agents
    idle: Tensor  # the rewards since its last
    youth: Tensor  # near 1 for an arm that has just joined an old bandit, and 0 for the first arms
    ageing: Tensor  # what each reward multiplies every row of `by_arm` by, and then adds to it

    def __init__(self, problem: Problem, tuning: Tuning) -> None:
        super().__init__()
        self.binary, self.learns_noise = problem.reward == "binary", problem.noise is None
        self.tuning, self.may_be_exclusive = tuning, self.binary and problem.per_arm
        self.samples_total = self.may_be_exclusive and not problem.exclusive
        like = torch.empty(problem.runs, problem.arms, dtype=torch.float64, device="cpu")
        noise, trust = (problem.noise or self.binary / 2) ** 2, self.may_be_exclusive
        first = {"count": 0, "noise": noise, "centre": 0, "reach": 0, "total": 1, "rate": 0.5}
        self.add_stack("overall", like[:, 0], **first, trust=trust)
        hazard = tuning.hazard / problem.arms
        ageing = dict.fromkeys(("pulls", "wins", "last", "squares"), (1.0, 0.0))
        ageing |= {"risen": (1 - 2 * hazard, hazard), "idle": (1, 1)}
        ageing |= {"youth": (1 - 1 / tuning.youth_span, 0)}
        self.add_stack("by_arm", like, **dict.fromkeys(ageing, 0))
        self.add_constants(ageing=like.new_tensor([*ageing.values()]).T[..., None, None])

    def of_arm(self, arm: Tensor) -> Tensor:
        """A copy of the played arms' entries in `by_arm`, `[7, runs]`."""
        return self.by_arm.gather(2, arm[:, None].expand(len(self.by_arm), -1, -1)).squeeze(2)

    def target(self, reward: Tensor) -> Tensor:
        """What the agents are to learn of `reward`, `[runs]`."""
        whole = reward - self.centre
        if not self.tuning.clip:
            return whole
        limit = (self.tuning.clip * self.reach).where(self.reach > 0, torch.inf)
        self.reach.copy_(self.reach.maximum(whole.abs()))
        return whole.clamp(-limit, limit)

    def noise_rate(self) -> Tensor:
        """How far the next error moves an estimate of the noise, `[runs]`."""
        rewards = (self.count + (1 + self.tuning.imagined_clicks)).clamp_max(self.tuning.memory)
        return rewards.reciprocal() if self.learns_noise else 0 * rewards

    def record(
        self,
        arm: Tensor,
        own: Tensor,
        reward: Tensor,
        error: Tensor,
        variance: Tensor,
        rate: Tensor,
    ) -> None:
        """Count the mixture's `error`, whose `variance` was foreseen in units of the noise's.

        `own` and `rate` are what `of_arm` and `noise_rate` have given.
        """
        tuning, square = self.tuning, error.square() / variance
        pulls, wins, last, squares, risen, idle, _ = own
        self.noise.lerp_(square, rate)
        self.rate.lerp_(reward, rate)
        self.count.add_(1)
        wins.add_(reward if self.binary else (pulls > 0) & (reward != last))
        if not self.binary:
            last.copy_(reward)
            squares.add_(square)
        pulls.add_(1)
        idle.fill_(-1)  # it ages with the others
        deviations = error * (self.noise + TINY).rsqrt()
        evidence = torch.add(-(tuning.rise**2) / 2, deviations, alpha=tuning.rise) / variance
        risen.logit_().add_(evidence.clamp_max(tuning.largest_step)).sigmoid_()
        self.by_arm.scatter_(2, arm[:, None].expand(len(own), -1, -1), own.unsqueeze(2))
        self.by_arm.mul_(self.ageing[0]).add_(self.ageing[1])

    def record_total(self, total: Tensor, rewards: int) -> None:
        """Count a sum of the arms' means that stands for the last few `rewards`, and renew `trust`.

        It is earned by sums near 1 and rewards well above a guess's, or by rewards that the agents
        foresee almost surely, as they do labels.
        """
        tuning, start = self.tuning, self.tuning.total_start * self.pulls.shape[1]
        self.total.lerp_(total, rewards / (self.count + start).clamp_max(tuning.total_memory))
        near = (1.5 - (self.total - 1).abs() / tuning.total_slack).clamp(0, 1)
        guess = 1 / self.pulls.shape[1]
        skill = (self.rate - guess).clamp_min(0) / (1 - guess + TINY)
        paying = (skill / tuning.least_skill).maximum(1 - self.count / (2 * start)).clamp_max(1)
        foreseen = 2 - self.noise / (tuning.label_noise * self.rate * (1 - self.rate) + TINY)
        self.trust.copy_((near * paying.square()).maximum(foreseen.clamp_max(1)))

    def take_over(self, old: Self, arms: Reindex) -> None:
        self.overall.copy_(old.overall)
        self.youth.copy_(1 - (1 - 1 / self.tuning.youth_span) ** self.count[:, None])
        self.by_arm[..., arms.target] = old.by_arm[..., arms.source]


def choose(tally: Tally, sums: Tensor, available: Tensor | None, of_arms: bool = True) -> Tensor:
    """`Mixture.weigh`'s sums, `[4, runs, arms]` -> probabilities, scores, lows and highs."""
    tuning, (means, squares, own, common) = tally.tuning, sums
    variances = own + tuning.common_weight * common + (squares - means.square()).relu()
    scores = tally.centre[:, None] + means
    widths = tuning.bound * variances.sqrt().where(tally.noise[:, None] > 0, 1)
    chances = probabilities(tally, sums, available, of_arms)
    found = torch.stack([chances, scores, scores - widths, scores + widths])
    return found.clamp_(0, 1) if tally.binary else found


def probabilities(
    tally: Tally, sums: Tensor, available: Tensor | None, of_arms: bool = True
) -> Tensor:
    """With n_a = 1 + pulls_a, an arm's value is u_a = mean + bonus·ln(1 + mean n / n_a)·spread.

    With T(z) = (1 + z²/4)⁻² and g_a = max u − u_a, its chance is in proportion to

        T(g_a / (width·spread_a)) + rise_plays·risen_a·T(g_a / (rise_width·noise)) + least_chance.

    Unless they are `of_arms`, the sums are of items that the tally knows nothing of, and the
    logarithm is left out.
    """
    tuning, (means, squares, own, _), noise = tally.tuning, sums, tally.noise[:, None] + TINY
    variances = own.add(squares.addcmul(means, means, value=-1).relu(), alpha=tuning.disagreement)
    if of_arms and tuning.imagined_rewards:
        usual = tally.squares / noise + tuning.imagined_rewards
        variances = variances * (usual / (tally.pulls + tuning.imagined_rewards)).clamp_min(1)
    if of_arms and tuning.unvaried:
        known = tally.wins.square().addcmul(
            tally.pulls, tally.pulls, value=tuning.unvaried_plays**-2
        )
        variances = variances.addcdiv(variances, 1 + known, value=tuning.unvaried)
    spreads, plays = (variances + TINY).sqrt(), 1 + tally.pulls
    neglect = (plays.mean(-1, keepdim=True) / plays).log1p() if of_arms else plays.new_ones(())
    values, widths = means.addcmul(neglect, spreads, value=tuning.bonus), tuning.width * spreads
    if of_arms and tally.may_be_exclusive:
        trust = tally.trust[:, None]
        values = values.lerp(_exclusive_values(tally, means, variances, spreads), trust)
        widths = widths.addcmul(trust, spreads, value=tuning.exclusive_width - tuning.width)
    offered = values if available is None else values.where(available, -torch.inf)
    gaps = offered.amax(-1, keepdim=True) - values
    chances = _tail((gaps / widths).square()) + tuning.least_chance
    if of_arms:
        tails = _tail(gaps.square() / noise, tuning.rise_width)
        chances = chances.addcmul(tally.risen, tails, value=tuning.rise_plays)
    chances = chances if available is None else chances * available
    return chances / chances.sum(-1, keepdim=True)


def _tail(squares: Tensor, width: float = 1.0) -> Tensor:
    """T(z / `width`), given z²."""
    return torch.add(1, squares, alpha=(2 * width) ** -2).pow(-2)


def _exclusive_values(tally: Tally, means: Tensor, variances: Tensor, spreads: Tensor) -> Tensor:
    """Where one arm is right, what the means lack of 1 goes to the arms that are least known.

    The bonus shrinks once nothing is lacking. An arm that has found its contexts is unlikely to be
    right elsewhere, so the others are favoured, unless they win far less often than a guess would.
    """
    tuning, lack, wins = tally.tuning, 1 - means.sum(-1, keepdim=True), 1 + tally.wins
    shares = variances + tuning.least_variance
    values = means.addcmul(lack / shares.sum(-1, keepdim=True), shares, value=tuning.sharing)
    bonus = (lack + tuning.settled).clamp(tuning.least_settled, 1)
    values = values.addcmul(bonus, spreads, value=tuning.exclusive_bonus)
    patience = (tuning.patience * means.shape[1] * wins / (1 + tally.pulls)).clamp_max(1)
    unproven = spreads / spreads.amax(-1, keepdim=True) * wins.rsqrt()
    return values.addcmul(patience, unproven, value=tuning.discovery)
