"""The columns of the CSV log that `Bandit` writes, and that `read_log` reads with no settings."""

import math
import re
from collections.abc import Sequence
from itertools import product

FORMAT = 1
MARKER = "torchbandits_log"
FIXED_COLUMNS = (MARKER, "id", "time", "arm", "propensity", "reward", "available")
TEXT_COLUMNS = ("id", "time", "available", "text")
CONTEXT_PREFIX = "context."


def entry_names(shape: Sequence[int]) -> list[str]:
    """An array's columns, less the prefix: 0, 1, … for a vector and 0.0, 0.1, … for a matrix."""
    return [".".join(map(str, index)) for index in product(*map(range, shape))]


def shape_of_entries(names: Sequence[str]) -> tuple[int, ...] | None:
    """The shape whose `entry_names` these are, if there is one."""
    if not names or not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", names[-1]):
        return None
    shape = tuple(int(last) + 1 for last in names[-1].split("."))
    return shape if math.prod(shape) == len(names) and entry_names(shape) == list(names) else None
