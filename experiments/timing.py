"""What the benchmarks share: arguments, timing after a warm-up, peak memory and Markdown tables."""

import argparse
import ctypes
import gc
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
MEGABYTE = 2**20


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median over repeats
    result: Any  # what the last call returned


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options of every benchmark. Add your own, then call `parse`."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", type=torch.device, default="cpu")
    options.add_argument("--threads", type=int, default=1, help="for torch and for the peers")
    options.add_argument("--repeats", type=int, default=5, help="timed calls for each median")
    options.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    return options


def parse(options: argparse.ArgumentParser) -> argparse.Namespace:
    """Read the command line, and hold torch and the BLAS libraries loaded so far to `--threads`."""
    from threadpoolctl import threadpool_limits

    arguments = options.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        options.error("--device cuda needs a GPU, and torch finds none")
    if min(arguments.threads, arguments.repeats) < 1:
        options.error("--threads and --repeats must be at least 1")
    torch.set_num_threads(arguments.threads)
    threadpool_limits(arguments.threads)
    return arguments


def print_tables(
    options: argparse.ArgumentParser, tables: Mapping[str, Callable[[argparse.Namespace], str]]
) -> None:
    """Print each table, or those that `--only` names, as soon as it is measured."""
    options.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    arguments = parse(options)
    for name in arguments.only:
        print(tables[name](arguments) + "\n", flush=True)


def measure(
    work: Callable[[], Any], repeats: int = 5, *, warmups: int = 1, clock: str = "wall"
) -> Timing:
    """The median time of `work()`, including whatever it queued on a GPU."""
    for _ in range(warmups):
        work()
    seconds = []
    for _ in range(repeats):
        _wait_for_gpu()
        start = CLOCKS[clock]()
        result = work()
        _wait_for_gpu()
        seconds.append(CLOCKS[clock]() - start)
    return Timing(statistics.median(seconds), result)


def peak_megabytes(work: Callable[[], Any], device: torch.device | str = "cpu") -> float:
    """The most memory that `work()` adds. On a CPU: resident size, sampled every millisecond."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / MEGABYTE
    _return_freed_memory()
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample() -> None:
        while not finished.wait(0.001):
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
        sizes.append(process.memory_info().rss)
    finally:
        finished.set()
        sampler.join()
    return (max(sizes) - sizes[0]) / MEGABYTE


def matmul_gigaflops(
    dtype: torch.dtype, device: torch.device | str = "cpu", **timing: Any
) -> float:
    """The machine's rate on a large matrix product."""
    size = 8192 if torch.device(device).type == "cuda" else 1024
    matrix = torch.rand(size, size, dtype=dtype, device=device)
    return 2 * size**3 / measure(lambda: matrix @ matrix, **timing).seconds / 1e9


def read_gigabytes_per_second(device: torch.device | str = "cpu", **timing: Any) -> float:
    """The machine's rate of reading an array that is too large for its caches."""
    values = torch.ones(256 * MEGABYTE // 4, dtype=torch.float32, device=device)
    return values.nbytes / measure(values.sum, **timing).seconds / 1e9


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


def _return_freed_memory() -> None:
    """Else the work would reuse pages that are still resident, and seem to add none."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
