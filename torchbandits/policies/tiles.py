"""Cutting the pass over `[runs, models, arms]` into pieces that fit a memory budget."""

from collections.abc import Iterator

import torch

from torchbandits.checks import require_positive

# A CPU is fastest on tiles that stay in its cache, and a GPU on few large ones.
DEFAULT_MEGABYTES = {"cpu": 8.0, "accelerator": 2048.0}

_megabytes: float | None = None


def set_budget(megabytes: float | None) -> None:
    """Limit the scratch memory of one tile, for this process. None picks by device."""
    global _megabytes
    if megabytes is not None:
        require_positive("tile_megabytes", megabytes)
    _megabytes = megabytes


def agents_per_tile(bytes_each: int, device: torch.device) -> int:
    megabytes = _megabytes or DEFAULT_MEGABYTES["cpu" if device.type == "cpu" else "accelerator"]
    return max(1, int(megabytes * 2**20) // bytes_each)


def tiles(runs: int, models: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Blocks of at most `size` agents. Runs that share a map's features stay together."""
    height = min(runs, size)
    width = size // height
    for run in range(0, runs, height):
        for model in range(0, models, width):
            yield slice(run, run + height), slice(model, model + width)
