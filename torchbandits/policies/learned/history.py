"""The past rounds that networks are trained on, and that agents learn again."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from torchbandits.problem import Problem
from torchbandits.reindexing import Change, Reindex
from torchbandits.state import Stateful

FIRST_ROOM, GROWTH = 64, 1.25
BLOCK = 1_024  # rows whose features are computed at a time


class Rows(NamedTuple):
    columns: Tensor  # of the arms that were played, `[runs, rows, columns]`
    arms: Tensor  # `[runs, rows]`
    rewards: Tensor  # `[runs, rows]`

    @property
    def size(self) -> int:
        return self.arms.shape[1]

    def at(self, rows: slice | Tensor) -> "Rows":
        return Rows(*(part[:, rows] for part in self))

    def last(self, count: int) -> "Rows":
        return self.at(slice(max(self.size - count, 0), None))

    def blocks(self) -> list["Rows"]:
        return [self.at(slice(start, start + BLOCK)) for start in range(0, self.size, BLOCK)]


class History(Stateful):
    """No stored row is ever overwritten, so another thread may read `rows` while more come."""

    counters = ("stored",)
    precise = ("rewards",)
    columns: Tensor
    arms: Tensor
    rewards: Tensor

    def __init__(self, problem: Problem, columns: int) -> None:
        super().__init__()
        empty = torch.zeros(problem.runs, 0, dtype=torch.float64, device="cpu")
        self.register_buffer("columns", empty.new_zeros(problem.runs, 0, columns).to(problem.dtype))
        self.register_buffer("arms", empty.long())
        self.register_buffer("rewards", empty)
        self.stored, self.per_arm = 0, problem.per_arm

    @property
    def rows(self) -> Rows:
        return Rows(self.columns, self.arms, self.rewards).at(slice(self.stored))

    def append(self, columns: Tensor, arm: Tensor, reward: Tensor) -> None:
        """`columns` is `[runs, columns]`, and the others are `[runs]`."""
        row = self.stored
        if row == self.arms.shape[1]:
            self.replace(self.rows)
        self.columns[:, row], self.arms[:, row], self.rewards[:, row] = columns, arm, reward
        self.stored += 1

    def keep_last(self, count: int) -> None:
        if self.stored > count:
            self.replace(self.rows.last(count))

    def inherit(self, old: Self, change: Change) -> None:
        self.replace(old.carried(old.rows, change.arms))

    def carried(self, rows: Rows, arms: Reindex) -> Rows:
        """For one run. A removed arm's rows go, unless the arms share what is learned."""
        places = rows.arms.new_full((arms.before,), -1 if self.per_arm else 0)
        places[arms.source] = places.new_tensor(arms.target)
        rows = rows._replace(arms=places[rows.arms])
        return rows.at(rows.arms[0] >= 0)

    def replace(self, rows: Rows) -> None:
        """Hold copies of `rows`, with room for more. Columns that they lack are zeros."""
        room = max(FIRST_ROOM, int(rows.size * GROWTH)) - rows.size
        lacking = self.columns.shape[-1] - rows.columns.shape[-1]
        self.columns = functional.pad(rows.columns, (0, lacking, 0, room))
        self.arms, self.rewards = (functional.pad(part, (0, room)) for part in rows[1:])
        self.stored = rows.size
