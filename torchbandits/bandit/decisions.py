"""What a bandit says about one choice."""

from dataclasses import dataclass, field
from typing import Any, Self

from torchbandits.bandit.inputs.arms import Arm, Names
from torchbandits.policies.base import HostAnswer


@dataclass(frozen=True)
class Decision:
    """One choice of a bandit: the arm to play, and the `id` under which to report its reward.

    `arm` was drawn from `probabilities`, and `propensity` is its entry there.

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
    slate: str | None = None  # the id of the decision in the slate's first slot
    slot: int | None = None  # from 0

    @classmethod
    def of(cls, id: str, arm: Arm, propensity: float, answer: HostAnswer, names: Names) -> Self:
        """The dictionaries are built from `answer` when they are first read."""
        decision = object.__new__(cls)
        vars(decision).update(
            id=id,
            arm=arm,
            propensity=propensity,
            certified=answer.certified,
            map=answer.map,
            _found=(answer, names),
        )
        return decision

    def __getattr__(self, name: str) -> Any:
        if name not in ("probabilities", "scores", "bounds") or "_found" not in vars(self):
            raise AttributeError(f"a Decision has no attribute {name!r}")
        answer, names = self._found
        scores, lows, highs = (
            ([], [], []) if answer.estimates is None else answer.estimates.tolist()
        )
        vars(self).update(
            probabilities=dict(zip(names, answer.probabilities.clip(0, 1).tolist(), strict=True)),
            scores=dict(zip(names, scores, strict=False)),
            bounds=dict(zip(names, zip(lows, highs, strict=True), strict=False)),
        )
        return vars(self)[name]
