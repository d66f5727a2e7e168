"""What a log's other columns are: its clock, ids, echoes of the outcome, or context."""

import re

import numpy as np
import pandas as pd

from torchbandits.data.numbers import holds_lists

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
_NOTHING = ("", "0", "0.0", "nan", "none", "<na>", "nat", "[]", "false", "no", "n")
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([T ].*)?"
_ISO_DATE = r"\d{4}-\d\d-\d\d([T ].*)?"


def is_identifier_name(name: str) -> bool:
    return bool(_IDENTIFIER.search(name))


def holds_times(column: pd.Series) -> bool:
    """By its name or by its look. `seconds_of` may still be unable to read them."""
    return bool(_TIME.search(str(column.name))) or _all_match(column, _DATE)


def seconds_of(column: pd.Series) -> np.ndarray | None:
    """Since 1970, `[rows]`, if each row has a time as in ISO 8601, or counted from 1970."""
    if _all_match(column, _ISO_DATE):
        times = pd.to_datetime(column.astype(str), format="ISO8601", utc=True, errors="coerce")
        seconds = (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    elif _TIME.search(str(column.name)) and not holds_lists(column):
        seconds = pd.to_numeric(column, errors="coerce").to_numpy("float64", na_value=np.nan)
        while 1000 * FIRST_EPOCH_SECOND < seconds.min() < np.inf:  # milliseconds, or finer
            seconds = seconds / 1000
    else:
        return None
    return seconds if np.isfinite(seconds).all() else None


def why_left_out(column: pd.Series, arm: np.ndarray, reward: np.ndarray) -> str | None:
    """A reason that ends the sentence "it was left out because it …", or None to keep it."""
    name, (codes, values) = str(column.name), _factorize(column)
    numeric = pd.api.types.is_numeric_dtype(column)
    varied = len(column) >= FEWEST_ROWS and len(values) > OWN_VALUE_SHARE * len(column)
    is_iso = _all_match(column, _ISO_DATE)  # the pipeline learns the hour and the weekday
    if holds_times(column) and not is_iso:
        return "holds times in another form than ISO 8601"
    if _PROPENSITY.search(name):
        return "holds propensities"
    if name.lower() == "id" or (varied and (is_identifier_name(name) or _counts_up(column))):
        return "is an identifier"
    if len(values) == 1:
        return "never varies"
    if len(column) >= FEWEST_ROWS + 2 * arm.max() and _is_function_of(codes, arm):
        return "follows from the arm played"
    if len(column) >= FEWEST_ROWS and _echoes(column, codes, values, reward):
        return "follows from the reward"
    if _comes_after(codes, values, reward):
        return "is filled only after a reward"
    if _OUTCOME.search(name) and _comes_before(codes, values, reward):
        return "is an outcome on the way to the reward"
    if varied and not (numeric or is_iso or holds_lists(column) or _holds_words(values)):
        return "is an identifier"
    return None


def _factorize(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    hashable = column.astype(str) if column.dtype == object else column
    codes, values = pd.factorize(hashable, use_na_sentinel=False)
    return codes, pd.Index(values)


def _holds_words(values: pd.Index) -> bool:
    return 2 * sum(" " in str(value) for value in values[:1_000]) > len(values[:1_000])


def _all_match(column: pd.Series, pattern: str) -> bool:
    if pd.api.types.is_numeric_dtype(column):
        return False
    words = column.dropna().head(1_000).astype(str)
    return bool((words != "").any() and words[words != ""].str.fullmatch(pattern).all())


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


def _echoes(column: pd.Series, codes: np.ndarray, values: pd.Index, reward: np.ndarray) -> bool:
    """A copy of the reward, or a column such as revenue that is empty just when the reward is 0."""
    levels, groups = np.unique(reward, return_inverse=True)
    if 2 * len(levels) <= len(reward) and _is_function_of(codes, groups):
        return True
    empty = ~_is_filled(codes, values)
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
