"""An interval for a mean of weighted rewards, where a few rows may carry most of the sum."""

from statistics import NormalDist

from torch import Tensor

UNSEEN_ROWS = 0.5  # as in Jeffreys' interval for a click rate


def mean_bound(terms: Tensor, extreme: Tensor, level: float) -> Tensor:
    """The `level` quantile of the mean of `terms`, `[rows]`, under the Bayesian bootstrap.

    The normal interval fails when clicks are rare or weights heavy: a log that happens to miss
    the large terms looks both low and certain. So half a row with the term `extreme` joins the
    data, and the quantile follows the skew, by Wilson and Hilferty's formula for a gamma.
    """
    mean = terms.mean()
    seen, unseen = terms - mean, extreme - mean
    spread = (seen.square().sum() + UNSEEN_ROWS * unseen.square()).sqrt()
    unit = spread.where(spread > 0, 1)
    skew = 2 * ((seen / unit).pow(3).sum() + UNSEEN_ROWS * (unseen / unit).pow(3))
    step = NormalDist().inv_cdf(level) / 6 - skew / 36
    deviations = 2 * step * (3 + 3 * skew * step + (skew * step).square())
    return mean + (UNSEEN_ROWS * unseen + spread * deviations) / (len(terms) + UNSEEN_ROWS)
