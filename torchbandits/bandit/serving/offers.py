"""The arms that one request may get, and a policy's view of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchbandits.bandit.inputs.contexts import Context
from torchbandits.bandit.inputs.tables import Arm
from torchbandits.policies.base import Compare, HostAnswer

ROUGH_WIDTH = np.array([[0.0], [-np.inf], [np.inf]])  # nothing bounds a retriever's estimate


class Request(NamedTuple):
    """`Bandit.choose_slate` explains each. `size` is None for a single decision."""

    context: Context
    available: object = None
    candidates: object = None
    size: int | None = None

    def require_room(self, offered: int) -> None:
        if (self.size or 1) > offered:
            raise ValueError(
                f"a slate of {self.size:,} needs as many arms, and {offered:,} are on offer"
            )


class ScoredOffer(NamedTuple):
    """`available`, `costs` and `rough` have an entry for each of `names`.

    The policy has seen the arms at the positions `scored`, and `compare` takes a mask over those.
    `rough` holds a quick estimate of every arm's reward, unless all were scored.
    """

    names: Sequence[Arm]
    available: np.ndarray
    scored: np.ndarray
    compare: Compare
    features_of: Callable[[int], Context]
    costs: np.ndarray | None = None
    rough: np.ndarray | None = None
    columns: np.ndarray | None = None  # worth keeping for the reward

    def spread_out(self, answer: HostAnswer, places: np.ndarray) -> HostAnswer:
        """An answer about `scored` as one about the arms at `places`, which are sorted."""
        if self.rough is None:
            return answer
        at = places.searchsorted(self.scored)
        probabilities, estimates = np.zeros(len(places)), answer.estimates
        probabilities[at] = answer.probabilities
        if estimates is not None:
            estimates = self.rough[places] + ROUGH_WIDTH
            estimates[:, at] = answer.estimates
        return answer._replace(probabilities=probabilities, estimates=estimates)
