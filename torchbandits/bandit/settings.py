"""The arguments of a `Bandit` that are saved with it."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from torchbandits.bandit.inputs import as_number
from torchbandits.checks import require_between, require_choice, require_count, require_positive
from torchbandits.features.pipeline import OUTPUT_STEPS, Preparation
from torchbandits.limits import LARGEST_REWARD, MAX_ARMS

DTYPES = {"float32": torch.float32, "float64": torch.float64}
# No state depends on these, so they can be set at any time, and workers may differ in them.
FREE_SETTINGS = ("floor", "max_pending", "expire_after", "expired_reward")


@dataclass(frozen=True)
class Settings:
    """`Bandit` explains each. `policy` is None for one that a factory makes."""

    reward: Literal["binary", "real"]
    policy: str | None
    options: dict[str, Any]
    floor: float
    text: str | None
    standardise: bool
    exclusive: bool
    noise: float | None
    norm_bound: float | None
    horizon: int | None
    max_pending: int | None
    expire_after: float | None
    expired_reward: float | None
    memory: int
    seed: int
    dtype: str
    preparation: dict[str, bool | None] | None = None
    shortlist: int = 0  # items that the policy scores; 0 gives every arm a place in it
    budget: float | None = None

    def __post_init__(self) -> None:
        require_choice("reward", self.reward, ("binary", "real"))
        require_choice("dtype", self.dtype, DTYPES)
        require_between("floor", self.floor, 0, 1)
        require_count("memory", self.memory, least=0)
        require_count("shortlist", self.shortlist, 0, MAX_ARMS)
        if self.budget is not None:
            require_between("budget", self.budget, 0, LARGEST_REWARD)
        require_count("seed", self.seed, least=-(2**63))
        for name in ("noise", "norm_bound", "expire_after"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        for name in ("horizon", "max_pending"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.expired_reward is not None:
            self.checked_reward(self.expired_reward, "expired_reward")
        if self.exclusive and self.reward != "binary":
            raise ValueError('exclusive=True needs reward="binary"')
        if self.noise is not None and self.reward != "real":
            raise ValueError('noise is the spread of real rewards, and needs reward="real"')
        Preparation.of(self.preparation)
        self.record()

    @cached_property
    def steps(self) -> Preparation:
        """`standardise` is the default of the steps that follow a map."""
        defaults = dict.fromkeys(OUTPUT_STEPS, self.standardise)
        return Preparation.of(self.preparation, **defaults)

    @property
    def prepares_outputs(self) -> bool:
        return any(getattr(self.steps, step) for step in OUTPUT_STEPS)

    def record(self) -> dict[str, Any]:
        """As JSON values."""
        try:
            return json.loads(json.dumps(asdict(self), default=np.generic.item))
        except TypeError:
            raise ValueError(
                "options must hold only numbers, strings and dicts of them, so that they can be "
                "saved; for other objects pass a factory as policy=…"
            ) from None

    def checked_reward(self, reward: Any, name: str = "reward") -> float:
        value = reward if type(reward) in (float, int, bool) else as_number(reward)
        if self.reward == "binary":
            if value not in (0, 1):
                raise ValueError(
                    f'{name} must be 0 or 1, not {reward!r:.60}; others need reward="real"'
                )
        elif value is None or not abs(value) <= LARGEST_REWARD:
            raise ValueError(
                f"{name} must be a finite number within ±{LARGEST_REWARD:g}, not {reward!r:.60}"
            )
        return float(value)
