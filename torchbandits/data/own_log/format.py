"""The log's rows and columns. `docs/formats.md` describes them for users."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

FORMAT = 2
MARKER = "torchbandits_log"  # each row states its own format, so a file may hold several
FIRST_COLUMNS = (MARKER, "id", "time", "arm", "propensity", "reward", "available")  # of format 1
TEXT = "text"  # holds a context that is a string
CONTEXT_PREFIX = "context."  # before each column of a row, and each entry of an array
REST = "context"  # holds whatever has no column of its own
FIXED_COLUMNS = (*FIRST_COLUMNS, "decided", "slate", "slot", "cost", "arm_features", "form", REST)


class LogRow(NamedTuple):
    """One rewarded decision, with each value in the type that the bandit was given."""

    id: str
    arm: str | int
    propensity: float  # in a slate, given the slots above
    reward: float
    context: Any = None
    available: Sequence[str | int] | int | None = None  # the arms on offer, or only their number
    decided: float | None = None  # in seconds since 1970, as is the next
    rewarded: float | None = None
    slate: str | None = None
    slot: int | None = None  # from 0
    cost: float | None = None
    arm_features: Any = None  # as they were shown


def entry_names(shape: Sequence[int]) -> list[str]:
    """An array's columns, less the prefix: 0, 1, … for a vector and 0.0, 0.1, … for a matrix."""
    return [".".join(map(str, index)) for index in product(*map(range, shape))]


def shape_of_entries(names: Sequence[str]) -> tuple[int, ...] | None:
    """The shape whose `entry_names` these are, if there is one."""
    if not names or not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", names[-1]):
        return None
    shape = tuple(int(last) + 1 for last in names[-1].split("."))
    return shape if math.prod(shape) == len(names) and entry_names(shape) == list(names) else None
