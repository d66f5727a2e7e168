"""Schedules: a number for each round t ≥ 1."""

from dataclasses import dataclass
from typing import Protocol

from torchbandits.checks import require_between, require_positive
from torchbandits.estimators.lasso import theorem_penalty
from torchbandits.problem import Problem

CLICK_NOISE = 0.5  # a reward on [0, 1] is sub-Gaussian with this σ


class Schedule(Protocol):
    def __call__(self, t: int, problem: Problem) -> float: ...


@dataclass(frozen=True)
class Decay:
    """scale·t^(−power). A policy fills in what is None with its default for the problem."""

    scale: float | None = None
    power: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None:
            require_between("a schedule's scale", self.scale, 0)
        if self.power is not None:
            require_between("a schedule's power", self.power, -1, 2)

    def __call__(self, t: int, problem: Problem) -> float:
        if self.scale is None or self.power is None:
            raise ValueError("a schedule on its own needs both scale and power")
        return self.scale * t**-self.power


@dataclass(frozen=True)
class TheoremPenalty:
    """`scale` times the least lasso penalty α_t at which the confidence sequence holds."""

    scale: float = 1.0
    delta: float = 0.1

    def __post_init__(self) -> None:
        require_positive("the penalty's scale", self.scale)
        require_between("delta", self.delta, 1e-12, 0.999)

    def __call__(self, t: int, problem: Problem) -> float:
        layout, noise = problem.layout, problem.noise or CLICK_NOISE
        return self.scale * theorem_penalty(t, noise, layout.models, layout.width, self.delta)


def filled(schedule: Schedule | None, default: Decay) -> Schedule:
    """`schedule`, with what it leaves open taken from `default`."""
    if schedule is None:
        return default
    if isinstance(schedule, Decay):
        return Decay(
            default.scale if schedule.scale is None else schedule.scale,
            default.power if schedule.power is None else schedule.power,
        )
    if not callable(schedule):
        raise ValueError(f"{schedule!r} is not a schedule; set the schedule's scale and power")
    return schedule
