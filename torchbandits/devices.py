"""Choosing a device, refusing work that cannot fit in its memory, and compiling for it."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

Module = TypeVar("Module", bound=nn.Module)

# The multiplications that a CPU does while one operator is launched on a GPU: 10 µs at 50 billion a
# second. The operators have been counted, but this has not been measured on a GPU.
LAUNCH_WORK = 5e5
LOOP_LAUNCHES = 17  # to draw the arms, pay the rewards and add up the regret
CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Where a container states its limit, its use, and the part of that which is only cached files.
CGROUP_VERSIONS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
ALWAYS_FITS = 2**24  # bytes, for which asking takes longer than allocating


def pick_device(name: object, policy: nn.Module | None = None) -> torch.device:
    """`auto` takes the first GPU that works, unless launching `policy`'s rounds takes longer."""
    name, gpus = str(name), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus and (policy is None or _outweighs_launches(policy)) else "cpu"
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    if name == "cuda" and gpus:
        return torch.device("cuda", torch.cuda.current_device())
    if name in [f"cuda:{index}" for index in range(gpus)]:
        return torch.device(name)
    if name.startswith("cuda"):
        raise ValueError(f'device={name} needs a GPU, and torch finds {gpus}; use `device="cpu"`')
    raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")


def launches(policy: nn.Module) -> int:
    """About how many operators a round takes on a GPU. Each part says its own in `launches`."""
    return LOOP_LAUNCHES + sum(getattr(part, "launches", 0) for part in policy.modules())


def _outweighs_launches(policy: Any) -> bool:
    problem = policy.problem
    work = problem.runs * problem.arms * int(problem.layout.widths.square().sum())
    return work >= LAUNCH_WORK * launches(policy)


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
    for controller, limit, used, cached_files in CGROUP_VERSIONS:
        for folder in _cgroups(controller):
            with suppress(OSError, ValueError, KeyError):  # no such files, or a limit of "max"
                most, now = (int((folder / name).read_text()) for name in (limit, used))
                lines = (folder / "memory.stat").read_text().splitlines()
                free = min(free, most - now + int(dict(map(str.split, lines))[cached_files]))
    return free


def _cgroups(controller: str) -> list[Path]:
    """This process's group and all above it: Slurm and systemd set their limits on any level."""
    own = Path()
    with suppress(OSError, ValueError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    return [CGROUP / controller / level for level in (own, *own.parents)]


class Compiled:
    """A module's method as one graph of fixed shapes, which on a GPU is replayed as a CUDA graph.

    It is compiled at its first call, and a copy of it again.
    """

    def __init__(self, method: Any) -> None:
        self.method = method
        self.graph: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():  # it is part of a larger graph
            return self.method(*arguments)
        if self.graph is None:
            self.on_gpu = next(self.method.__self__.buffers()).is_cuda
            # Inductor's heuristics leave a loop with strided loads scalar, exponentials included.
            options: Any = {"cpp.enable_tiling_heuristics": False, "triton.cudagraphs": self.on_gpu}
            method = self.method

            def call(*arguments: Any) -> Any:
                return method(*arguments)

            # Torch allows eight graphs for each code object, and a sweep has more shapes than that.
            call.__code__ = call.__code__.replace()
            self.graph = torch.compile(call, fullgraph=True, dynamic=False, options=options)
        found = self.graph(*arguments)
        # The next replay overwrites what this one returned.
        return tree_map_only(torch.Tensor, torch.clone, found) if self.on_gpu else found

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.method,)
