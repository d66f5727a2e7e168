"""State whose like tensors lie in one buffer, so that a GPU handles them in one launch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchbandits.state import Stateful, Tensors


class Stacked(Stateful):
    """Each row of a stack is an attribute too, and has a first value."""

    places: Mapping[str, tuple[str, int]] = {}  # each row's stack, and its place there
    first_values: Mapping[str, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self.places:
            return super().__getattr__(name)
        stack, row = self.places[name]
        return super().__getattr__(stack)[row]  # type: ignore[index]

    def add_stack(self, stack: str, like: Tensor, **rows: Tensor | float) -> None:
        """A buffer with a row of `like`'s shape for each of these first values."""
        values = {
            name: torch.as_tensor(x, dtype=like.dtype, device="cpu") for name, x in rows.items()
        }
        self.register_buffer(stack, torch.stack([x.expand_as(like) for x in values.values()]))
        self.places = {**self.places, **{name: (stack, row) for row, name in enumerate(rows)}}
        self.first_values = {**self.first_values, **values}

    def add_constants(self, **constants: Tensor) -> None:
        for name, values in constants.items():
            self.register_buffer(name, values.contiguous(), persistent=False)

    def learned(self) -> Tensors:
        """The rows of all stacks."""
        return {name: getattr(self, name) for name in self.places}

    def reset(self, *kept: str) -> None:
        for name, value in self.first_values.items():
            if name not in kept:
                getattr(self, name).copy_(value)
