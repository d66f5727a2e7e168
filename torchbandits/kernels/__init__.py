"""Fused CPU loops, each beside the torch code that defines its result.

A function with a fused version asks `applies`, and hands NumPy views of its tensors to a kernel:

    if kernels.applies(scores):
        kernels.gaussian.some_kernel(kernels.array(scores))

A module of kernels is imported when it is first named like this, and Numba with it. Kernels are
written with the decorators of `kernels.jit`.
"""

from importlib import import_module
from typing import Any

from torchbandits.kernels.switch import applies, kernels_enabled, use_kernels
from torchbandits.kernels.threads import in_threads
from torchbandits.kernels.views import KeptViews, array

__all__ = ["KeptViews", "applies", "array", "in_threads", "kernels_enabled", "use_kernels"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    try:
        return import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
        raise AttributeError(f"{__name__} has no module {name!r}") from None
