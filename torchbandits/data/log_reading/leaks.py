"""Columns of a log that are no part of the context: ids, times, and echoes of the outcome."""

import re

import numpy as np
import pandas as pd

FEWEST_ROWS = 40  # below this, a column may match the arms or the rewards by chance
OWN_VALUE_SHARE = 0.5  # an identifier has at least this many different values for each row
CHANCE = 1e-6  # that an honest column lines up with the rewards as an outcome does
FIRST_EPOCH_SECOND = 1e9  # September 2001

_IDENTIFIER = re.compile(r"(^|[\W_])(?i:id|uuid|guid|index)$|[a-z](Id|ID)$|^Unnamed: \d+$")
_TIME = re.compile(r"(?i)^(time|date|datetime|ts)$|timestamp|(ed|time)_(at|utc)$")
_PROPENSITY = re.compile(r"(?i)^(propensity|pscore|propensity_score|probability|prob)$")
_OUTCOME = re.compile(
    r"(?i)^((is|has|did|was|n|num)_)?(visit|click|open|view|conver|purchas|order|bought|sign_?up"
    r"|(add(ed)?_to_)?cart|checkout|respon|repl)(s|e?d|e|ses?|ded|sions?|ted|y|ied)?$"
)
_NOTHING = ("", "0", "0.0", "nan", "none", "<na>", "false", "no", "n")
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([T ].*)?"


def is_identifier_name(name: str) -> bool:
    return bool(_IDENTIFIER.search(name))


def why_left_out(column: pd.Series, arm: np.ndarray, reward: np.ndarray) -> str | None:
    """A reason that ends the sentence "it was left out because it …", or None to keep it."""
    name, (codes, values) = str(column.name), _factorize(column)
    numeric = pd.api.types.is_numeric_dtype(column)
    varied = len(column) >= FEWEST_ROWS and len(values) > OWN_VALUE_SHARE * len(column)
    if _TIME.search(name) or _holds_times(column):
        return "holds times"
    if _PROPENSITY.search(name):
        return "holds propensities"
    if name.lower() == "id" or (varied and (is_identifier_name(name) or _counts_up(column))):
        return "is an identifier"
    if len(values) == 1:
        return "never varies"
    if len(column) >= FEWEST_ROWS + 2 * arm.max() and _is_function_of(codes, arm):
        return "follows from the arm played"
    if len(column) >= FEWEST_ROWS and _echoes(column, codes, reward):
        return "follows from the reward"
    if _comes_after(codes, values, reward):
        return "is filled only after a reward"
    if _OUTCOME.search(name) and _comes_before(codes, values, reward):
        return "is an outcome on the way to the reward"
    if varied and not numeric:
        return "is an identifier or free text"
    return None


def _factorize(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    hashable = column.astype(str) if column.dtype == object else column
    codes, values = pd.factorize(hashable, use_na_sentinel=False)
    return codes, pd.Index(values)


def _holds_times(column: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(column):
        return False
    words = column.dropna().head(1_000).astype(str)
    return bool((words != "").any() and words[words != ""].str.fullmatch(_DATE).all())


def _counts_up(column: pd.Series) -> bool:
    """Row numbers and epoch times are in order."""
    if not pd.api.types.is_numeric_dtype(column):
        return False
    in_order = column.is_monotonic_increasing or column.is_monotonic_decreasing
    return in_order and bool(((column % 1 == 0) | (column > FIRST_EPOCH_SECOND)).all())


def _is_function_of(codes: np.ndarray, groups: np.ndarray) -> bool:
    """Whether `codes` has one value in each of the `groups`. Both count from 0."""
    value = np.empty(groups.max() + 1, dtype=codes.dtype)
    value[groups] = codes
    return bool((value[groups] == codes).all())


def _echoes(column: pd.Series, codes: np.ndarray, reward: np.ndarray) -> bool:
    """A copy of the reward, or a column such as revenue that is empty just when the reward is 0."""
    levels, groups = np.unique(reward, return_inverse=True)
    if 2 * len(levels) <= len(reward) and _is_function_of(codes, groups):
        return True
    empty = (column.isna() | column.isin([0, ""])).to_numpy()
    if empty.any() and not empty.all() and (empty == (reward == 0)).all():
        return True
    order = reward.argsort()
    ranked = column.iloc[order]
    monotone = pd.api.types.is_numeric_dtype(column) and ranked.is_monotonic_increasing
    return bool(monotone and codes.max() + 1 >= len(levels) > 2)


def _comes_after(codes: np.ndarray, values: pd.Index, reward: np.ndarray) -> bool:
    """As the money spent comes after a visit: it is there in rewarded rows only."""
    return _implies(_is_filled(codes, values), reward > reward.min())


def _comes_before(codes: np.ndarray, values: pd.Index, reward: np.ndarray) -> bool:
    """As a visit comes before a purchase. So does being a member, so the name must say it too."""
    return _implies(reward > reward.min(), _is_filled(codes, values))


def _is_filled(codes: np.ndarray, values: pd.Index) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(values):
        return (values.astype("float64").fillna(0).to_numpy() != 0)[codes]
    return np.array([str(value).lower() not in _NOTHING for value in values])[codes]


def _implies(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether `second` holds wherever `first` does, in too many rows for chance."""
    return bool(second[first].all() and second.mean() ** first.sum() < CHANCE)
