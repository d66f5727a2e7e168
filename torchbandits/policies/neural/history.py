"""The last rounds of each run, from which a network's batches are drawn."""

import torch
from torch import Tensor
from torch.nn import functional

from torchbandits.problem import Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change
from torchbandits.state import Stateful

FIRST_ROOM = 256


class History(Stateful):
    """It grows to `memory` rounds, and then each new round replaces the oldest."""

    counters = ("appended",)
    precise = ("rewards",)
    inputs: Tensor  # `[runs, room, width]`
    arms: Tensor  # `[runs, room]`
    rewards: Tensor

    def __init__(self, problem: Problem, width: int, memory: int) -> None:
        super().__init__()
        self.memory, self.appended, self.per_arm = memory, 0, problem.per_arm
        room = torch.zeros(problem.runs, 0, dtype=torch.float64, device="cpu")
        self.register_buffer("inputs", room.new_zeros(*room.shape, width, dtype=problem.dtype))
        self.register_buffer("arms", room.long())
        self.register_buffer("rewards", room)

    @property
    def size(self) -> int:
        return min(self.appended, self.memory)

    def append(self, inputs: Tensor, arm: Tensor, reward: Tensor) -> None:
        place = self.appended % self.memory
        if place == self.arms.shape[1]:
            more = min(max(place, FIRST_ROOM), self.memory - place)
            self.inputs = functional.pad(self.inputs, (0, 0, 0, more))
            self.arms = functional.pad(self.arms, (0, more))
            self.rewards = functional.pad(self.rewards, (0, more))
        self.inputs[:, place], self.arms[:, place], self.rewards[:, place] = inputs, arm, reward
        self.appended += 1

    def sample(self, count: int, random: Randomness) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs, arms and rewards of `count` rounds, drawn with replacement."""
        rows = (random.uniform((count,), self.rewards) * self.size).long()
        return self.inputs[:, rows], self.arms[:, rows], self.rewards[:, rows]

    def inherit(self, old: "History", change: Change) -> None:
        """For one run. Where each arm has its own weights, a removed arm's rounds go."""
        order = torch.arange(old.appended - old.size, old.appended, device=old.arms.device)
        order, places = order % old.memory, old.arms.new_full((change.arms.before,), -1)
        places[change.arms.source] = old.arms.new_tensor(change.arms.target)
        arms = places[old.arms[:, order]] if self.per_arm else old.arms[:, order] * 0
        kept = arms[0] >= 0
        late = self.inputs.shape[-1] - old.inputs.shape[-1]
        self.inputs = functional.pad(old.inputs[:, order[kept]], (0, late))
        self.arms, self.rewards = arms[:, kept], old.rewards[:, order[kept]]
        self.appended = self.arms.shape[1]
