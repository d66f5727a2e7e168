"""Fused CPU loops, each beside the torch code that defines its result.

A function with a fused version asks `applies`, and hands NumPy views of its tensors to a kernel:

    if kernels.applies(scores):
        kernels.gaussian.some_kernel(kernels.array(scores))

A module of kernels is imported when it is first named like this, and Numba with it. Kernels are
written with the decorators of `kernels.jit`.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

__all__ = ["applies", "array", "in_threads", "kernels_enabled", "use_kernels"]

Result = TypeVar("Result")

VARIABLE = "TORCHBANDITS_KERNELS"
NOTICE = "torchbandits: compiling CPU kernels, once for this install\n"
DTYPES = frozenset({torch.float32, torch.float64, torch.int64, torch.bool})
LEAST_WORK = 2_000_000  # arithmetic operations for each thread; waking one takes about as long

# Kernels are written in vector instructions, so they cannot run as plain Python.
_can_compile = os.environ.get("NUMBA_DISABLE_JIT", "").strip() in ("", "0")
_wanted = os.environ.get(VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")
_enabled = _wanted and _can_compile


class use_kernels:
    """Turn the kernels on or off for the whole process, or for the length of a `with` block."""

    def __init__(self, enabled: bool) -> None:
        global _enabled
        if not isinstance(enabled, bool):
            raise ValueError(f"kernels must be true or false, not {enabled!r}")
        self.before, _enabled = _enabled, enabled and _can_compile

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        use_kernels(self.before)


def kernels_enabled() -> bool:
    return _enabled


def applies(*tensors: Tensor | None) -> bool:
    """Whether a kernel may take these: plain CPU tensors that no gradient or graph depends on."""
    if is_compiling() or not _enabled:
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) is not Tensor
            or not tensor.is_cpu
            or tensor.requires_grad
            or tensor.dtype not in DTYPES
        ):
            return False
    return True


def array(tensor: Tensor) -> np.ndarray:
    """A contiguous array to read from. Another layout would make Numba compile again."""
    return np.asarray(tensor.numpy(), order="C")


def in_threads(kernel: Callable[..., Result], count: int, work: int, *arguments: object) -> Result:
    """Call `kernel(start, stop, *arguments)` on ranges that cover `count` independent problems.

    `work` is a rough count of all the operations, and torch's number of threads is the most that
    share it. No problem's result may depend on its range, so that any number of threads gives the
    same bits. Returns what the first range returns.
    """
    threads = min(torch.get_num_threads(), count, work // LEAST_WORK) if work > LEAST_WORK else 1
    if threads <= 1:
        return kernel(0, count, *arguments)
    ends = [count * part // threads for part in range(threads + 1)]
    others = [_pool().submit(kernel, *ends[at : at + 2], *arguments) for at in range(1, threads)]
    try:
        result = kernel(0, ends[1], *arguments)
    finally:
        wait(others)
    for other in others:
        other.result()
    return result


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchbandits-kernel")


def _after_fork() -> None:
    """A child has none of its parent's threads, and torch's OpenMP would wait for them for ever."""
    _pool.cache_clear()
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    try:
        return import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
        raise AttributeError(f"{__name__} has no module {name!r}") from None
