"""The first rounds, which are kept so that they can be learned again."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchbandits.problem import Layout, Problem
from torchbandits.reindexing import Change
from torchbandits.state import Viewed


class Opening(Viewed):
    """The played columns, the arms and the rewards of the first `length` rounds."""

    precise = ("outcomes",)
    columns: Tensor  # `[length, runs, 1, columns]`
    outcomes: Tensor  # `[length, 4, runs]`: a lesson's three entries, and the reward as it came

    def __init__(self, problem: Problem, length: int) -> None:
        super().__init__()
        self.layout = problem.layout
        shape = length, problem.runs, 1, problem.layout.columns
        outcomes = torch.zeros(length, 4, problem.runs, dtype=torch.float64, device="cpu")
        self.register_buffer("columns", torch.zeros(shape, dtype=problem.dtype, device="cpu"))
        self.register_buffer("outcomes", outcomes)

    @cached_property
    def views(self) -> Any:
        return self.columns.numpy(), self.outcomes.numpy()

    def close(self) -> None:
        self.columns, self.outcomes = self.columns[:0].clone(), self.outcomes[:0].clone()

    def inherit(self, old: Self, change: Change) -> None:
        """A new map's past features are unknown, so it ends the opening."""
        if change.maps.added or len(old.columns) != len(self.columns):
            self.close()
            return
        for name in self.layout.names:
            source = _columns_of(old.layout, name)
            target = _columns_of(self.layout, name)[: len(source)]
            self.columns[..., target] = old.columns[..., source[: len(target)]]
        places = self.outcomes.new_full((change.arms.before + 1,), -1)
        places[change.arms.source] = places.new_tensor(change.arms.target)
        self.outcomes = old.outcomes.clone()
        self.outcomes[:, 0] = places[old.outcomes[:, 0].long()]


def _columns_of(layout: Layout, name: str) -> list[int]:
    return [column for column in layout.index[layout.position(name)].tolist() if column >= 0]


def centre_and_reach(rewards: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The mean of `[rounds, runs]` and the largest distance from it, with one outlier cut."""
    median = rewards.median(0).values
    distances = (rewards - median).abs().sort(0).values
    usual = distances[max(len(rewards) - 2, 0)]
    reach = distances[-1].minimum(usual.where(usual > 0, torch.inf))
    return median + (rewards - median).clamp(-clip * reach, clip * reach).mean(0), reach
