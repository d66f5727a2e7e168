"""Rewards of unknown offset and scale, brought to the unit that the defaults assume."""

import torch
from torch import Tensor

from torchbandits.state import Stateful

SPREAD = 0.5  # the standard deviation of a fair click


class RunningUnits(Stateful):
    """Centres and scales each run's rewards by the mean and deviation of those seen so far."""

    counters = ("count",)
    precise = ("mean", "squares")
    mean: Tensor
    squares: Tensor

    def __init__(self, runs: int) -> None:
        super().__init__()
        self.count = 0
        for name in self.precise:
            self.register_buffer(name, torch.zeros(runs, dtype=torch.float64, device="cpu"))

    @property
    def unit(self) -> Tensor:
        """One standard unit, in the rewards' own, `[runs]`; 1 until they differ."""
        unit = (self.squares / max(self.count, 1)).sqrt() / SPREAD
        return unit.where(unit > 0, 1)

    def standardise(self, reward: Tensor) -> Tensor:
        """Count `reward`, `[runs]`, in, and return it in standard units."""
        self.count += 1
        surprise = reward - self.mean
        self.mean += surprise / self.count
        self.squares += surprise * (reward - self.mean)
        return self.convert(reward)

    def convert(self, reward: Tensor) -> Tensor:
        """`reward`, `[runs]`, in standard units."""
        return ((reward - self.mean) / self.unit).to(reward.dtype)

    def restore(self, values: Tensor) -> Tensor:
        """Standardised values, `[..., runs, arms]`, in the rewards' own units."""
        return self.mean[:, None] + self.unit[:, None] * values
