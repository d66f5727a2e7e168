"""The past rounds of each run, for networks to be trained on and for agents to learn again."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from torchbandits.problem import Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change, Reindex
from torchbandits.state import Stateful, Tensors

FIRST_ROOM, GROWTH = 64, 1.25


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


class History(Stateful):
    """The last `memory` rounds, or with None all of them, each of `columns` numbers.

    No row is ever overwritten, so another thread may read `rows` while more come.
    """

    counters = ("filled",)
    precise = ("rewards",)
    columns: Tensor
    arms: Tensor
    rewards: Tensor

    def __init__(self, problem: Problem, columns: int, memory: int | None = None) -> None:
        super().__init__()
        empty = torch.zeros(problem.runs, 0, dtype=torch.float64, device="cpu")
        self.register_buffer("columns", empty.new_zeros(problem.runs, 0, columns).to(problem.dtype))
        self.register_buffer("arms", empty.long())
        self.register_buffer("rewards", empty)
        self.filled, self.memory, self.per_arm = 0, memory, problem.per_arm

    @property
    def size(self) -> int:
        return min(self.filled, self.memory or self.filled)

    @property
    def rows(self) -> Rows:
        in_use = slice(self.filled - self.size, self.filled)
        return Rows(self.columns, self.arms, self.rewards).at(in_use)

    def append(self, columns: Tensor, arm: Tensor, reward: Tensor) -> None:
        """`columns` is `[runs, columns]`, and the others are `[runs]`."""
        if self.filled == self.arms.shape[1]:
            self.replace(self.rows)
        row = self.filled
        self.columns[:, row], self.arms[:, row], self.rewards[:, row] = columns, arm, reward
        self.filled += 1

    def sample(self, count: int, random: Randomness) -> Rows:
        """`count` rounds, drawn with replacement."""
        picks = (random.uniform((count,), self.rewards) * self.size).long()
        return self.rows.at(picks)

    def keep_last(self, count: int) -> None:
        if self.size > count:
            self.replace(self.rows.last(count))

    def stored(self) -> Tensors:
        return {name: part.contiguous() for name, part in self.rows._asdict().items()}

    def restore(self, tensors: Tensors) -> None:
        runs, _, width = self.columns.shape
        size = tensors["arms"].shape[-1] if "arms" in tensors else 0
        shapes = {"columns": (runs, size, width), "arms": (runs, size), "rewards": (runs, size)}
        if {name: part.shape for name, part in tensors.items()} != shapes:
            raise ValueError(f"the history does not have {runs} runs of {width} columns")
        self.replace(Rows(*(tensors[name].to(self.get_buffer(name)) for name in Rows._fields)))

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
        self.filled = rows.size
