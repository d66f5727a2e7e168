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
    return _cached(function, nogil=True)


def bare_kernel(function: Function) -> Function:
    """A kernel that cannot allocate. It counts no references, and so its slices cost nothing."""
    return _cached(function, nogil=True, _nrt=False)


def helper(function: Function) -> Function:
    """A function that only kernels call. It cannot allocate, or return an array."""
    return _compiled(function, _nrt=False, no_cpython_wrapper=True, forceinline=True)


def subroutine(function: Function) -> Function:
    """A helper that need not be copied into each of its callers, which compiles sooner."""
    return _compiled(function, _nrt=False, no_cpython_wrapper=True)


def allocating(function: Function) -> Function:
    """A subroutine that makes arrays. Only a `kernel` may call it."""
    return _compiled(function, no_cpython_wrapper=True)


def _compiled(function: Function, **options: Any) -> Any:
    return numba.njit(**OPTIONS, **options)(function)


def _cached(function: Function, **options: Any) -> Any:
    dispatcher = _compiled(function, **options)
    dispatcher._cache = DiskCache(function)
    return dispatcher
