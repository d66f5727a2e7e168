"""Inputs that hold a context joined to an action, and the maps that read the two apart."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn

from torchbandits.features.inputs.rows import RowEncoder

ActionColumns = int | list[str]  # how many of a vector's last numbers, or which columns of a row


@dataclass(frozen=True)
class Split:
    """Joined numbers, `[batch, inputs]`, to the contexts and the actions among them."""

    actions: ActionColumns
    rows: RowEncoder

    def __call__(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """A side that has no numbers gets a single 1, so that a product keeps the other side."""
        numbers = numbers.flatten(1)
        if isinstance(self.actions, int):
            sides = numbers[:, : -self.actions], numbers[:, -self.actions :]
        else:
            sides = self._of_rows(numbers, set(self.actions))
        context, action = (x if x.shape[1] else x.new_ones(len(x), 1) for x in sides)
        return context, action

    def _of_rows(self, numbers: Tensor, actions: set[str]) -> tuple[Tensor, Tensor]:
        sources = self.rows.sources
        context = [place for place, name in enumerate(sources) if name not in actions]
        action = [place for place, name in enumerate(sources) if name in actions]
        return numbers[:, context], numbers[:, action]


class ContextPart(nn.Module):
    """The context of each pair. It starts a chain that is to read the context alone."""

    def forward(self, context: Tensor, action: Tensor) -> Tensor:
        return context


class ActionPart(nn.Module):
    """The action of each pair."""

    def forward(self, context: Tensor, action: Tensor) -> Tensor:
        return action


def takes_pairs(module: nn.Module) -> bool:
    """Whether `forward` needs two arguments: the contexts and the actions."""
    kind: Any = type(module)
    return _needs_two(kind)


@cache
def _needs_two(kind: Any) -> bool:
    try:
        parameters = inspect.signature(kind.forward).parameters.values()
    except (AttributeError, TypeError, ValueError):  # a compiled module may show no signature
        return False
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return len(needed) == 3  # with `self`
