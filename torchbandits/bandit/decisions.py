"""Making one choice, and what a bandit says about it."""

from dataclasses import dataclass, field

from torch import Tensor

from torchbandits.bandit.arms import Arm, Names
from torchbandits.bandit.contexts import Context
from torchbandits.bandit.estimates import consult
from torchbandits.bandit.learner import Learner
from torchbandits.bandit.pending import Pending
from torchbandits.policies.base import draw
from torchbandits.randomness import Randomness


@dataclass(frozen=True)
class Decision:
    """`arm` was drawn from `probabilities`, and `propensity` is its entry there.

    `scores` holds each arm's expected reward and `bounds` an interval for it, by the agent on
    `map`, which has the most weight. They are empty for a policy without agents. `certified`
    says that the bounds hold at all rounds with a proven probability; the others are estimates.
    """

    id: str
    arm: Arm
    propensity: float
    probabilities: dict[Arm, float] = field(repr=False)
    scores: dict[Arm, float] = field(repr=False)
    bounds: dict[Arm, tuple[float, float]] = field(repr=False)
    certified: bool
    map: str | None


def decide(
    learner: Learner,
    pending: Pending,
    random: Randomness,
    context: Context,
    columns: Tensor,
    offered: Names,
) -> Decision:
    """Draw an arm for `context`, whose `columns` are `[1, arms or 1, columns]`."""
    policy, names, settings = learner.policy, learner.arms.names, learner.settings
    offer = learner.offer(columns, offered)
    chances, (scores, lows, highs, certified, leader) = consult(policy, offer)
    if settings.floor:
        chances = chances.lerp(policy.uniform(offer), settings.floor)
    arm = names[int(draw(chances, random))]
    probabilities = dict(zip(names, chances.clamp_max(1).tolist()[0], strict=True))
    id = pending.issue(context, arm, probabilities[arm], offered)
    learner.keep(id, columns)
    return Decision(
        id,
        arm,
        probabilities[arm],
        probabilities,
        dict(zip(names, scores, strict=False)),
        dict(zip(names, zip(lows, highs, strict=True), strict=False)),
        certified and not settings.standardise,
        leader,
    )
