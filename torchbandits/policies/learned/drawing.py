"""Giving users' modules seeded random numbers, which they take from torch's global generators."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def drawing_from(generator: torch.Generator, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the global generators, and puts them back. No other thread may draw meanwhile."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.set_rng_state(generator.get_state())
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(generator.initial_seed())
        yield


class OwnGenerator(TorchDispatchMode):
    """In this thread alone, random numbers on the CPU come from `generator`. It is slow."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator, self.has_drawn = generator, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
            for form in (func, getattr(func.overloadpacket, "generator", func)):
                if any(argument.name == "generator" for argument in form._schema.arguments):
                    self.has_drawn = True
                    return form(*args, **kwargs | {"generator": self.generator})
        return func(*args, **kwargs)
