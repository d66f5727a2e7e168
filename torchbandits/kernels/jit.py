"""The decorators that turn a function of arrays into machine code, at its first call.

Kernels check no bounds, so their callers check shapes. They release the interpreter's lock.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

from torchbandits.kernels.cache import DiskCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled once for each set of argument types."""
    dispatcher: Any = numba.njit(nogil=True, **OPTIONS)(function)
    dispatcher._cache = DiskCache(function)
    return dispatcher


def helper(function: Function) -> Function:
    """A function that only kernels call. It cannot allocate, and so its slices cost nothing."""
    options: dict[str, Any] = OPTIONS | {
        "_nrt": False,
        "no_cpython_wrapper": True,
        "forceinline": True,
    }
    dispatcher: Any = numba.njit(**options)(function)
    return dispatcher
