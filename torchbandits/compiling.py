"""How the rounds go through `torch.compile`."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """One graph of fixed shapes."""
    # Inductor's heuristics leave a loop with strided loads scalar, its exponentials included.
    options: dict[str, Any] = {"cpp.enable_tiling_heuristics": False}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)
