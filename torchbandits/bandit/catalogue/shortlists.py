"""Which of many items the policy gets to score."""

import zlib

import numpy as np

from torchbandits.bandit.serving.spending import Spending

RANDOM_SHARE = 0.25  # of a shortlist


def shortlist_length(usual: int, size: int) -> int:
    """A long slate must leave the policy a choice."""
    return max(usual, size + int(RANDOM_SHARE * usual))


def shortlist(
    values: np.ndarray, available: np.ndarray, length: int, seeds: list[int], first: np.ndarray
) -> np.ndarray:
    """The sorted positions of those in `first`, of the best by `values`, and of a random sample.

    The sample follows from `seeds`, so the same request gets the same shortlist until a reward
    comes. A propensity is then the item's whole chance, and no chance given a lucky draw.
    """
    rows = None if available.all() else np.flatnonzero(available)
    values = values if rows is None else values[rows]
    best = _best(values, length - int(RANDOM_SHARE * length))
    drawn = np.random.default_rng(seeds).choice(len(values), length, replace=False)
    ranked = np.concatenate([best, drawn])
    ranked = np.concatenate([first, ranked if rows is None else rows[ranked]])
    return np.array(sorted(list(dict.fromkeys(ranked.tolist()))[:length]))


def within_budget(
    values: np.ndarray, available: np.ndarray, costs: np.ndarray, spending: Spending, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The values net of their costs, and the best `size` items that need no saving up for."""
    rows = np.flatnonzero(available & (costs <= spending.budget))
    if len(rows) < size:
        rows = np.flatnonzero(available)
        rows = rows[_best(-costs[rows], size)]
    net = values - spending.pacer.price.item() * costs
    return net, rows[_best(net[rows], size)]


def seeds_of(seed: int, rewards: int, context: np.ndarray) -> list[int]:
    return [seed % 2**64, rewards, zlib.crc32(context.tobytes())]


def _best(values: np.ndarray, count: int) -> np.ndarray:
    """Their positions, the best first."""
    best = np.argpartition(values, -count)[-count:]
    return best[np.argsort(-values[best], kind="stable")]
