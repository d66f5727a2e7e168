"""Which maps get a chart of their own. One that has a chart keeps it."""

import numpy as np
from numpy.typing import NDArray

LEADERS = 5
LEAST_WEIGHT = 0.02  # among thousands of maps of about equal weight, the leaders change at random
MOST_CHARTS = 20  # beyond these, only a map that comes first gets one


def leaders(weights: NDArray, count: int = LEADERS) -> list[int]:
    """The positions of the largest of `weights`, `[models]`, the largest first."""
    return np.argsort(-weights, kind="stable")[:count].tolist()


def newcomers(weights: NDArray, charted: list[int], final: bool) -> list[int]:
    """The leading maps that now get a chart."""
    leading = leaders(weights)
    if not final:
        room = LEADERS if len(charted) < MOST_CHARTS else 1
        notable = [j for j in leading[:room] if weights[j] >= LEAST_WEIGHT]
        leading = notable if notable or charted else leading[:1]
    return [j for j in leading if j not in charted]
