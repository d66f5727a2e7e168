"""The past contexts and rewards that a bandit keeps, and when its statistics are due."""

from collections import deque
from collections.abc import Sequence

from torchbandits.bandit.inputs.contexts import Context
from torchbandits.bandit.inputs.examples import Example
from torchbandits.features.maps.steps import WARM_UP

REVIEW_EVERY = 32  # rewards


class History:
    """`memory` holds the latest examples, from which a new map learns.

    Until the statistics are `settled`, `unreviewed` holds every example, and they are fitted anew
    each time its length doubles. After that it holds those since the last review.
    """

    def __init__(self, memory: int, sample: Sequence[Context] = ()) -> None:
        self.memory: deque[Example] = deque(maxlen=memory)
        self.count = 0  # examples since this object was made
        self.unreviewed: list[Example] = []
        self.settled = bool(sample)
        # Some of the sample, for the statistics of a map that is added before rewards are many.
        count = min(len(sample), WARM_UP, memory)
        self.sample = [sample[step * len(sample) // count] for step in range(count)]

    def remember(self, examples: Sequence[Example], for_review: bool) -> bool:
        """Says whether the statistics are now due."""
        self.memory.extend(examples)
        self.count += len(examples)
        if self.sample and len(self.memory) >= len(self.sample):
            self.sample = []
        if not for_review:
            return False
        self.unreviewed += examples
        return len(self.unreviewed) % REVIEW_EVERY == 0 or self.refit_is_due

    def latest_contexts(self) -> list[Context]:
        return [*self.sample, *(example.context for example in self.memory)][-WARM_UP:]

    @property
    def refit_is_due(self) -> bool:
        return not self.settled and len(self.unreviewed).bit_count() == 1

    @property
    def until_due(self) -> int:
        """How many more rewards until a refit or a review."""
        count = len(self.unreviewed)
        review = REVIEW_EVERY - count % REVIEW_EVERY
        return review if self.settled else min(review, (1 << count.bit_length()) - count)
