"""What makes a log a fair sample: which of its rows count, and with what chance each was drawn."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from torchbandits.checks import require_between
from torchbandits.data.csv_log import LogRow
from torchbandits.limits import LARGEST_REWARD

HEARD = 0.99  # the share of each outcome that must have come by a decision's age, for it to count
FEWEST_SILENT = 20  # decisions, before a log of nothing but clicks is taken to lack its misses
UNLIKE_DELAYS = 1.95  # Kolmogorov and Smirnov's statistic, at a chance of 1 in 1,000
GROUPS = 5  # into which a column's values are gathered
DEVIATIONS = 5.0  # high, since every column is tested
DAY = 86_400


class Sample(NamedTuple):
    kept: list[int]  # positions among the rows, in the order of the decisions
    reward: np.ndarray  # `[kept]`
    held_back: list[int]  # rewarded rows that are too recent
    unanswered: int


def fair_sample(rows: Sequence[LogRow], expired_reward: float | None, has_waiting: bool) -> Sample:
    """The decisions that would be in the log whatever their reward had been.

    If clicks are heard sooner than misses, the latest rows are all clicks, and the other way round
    all misses. So where the delays differ, a decision counts only once it is older than the slower
    outcome's. Where they do not, every rewarded one counts. Silence is a miss in a log that has
    only clicks, and otherwise says nothing. `has_waiting` is whether `rows` lack no decision.
    """
    if expired_reward is not None:
        require_between("`expired_reward`", expired_reward, -LARGEST_REWARD, LARGEST_REWARD)
    positions = _one_row_a_decision(rows)
    table = [(rows[at].decided, rows[at].rewarded, rows[at].reward) for at in positions]
    columns = np.array(table, float).reshape(-1, 3).T
    order = columns[0].argsort(kind="stable") if np.isfinite(columns[0]).all() else slice(None)
    positions, (decided, rewarded, reward) = positions[order], columns[:, order]
    if (silent := np.isnan(reward)).all() and (expired_reward is None or not rows):
        raise ValueError("the log holds no rewarded decision yet")
    age, delay = np.nanmax(columns[:2], initial=0) - decided, rewarded - decided
    heard = ~silent & np.isfinite(delay)
    is_high = _is_high(reward, heard)
    slowest = max(_longest(delay[heard & is_high]), _longest(delay[heard & ~is_high]))
    if expired_reward is None and (reward[~silent] == 1).all():
        expired_reward = 0 if (silent & ~(age < slowest)).sum() >= FEWEST_SILENT else None
    # Delays are compared in decisions, so that they are all 0 for a caller who rewards at once.
    times = np.sort(decided)
    waited = (times.searchsorted(rewarded) - times.searchsorted(decided, "right")).clip(0)
    is_skewed = _differ(waited[heard & is_high], waited[heard & ~is_high])
    if expired_reward is not None and silent.any():  # a CSV log tells of a silence only later
        reward, is_skewed = np.where(silent, expired_reward, reward), True
        slowest = max(slowest, _longest(delay[silent & np.isfinite(delay)]))
    is_recent = age < slowest
    if not is_skewed or (has_waiting and not (silent & is_recent).any()):
        is_recent[:] = False
    kept = ~is_recent & ~np.isnan(reward)
    held_back = positions[is_recent & ~silent].tolist()
    return Sample(positions[kept].tolist(), reward[kept], held_back, int((silent & ~kept).sum()))


def _one_row_a_decision(rows: Sequence[LogRow]) -> np.ndarray:
    """A reward replaces the row that had none, and a row that a backup repeats counts once."""
    latest: dict[tuple[str, float | None], int] = {}
    for position, row in enumerate(rows):
        key = (row.id, row.decided) if row.id and row.decided is not None else ("", -1 - position)
        if row.reward is not None or key not in latest:
            latest[key] = position
    return np.fromiter(latest.values(), int)


def _is_high(reward: np.ndarray, heard: np.ndarray) -> np.ndarray:
    """Two kinds of outcome: clicks and misses, sales and none, or the upper half and the lower."""
    middle = np.median(reward[heard]) if heard.any() else 0
    return reward > middle if (reward[heard] > middle).any() else reward >= middle


def _longest(delays: np.ndarray) -> float:
    return float(np.quantile(delays, HEARD)) if len(delays) else 0.0


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """The two-sample test: the largest gap between the distributions, times √(mn/(m + n))."""
    if not (len(first) and len(second)):
        return False
    both = np.concatenate([first, second])
    one, other = (np.sort(each).searchsorted(both, "right") / len(each) for each in (first, second))
    return abs(one - other).max() * (len(first) * len(second) / len(both)) ** 0.5 > UNLIKE_DELAYS


def estimated_propensities(
    arm: np.ndarray, strata: np.ndarray, time: np.ndarray | None, columns: Mapping[str, pd.Series]
) -> np.ndarray:
    """Each row's arm's share of the rows in its stratum, `[rows]`. Both count from 0.

    That is its propensity if arms were assigned at random. Shares that change from day to day, as
    in a test that is ramped up, are taken by day. A column that predicts the arm is refused.
    """
    strata = _codes(strata)
    if time is not None:
        day, moment = _codes(time // DAY), pd.Series(time)
        if max(_dependence(groups, arm, strata) for groups in (day, _grouped(moment))) > DEVIATIONS:
            strata = _codes(strata * (day.max() + 1) + day)
        within = moment.groupby(strata).rank(pct=True)
        columns = {**columns, "time of day": within}
    for name, column in columns.items():
        if _dependence(_grouped(column), arm, strata) > DEVIATIONS:
            raise ValueError(
                f"the arm played depends on the column {name!r}, so its share of the rows is not "
                "its propensity: give the true ones as `propensity`, or, if the column is an "
                "outcome of the arm, list it in `ignore`"
            )
    pairs = _codes(strata * (arm.max() + 1) + arm)
    return np.bincount(pairs)[pairs] / np.bincount(strata)[strata]


def _codes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _grouped(column: pd.Series) -> np.ndarray:
    """By quantile for many different numbers, and else the commonest values and the rest."""
    if pd.api.types.is_numeric_dtype(column) and column.nunique() > GROUPS:
        return _codes(np.ceil(column.rank(pct=True).fillna(0).to_numpy() * GROUPS))
    codes = pd.factorize(column.map(ascii))[0]
    return _codes(np.minimum((-np.bincount(codes)).argsort().argsort(), GROUPS)[codes])


def _dependence(groups: np.ndarray, arm: np.ndarray, strata: np.ndarray) -> float:
    """Pearson's χ² of groups by arms, given the strata, in standard deviations.

    The count due in a cell is Σ_s n(group, s)·n(s, arm)/n(s). Wilson and Hilferty's cube root
    makes the statistic about normal.
    """
    ones, arm = np.ones(len(arm)), _codes(arm)
    seen = sparse.csr_array((ones, (groups, arm))).toarray()
    shares = sparse.csr_array((1 / np.bincount(strata)[strata], (strata, arm)))
    due = (sparse.csr_array((ones, (groups, strata))) @ shares).toarray()
    if (freedom := (len(seen) - 1) * (seen.shape[1] - 1)) == 0:
        return 0.0
    # A single row where hardly any is due would otherwise pass for a pattern.
    statistic, variance = ((seen - due) ** 2 / np.maximum(due, 1)).sum(), 2 / (9 * freedom)
    return float((np.cbrt(statistic / freedom) - 1 + variance) / np.sqrt(variance))
