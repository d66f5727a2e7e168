"""What stacking finds out about the rewards: their noise, their range, and whether they changed."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchbandits.kernels import constants as c
from torchbandits.problem import Problem
from torchbandits.reindexing import Change
from torchbandits.state import Viewed

IMAGINED_CLICKS = 4  # fair ones, from which the estimate of the noise starts
FEW_ARMS, MANY_ARMS = 12, 48  # between these, the rule for `exclusive` changes over
HOPE_AMONG_MANY = 0.4  # the prior mean there: a failure then says most about similar contexts


class Tally(Viewed):
    """Running sums. `kernels.constants` names the entries.

    Agents learn a reward's distance from the CENTRE, cut to a few times the largest distance before
    it, the REACH. So one wild reward teaches little, and a second like it counts in full. WINS
    counts an arm's clicks, or how often its real reward differed from its LAST. TOTAL is the usual
    sum of the arms' means. CLOCK counts the rounds since the rewards last CHANGED.
    """

    precise = ("overall", "by_arm", "facts", "limits")
    overall: Tensor  # `[runs, entries]`
    by_arm: Tensor  # `[runs, entries, arms]`
    facts: Tensor
    limits: Tensor  # of a mean's distance from the centre

    def __init__(self, problem: Problem, exploration: float) -> None:
        super().__init__()
        binary, undescribed = problem.reward == "binary", problem.prior_mean is None
        exclusive = problem.exclusive and problem.per_arm
        many = min(max((problem.arms - FEW_ARMS) / (MANY_ARMS - FEW_ARMS), 0), 1)
        many *= exclusive and undescribed
        facts = binary, problem.per_arm, exclusive, problem.noise or 0, exploration, many
        self.known = list(map(float, facts))
        like = torch.empty(0, dtype=torch.float64, device="cpu")
        centre = HOPE_AMONG_MANY * many
        limits = [-centre, 1 - centre] if binary else [-torch.inf, torch.inf]
        entries = c.TRENDS + 2 * len(c.MEMORIES)
        self.register_buffer("overall", like.new_zeros(problem.runs, entries))
        self.register_buffer("by_arm", like.new_zeros(problem.runs, c.TRIAL + 1, problem.arms))
        self.register_buffer("facts", like.new_tensor(self.known), persistent=False)
        self.register_buffer("limits", like.new_tensor(limits))
        self.reset(centre, 0.0)

    @cached_property
    def views(self) -> Any:
        return (self.overall.numpy(), self.by_arm.numpy(), self.facts.numpy()), self.limits.numpy()

    @property
    def noise(self) -> Tensor:
        """Its deviation, `[runs]`."""
        found = (self.overall[:, c.SQUARES] / self.overall[:, c.COUNT].clamp_min(1)).sqrt()
        return found.fill_(known) if (known := self.known[c.KNOWN_NOISE]) else found

    def reset(self, centre: Tensor | float, reach: Tensor | float) -> None:
        overall, imagined = self.overall.zero_().T, IMAGINED_CLICKS * self.known[c.BINARY]
        overall[c.CENTRE], overall[c.REACH], overall[c.TOTAL] = centre, reach, 1
        overall[c.SQUARES], overall[c.COUNT] = imagined / 4, imagined
        self.by_arm.zero_()

    def forget(self, runs: Tensor) -> None:
        """After a change, every arm is to be tried again."""
        self.by_arm[runs] = 0
        self.overall[runs, c.CLOCK : c.PAID + 1] = 0
        self.overall[runs, c.CHANGED :] = 0

    def prepare(self, arm: Tensor, reward: Tensor) -> Tensor:
        """What the agents are to learn, `[3, runs]`: arms, targets and the noise's deviations."""
        overall, at = self.overall.T, self._at(arm)
        own = self.by_arm[at].T
        varied = (own[c.PULLS] > 0) & (reward != own[c.LAST])
        own[c.WINS] += reward if self.known[c.BINARY] else varied
        own[c.LAST] = reward
        overall[c.PAID] += reward
        target = whole = reward - overall[c.CENTRE]
        if not (self.known[c.BINARY] or self.known[c.KNOWN_NOISE]):
            limit = (c.CLIP * overall[c.REACH]).where(overall[c.REACH] > 0, torch.inf)
            target = whole.clamp(-limit, limit)
            overall[c.REACH] = overall[c.REACH].maximum(whole.abs())
        own[c.TRIAL] = (own[c.TRIAL] - 1).clamp_min(0).where(whole <= target, c.TRIAL_PLAYS)
        own[c.WITHHELD] = own[c.WITHHELD].where(whole <= target, whole - target)
        self.by_arm[at] = own.T
        return torch.stack([arm.to(target), target, self.noise])

    def record(self, lesson: Tensor, square: Tensor, excess: Tensor) -> None:
        """Count the stack's squared error, and the target's `excess` over its mean, `[runs]`.

        Both are divided by the reward's variance in units of the noise's, so a try of an arm that
        is little known counts for little. The excess is over means that are not raised to their
        lower limit: arms that never pay would otherwise keep falling short, as after a change.
        """
        overall, (runs, _, arm), noise = self.overall.T, self._at(lesson[0].long()), lesson[2]
        overall[c.SQUARES] += square
        overall[c.COUNT : c.CLOCK + 1] += 1
        self.by_arm[runs, c.OWN_SQUARES, arm] += square
        self.by_arm[runs, c.PULLS, arm] += 1
        # The variance mixes what was seen with what was expected, so skewed errors raise no alarm.
        for window, memory in enumerate(c.MEMORIES):
            total, squares = overall[c.TRENDS + 2 * window :][:2]
            total.mul_(1 - 1 / memory).add_(excess + c.SLACK * noise)
            squares.mul_((1 - 1 / memory) ** 2).add_((excess.square() + 2 * noise.square()) / 3)
            overall[c.CHANGED].masked_fill_(total < -c.ALARM * squares.sqrt(), 1)

    def inherit(self, old: Self, change: Change) -> None:
        self.overall, self.limits = old.overall.clone(), old.limits.clone()
        self.by_arm[..., change.arms.target] = old.by_arm[..., change.arms.source]

    def _at(self, arm: Tensor) -> tuple[Tensor, slice, Tensor]:
        return torch.arange(len(arm), device=arm.device), slice(None), arm
