"""Independent problems, shared out among as many threads as torch uses."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise
from typing import TypeVar

import torch

Result = TypeVar("Result")

LEAST_WORK = 500_000  # arithmetic operations for each thread; waking one takes about as long


def in_threads(kernel: Callable[..., Result], count: int, work: int, *arguments: object) -> Result:
    """Call `kernel(start, stop, *arguments)` on ranges that cover `count` problems.

    `work` is a rough count of all the operations. No problem's result may depend on its range,
    so that any number of threads gives the same bits. Returns what the first range returns.
    """
    threads = (
        1 if work < 2 * LEAST_WORK else min(torch.get_num_threads(), count, work // LEAST_WORK)
    )
    if threads <= 1:
        return kernel(0, count, *arguments)
    first, *others = pairwise(count * part // threads for part in range(threads + 1))
    futures = [_pool().submit(kernel, *bounds, *arguments) for bounds in others]
    try:
        result = kernel(*first, *arguments)
    finally:
        wait(futures)
    for future in futures:
        future.result()
    return result


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchbandits-kernel")


if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
