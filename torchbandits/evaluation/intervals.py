"""Intervals for a mean that hold however often a growing log is read."""

import math

import numpy as np

FIRST_READ = 200  # rows, from which on an interval holds at all times


def mean_bounds(
    terms: np.ndarray, least: float, most: float, confidence: float
) -> tuple[float, float]:
    """The ends for the mean of `terms`, `[rows]`. A row yet unseen lies from `least` to `most`.

    It is the interval of empirical likelihood (Owen 2001): the means of all distributions q with
    −2·Σ log(n·q_i) ≤ c. Those may give the rest of their mass to an unseen row, so a log that
    happens to lack the rare large terms does not look certain, as it does to a normal interval.

    One reading would take c from χ² with one degree of freedom. Here c = χ²₃ + log(n/m), the
    boundary that a random walk crosses with that chance at any time from m on (Robbins and
    Siegmund 1970). So it is an asymptotic confidence sequence. It asks only that each term is
    unbiased given the earlier rows, as it is when a policy learns while it logs. Where their
    means change, it holds their average so far.
    """
    from scipy.special import chdtri  # slow to import

    rows = len(terms)
    slack = (chdtri(3, 1 - confidence) + math.log(max(rows / FIRST_READ, 1))) / (2 * rows)
    return -_largest_mean(-terms, -least, slack), _largest_mean(terms, most, slack)


def _largest_mean(terms: np.ndarray, most: float, slack: float) -> float:
    """By duality, the least over η ≥ `most` of η − exp(mean log(η − term) − slack)."""
    from scipy.optimize import brentq

    most = max(most, float(terms.max()))
    if not (unit := float((most - terms).max())):
        return most
    gaps = (most - terms) / unit

    def slope(log_margin: float) -> float:
        shifted = gaps + math.exp(log_margin)
        return slack - np.log(shifted).mean() - math.log((1 / shifted).mean())

    smallest, largest = -30.0, 15.0  # of log(η − most); the slope rises to `slack`
    margin = math.exp(
        smallest if slope(smallest) >= 0 else brentq(slope, smallest, largest, xtol=1e-3)
    )
    return most + unit * (margin - math.exp(np.log(gaps + margin).mean() - slack))
