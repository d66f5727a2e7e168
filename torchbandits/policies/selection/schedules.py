"""Schedules: a positive number for each round t ≥ 1."""

import math
from dataclasses import dataclass
from typing import Protocol

from torchbandits.checks import require_between, require_positive
from torchbandits.problem import Problem


class Schedule(Protocol):
    def __call__(self, t: int, problem: Problem) -> float: ...


@dataclass(frozen=True)
class Decay:
    """scale·t^(−power)"""

    scale: float
    power: float = 0.5

    def __post_init__(self) -> None:
        require_between("scale", self.scale, 0)
        require_between("power", self.power, -1, 2)

    def __call__(self, t: int, problem: Problem) -> float:
        return self.scale * t**-self.power


@dataclass(frozen=True)
class TheoremPenalty:
    """`scale` times the least lasso penalty α_t at which the confidence sequence holds."""

    scale: float = 1.0
    delta: float = 0.1

    def __post_init__(self) -> None:
        require_positive("scale", self.scale)
        require_between("delta", self.delta, 1e-12, 1)

    def __call__(self, t: int, problem: Problem) -> float:
        models, dim = problem.layout.models, problem.layout.width
        z = math.log(2 * models / self.delta) + (math.log(math.log(dim)) if dim > math.e else 0)
        return (
            self.scale
            * 2
            * (problem.noise or 0.5)
            / math.sqrt(t)
            * math.sqrt(1 + (12 * z + 5 * math.sqrt(dim * z)) / math.sqrt(2))
        )
