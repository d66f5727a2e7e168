"""Bandits that choose their own features."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchbandits.bandit import Bandit, Decision, StoreError, UnknownError
    from torchbandits.harness.api import run

__all__ = ["Bandit", "Decision", "StoreError", "UnknownError", "run"]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    """Load torch on first use, so that a command's `--help` does not wait for it."""
    if name in __all__:
        module = "torchbandits.harness.api" if name == "run" else "torchbandits.bandit"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'torchbandits' has no attribute {name!r}")
