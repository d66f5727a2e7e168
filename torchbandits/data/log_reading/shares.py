"""Propensities for a log that has none, on the assumption that arms were assigned at random."""

import numpy as np
import pandas as pd

GROUPS = 5  # into which a column's values are gathered
DEVIATIONS = 5.0  # high, since every column is tested


def shares(arm: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Each row's arm's share of the rows in its stratum, `[rows]`. Both count from 0."""
    pairs = np.unique(strata * (arm.max() + 1) + arm, return_inverse=True)[1]
    return np.bincount(pairs)[pairs] / np.bincount(strata)[strata]


def require_random_assignment(contexts: pd.DataFrame, arm: np.ndarray, strata: np.ndarray) -> None:
    """Shares are wrong where the context says which arm was played. Tests the largest stratum."""
    rows = strata == np.bincount(strata).argmax()
    for name, column in contexts[rows].items():
        if _dependence(_grouped(column), np.unique(arm[rows], return_inverse=True)[1]) > DEVIATIONS:
            raise ValueError(
                f"the arm played depends on the column {name!r}, so its share of the rows is not "
                "its propensity: give the true ones as `propensity`, or, if the column is an "
                "outcome of the arm, list it in `ignore`"
            )


def _grouped(column: pd.Series) -> np.ndarray:
    """By quantile for many different numbers, and else the commonest values and the rest."""
    if pd.api.types.is_numeric_dtype(column) and column.nunique() > GROUPS:
        groups = np.ceil(column.rank(pct=True).fillna(0).to_numpy() * GROUPS)
    else:
        codes = pd.factorize(column.map(ascii))[0]
        groups = np.minimum((-np.bincount(codes)).argsort().argsort(), GROUPS)[codes]
    return np.unique(groups, return_inverse=True)[1]


def _dependence(groups: np.ndarray, arm: np.ndarray) -> float:
    """Pearson's χ² in standard deviations, by Wilson and Hilferty's cube root."""
    seen = np.zeros((groups.max() + 1, arm.max() + 1))
    np.add.at(seen, (groups, arm), 1)
    due = seen.sum(1, keepdims=True) * seen.sum(0) / len(arm)
    if (freedom := (len(seen) - 1) * (seen.shape[1] - 1)) == 0:
        return 0.0
    # A single row where hardly any is due would otherwise pass for a pattern.
    statistic, variance = ((seen - due) ** 2 / np.maximum(due, 1)).sum(), 2 / (9 * freedom)
    return float((np.cbrt(statistic / freedom) - 1 + variance) / np.sqrt(variance))
