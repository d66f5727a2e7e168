"""What a bandit says about one choice."""

from dataclasses import dataclass, field
from typing import Self

from torchbandits.bandit.inputs.arms import Arm, Names
from torchbandits.policies import Answer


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

    @classmethod
    def of(cls, id: str, arm: Arm, chances: list[float], answer: Answer, names: Names) -> Self:
        """From the first run of `answer`."""
        probabilities = dict(zip(names, chances, strict=True))
        parts = answer.scores, answer.lows, answer.highs
        scores, lows, highs = ([] if part is None else part[0].tolist() for part in parts)
        return cls(
            id,
            arm,
            probabilities[arm],
            probabilities,
            dict(zip(names, scores, strict=False)),
            dict(zip(names, zip(lows, highs, strict=True), strict=False)),
            answer.certified,
            None if answer.maps is None else answer.maps[0],
        )
