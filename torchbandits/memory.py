"""Refusing work that cannot fit in memory, before any of it is allocated."""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)

CGROUP = Path("/sys/fs/cgroup")
# Where a container states its limit, its use, and the part of that which is only cached files.
CGROUP_VERSIONS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
ALWAYS_FITS = 2**24  # bytes, for which asking takes longer than allocating


def require_memory(what: str, size: float, device: torch.device | str = "cpu") -> None:
    """`size` is in bytes."""
    if size > ALWAYS_FITS and size > (available := free_bytes(torch.device(device))):
        raise ValueError(
            f"{what} would need {size / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is free on "
            f"{device}; use fewer runs, or fewer or narrower maps"
        )


def moved(module: Module, device: torch.device) -> Module:
    """`module.to(device)`, if it fits. A part that will grow says so in `bytes_to_come`."""
    if device.type != "cpu":
        size = sum(buffer.nbytes for buffer in module.buffers())
        size += sum(getattr(part, "bytes_to_come", 0) for part in module.modules())
        require_memory("the state", size, device)
    return module.to(device)


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available  # the host's, also in a container
    for folder, limit, used, cached_files in CGROUP_VERSIONS:
        with suppress(OSError, ValueError, KeyError):  # no such files, or a limit of "max"
            most, now = (int((CGROUP / folder / name).read_text()) for name in (limit, used))
            lines = (CGROUP / folder / "memory.stat").read_text().splitlines()
            free = min(free, most - now + int(dict(map(str.split, lines))[cached_files]))
    return free
