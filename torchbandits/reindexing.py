"""Carrying state over to a module that was built for other arms or other maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchbandits.state import Stateful


class Reindex(NamedTuple):
    """An axis of `before` entries gets `after`. Entry `source[i]` goes to `target[i]`."""

    source: list[int]
    target: list[int]
    before: int
    after: int

    @classmethod
    def between(cls, old: Sequence[object], new: Sequence[object]) -> "Reindex":
        """Entries are known by their names."""
        places = {name: place for place, name in enumerate(new)}
        kept = [place for place, name in enumerate(old) if name in places]
        return cls(kept, [places[old[place]] for place in kept], len(old), len(new))

    @classmethod
    def unchanged(cls, size: int) -> "Reindex":
        return cls.between(range(size), range(size))

    @property
    def changes(self) -> bool:
        return not (self.before == self.after == len(self.source) and self.source == self.target)

    @property
    def added(self) -> list[int]:
        return sorted(set(range(self.after)) - set(self.target))


@dataclass(frozen=True)
class Change:
    """How a problem differs from the one before it. Only one of its parts changes at a time.

    With `widened`, maps have gained features at their ends, which were zero until now.
    `trainees` is a policy on the added maps alone, whose agents have learned recent rewards.
    """

    arms: Reindex
    maps: Reindex
    widened: bool = False
    trainees: Any = None

    @property
    def alters_columns(self) -> bool:
        return self.widened or self.maps.changes


@torch.no_grad()
def inherit_state(new: nn.Module, old: nn.Module, change: Change, *axes: Reindex) -> None:
    """Copy counters and tensors, and do the same in submodules, or call their own `inherit`.

    A tensor whose shape follows the number of arms, of maps or of one of `axes` is re-indexed
    along that axis, and its new entries keep their first values.
    """
    for name in getattr(new, "counters", ()):
        setattr(new, name, getattr(old, name))
    if type(new).get_extra_state is not nn.Module.get_extra_state:
        new.set_extra_state(old.get_extra_state())
    for name, fresh in [*new.named_buffers(recurse=False), *new.named_parameters(recurse=False)]:
        if name not in new._non_persistent_buffers_set:
            subject = f"{type(new).__name__}.{name}"
            fresh.data = _carried(getattr(old, name), fresh, change, axes, subject)
    if isinstance(new, Stateful):
        new.drop_views()
    for name, child in new.named_children():
        if hasattr(child, "inherit"):
            child.inherit(getattr(old, name), change)  # type: ignore[operator]
        else:
            inherit_state(child, getattr(old, name), change, *axes)


def _carried(
    old: Tensor, fresh: Tensor, change: Change, axes: Sequence[Reindex], subject: str
) -> Tensor:
    resized = {(axis.before, axis.after): axis for axis in (change.arms, change.maps, *axes)}
    kept, places = old.clone(), []
    for dim, sizes in enumerate(zip(old.shape, fresh.shape, strict=False)):
        if sizes[0] == sizes[1]:
            places.append(list(range(sizes[0])))
        elif sizes in resized:
            kept = kept.movedim(dim, 0)[resized[sizes].source].movedim(0, dim)
            places.append(resized[sizes].target)
        elif change.alters_columns:
            raise ValueError(f"{subject} cannot be carried over to other maps: override `inherit`")
        else:
            return old.clone()  # it has grown since it was made, as a history does
    if old.shape == fresh.shape:
        return kept
    carried = fresh.clone()
    carried[grid(places)] = kept
    return carried


def grid(positions: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
    """An index of every combination of `positions`, which has a list for each axis."""
    axes = [torch.tensor(axis, dtype=torch.long, device="cpu") for axis in positions]
    return torch.meshgrid(*axes, indexing="ij")
