"""Columns that every map gains: a decision's slot, and its item's own record."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

STEPS = 3  # slots below the first with an effect of their own; further down it is logarithmic
POSITIONS = STEPS + 1
APPENDED = POSITIONS + 1
STEP = 0.5  # beside features of mean square length 1


def appended_values(slots: Sequence[int], records: Sequence[float] | np.ndarray) -> np.ndarray:
    """`[rows, APPENDED]`. The first slot's are all zero, as are those of a single decision."""
    return np.column_stack([[position_values(slot) for slot in slots], records])


@lru_cache(maxsize=1_024)
def position_values(slot: int) -> tuple[float, ...]:
    steps = (STEP * (slot > above) for above in range(STEPS))
    return *steps, STEP * math.log(max(slot / STEPS, 1))
