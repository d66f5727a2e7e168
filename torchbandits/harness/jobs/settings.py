"""The top-level keys of a job's config, checked."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

import torch

from torchbandits.checks import require_between, require_choice, require_count, require_positive
from torchbandits.devices import pick_device
from torchbandits.editions import CURRENT_EDITION
from torchbandits.features.pipeline import Preparation

DTYPES = {"float32": torch.float32, "float64": torch.float64}
MAX_HORIZON = 10**12
MAX_RUNS = 10**7


@dataclass(frozen=True)
class Settings:
    horizon: int | None
    runs: int | None
    seed: int
    device: str
    dtype: str
    compile: bool
    hindsight: bool | None
    tile_megabytes: float | None
    threads: int | None
    chart_points: int
    checkpoint_seconds: float
    chart_spacing: int = 1
    kernels: bool | None = None
    edition: int = CURRENT_EDITION
    preparation: dict[str, bool | None] | None = None

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        required = [field.name for field in fields(cls) if field.default is MISSING]
        if missing := [name for name in required if name not in config]:
            raise ValueError(f"the config has no key {missing[0]}; start its defaults with config")
        given = [field.name for field in fields(cls) if config.get(field.name) is not None]
        return cls(**{name: config[name] for name in (*required, *given)})

    def __post_init__(self) -> None:
        for name, most in (("horizon", MAX_HORIZON), ("runs", MAX_RUNS), ("threads", 1024)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), most=most)
        for name in ("compile", "hindsight", "kernels"):
            may_be_null = name != "compile" and getattr(self, name) is None
            if not (may_be_null or isinstance(getattr(self, name), bool)):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if self.tile_megabytes is not None:
            require_positive("tile_megabytes", self.tile_megabytes)
        require_count("seed", self.seed, least=0, most=2**63 - 1)
        require_choice("dtype", self.dtype, DTYPES)
        require_count("chart_points", self.chart_points, most=100_000)
        require_count("chart_spacing", self.chart_spacing, most=MAX_HORIZON)
        require_between("checkpoint_seconds", self.checkpoint_seconds, 0)
        Preparation.of(self.preparation)
        pick_device(self.device)
