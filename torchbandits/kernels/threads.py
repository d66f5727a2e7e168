"""Independent problems, shared out among as many threads as torch uses.

They are torch's own OpenMP threads where those can be reached. After each torch operation they
spin for a while, so a second set of threads would have to compete with them for the cores.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

LEAST_WORK = 500_000  # arithmetic operations for each thread; waking one takes about as long
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_forked = False


def in_threads(kernel: Callable[..., Result], count: int, work: int, *arguments: object) -> Result:
    """Call `kernel(start, stop, *arguments)` on ranges that cover `count` problems.

    `work` is a rough count of all the operations. No problem's result may depend on its range,
    so that any number of threads gives the same bits. Returns what the first range returns.
    """
    threads = min(torch.get_num_threads(), count, work // LEAST_WORK) if work > LEAST_WORK else 1
    if threads <= 1:
        return kernel(0, count, *arguments)
    parts, results, errors = iter(range(threads)), {}, []

    def take_parts(_: object = None) -> None:
        try:
            for part in parts:
                bounds = count * part // threads, count * (part + 1) // threads
                results[part] = kernel(*bounds, *arguments)
        except BaseException as error:  # it cannot pass through OpenMP
            errors.append(error)

    _run_on_each(threads, take_parts)
    if errors:
        raise errors[0]
    return results[0]


def _run_on_each(threads: int, task: Callable[..., None]) -> None:
    if not _forked and (parallel := _openmp()) is not None:
        parallel(TASK(task), None, threads, 0)
        return
    others = [_pool().submit(task) for _ in range(threads - 1)]
    task()
    wait(others)


@cache
def _openmp() -> Any:
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = TASK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return parallel


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchbandits-kernel")


def _after_fork() -> None:
    """A child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
