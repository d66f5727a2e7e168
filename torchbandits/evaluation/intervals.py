"""Intervals for a mean that hold however often a growing log is read."""

import math

import numpy as np

MIXING_ROWS = 500  # m: an interval is within 10% of its narrowest from 1,000 rows to 100,000


def mean_bounds(
    terms: np.ndarray, least: float, most: float, confidence: float
) -> tuple[float, float]:
    """The ends for the mean of `terms`, `[rows]`. A row yet unseen lies from `least` to `most`.

    It is the interval of empirical likelihood (Owen 2001): the means of all distributions q with
    −2·Σ log(n·q_i) ≤ c. Those may give the rest of their mass to an unseen row, so a log that
    happens to lack the rare large terms does not look certain, as it does to a normal interval.

    One reading would take c from χ². Here c = (1 + m/n)·log((1 + n/m)/α²), the boundary that a
    random walk ever crosses with the chance α = 1 − `confidence` (Robbins 1970). So it is an
    asymptotic confidence sequence (Waudby-Smith et al. 2024). It asks only that each term is
    unbiased given the earlier rows, as it is when a policy learns while it logs. Where their
    means change, it holds their average so far.
    """
    growth = len(terms) / MIXING_ROWS
    slack = (1 + 1 / growth) * math.log((1 + growth) / (1 - confidence) ** 2) / (2 * len(terms))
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
